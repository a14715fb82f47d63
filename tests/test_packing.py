"""Features with few bins share bytes, and the model is the one that whole bytes give."""

from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_model, cluster, cut_at

import tallywood as tw
from tallywood.data import binned, packed_codes
from tallywood.data.packed_codes import choose_packing, pack, unpack
from tallywood.device import Device
from tallywood.kernels.records import row_bytes
from tallywood.trees.grower import Grower

LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 12, "max_depth": 0}


def narrow_table(rows=1200, seed=0):
    """Columns of every width from one bit to eight: 64 bytes a row, or 16 when packed."""
    rng = np.random.default_rng(seed)
    counts = [2] * 36 + [1, 3, 4, 5, 8, 9, 16, 17, 40, 100]
    X = pd.DataFrame({f"x{at}": rng.integers(0, n, rows) for at, n in enumerate(counts)})
    X["wide"] = rng.normal(size=rows)
    X["gappy"] = np.where(rng.random(rows) < 0.3, np.nan, rng.integers(0, 6, rows))
    X["colour"] = rng.choice(np.array(["red", "green", "blue", "grey", None]), rows)
    numbers = X.drop(columns="colour").fillna(9)
    y = (numbers / (numbers.std() + 0.1)) @ rng.normal(size=numbers.shape[1])
    y += 3 * (X.colour == "red") + 1e4 * (rng.random(rows) < 0.004)  # outliers take 64 bits
    return X, y.rename("y")


def booster(device, **parameters):
    return tw.BoostingRegressor(**{"n_estimators": 3, "max_depth": 5, **parameters}, device=device)


@contextmanager
def packing():
    """Packs however few the rows. Gives the pages of each fit in this process."""
    seen, start = [], Grower.start

    def watch(self, *arguments):
        assert self.pages.packing is not None
        seen.append(self.pages.buffers)
        start(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_codes, "LEAST_ROWS", 0)
        patch.setattr(Grower, "start", watch)
        yield seen


@given(st.lists(st.sampled_from([1, 2, 2, 3, 4, 7, 16, 17, 64, 65, 256]), min_size=40, max_size=90))
def test_codes_come_back_and_fit_their_joint_histograms(counts):
    bins, device = np.array(counts + [2] * 70), Device(1)
    layout = choose_packing(bins, rows=10**6)
    codes = np.zeros((50, row_bytes(len(bins))), np.uint8)
    codes[:, : len(bins)] = np.random.default_rng(0).integers(0, bins, (50, len(bins)))
    codes[0, : len(bins)] = bins - 1
    packed = pack(codes, layout, device)
    np.testing.assert_array_equal(unpack(packed, layout, device), codes)
    assert (packed[:, : len(layout.columns)] < layout.columns[:, 1]).all()


@pytest.mark.parametrize(
    ("bins", "rows", "columns"),
    [
        ([16] * 28, 10**6, 14),
        ([16] * 24 + [3] * 4, 10**6, 14),
        ([16] * 18 + [2] * 10, 10**6, 11),
        ([16] * 31 + [2] * 3, 10**6, 16),
        ([2] * 100 + [256] * 10, 10**6, 23),
        ([17, 8] * 16, 10**6, 16),
        ([16] * 28, 1000, None),
        ([2] * 8, 10**6, None),
        ([2] * 4 + [256] * 200, 10**6, None),
    ],
)
def test_packs_only_where_it_pays(bins, rows, columns):
    layout = choose_packing(np.array(bins), rows)
    assert (layout and len(layout.columns)) == columns


def test_a_large_table_is_packed_by_default(device):
    X = np.random.default_rng(0).integers(0, 2, (packed_codes.LEAST_ROWS, 64)).astype("f4")
    with tw.Dataset(X, X[:, 5] - 2 * X[:, 63]) as data:
        model = booster(device, n_estimators=1, learning_rate=1, reg_lambda=0).fit(data)
        assert model.evaluate(data)["rmse"] < 1e-6
        ((_, table),) = data._tables.values()
        assert sum(table.bytes_by_tier.values()) < 32 * len(X)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"max_bin": 16, "subsample": 0.6, "colsample_bynode": 0.5},
        {"colsample_bytree": 0.15, "min_child_samples": 9},
        {"colsample_bytree": 0.7, "monotone_constraints": {"x42": 1}, **LEAF_WISE},
        {"objective": "absolute_error", **LEAF_WISE},
        {"objective": "quantile", "quantile_alpha": 0.3},
    ],
)
@pytest.mark.parametrize("debug", [False, True])
def test_the_model_is_the_same_in_a_quarter_of_the_room(device, parameters, debug):
    X, y = narrow_table()
    plain = booster(device, **parameters).fit(X, y)
    with packing() as seen, dask.config.set({"tallywood.debug": debug}):
        assert_same_model(plain, booster(device, **parameters).fit(X, y))
    assert seen[0][0]["codes"].shape[1] <= row_bytes(X.shape[1]) / 4
    assert len(seen[0][0]["columns"].array) <= 16


def test_a_tree_that_outgrows_its_nodes(device):
    X, y = narrow_table(1500)
    model = {"n_estimators": 1, "max_depth": 0, "reg_lambda": 0}
    plain = booster(device, **model).fit(X, y.clip(upper=50))
    assert len(plain.model_.ensemble.nodes) > 2048
    with packing():
        assert_same_model(plain, booster(device, **model).fit(X, y.clip(upper=50)))


def test_validation_folds_and_warm_starts(device):
    (X, y), held_out = narrow_table(), narrow_table(300, seed=1)
    labels, held_out = np.digitize(y, y.quantile([0.3, 0.7])), (held_out[0], held_out[1] > 0)

    def run():
        model = tw.BoostingClassifier(n_estimators=2, max_depth=3, warm_start=True, device=device)
        with tw.Dataset(X, labels) as data, tw.Dataset(held_out[0], held_out[1] * 2) as other:
            model.fit(data)
            scores = model.evaluate(other)  # leaves packed pages for the eval_set
            model.set_params(n_estimators=4).fit(data, eval_set=[other])
            history = model.evals_result()
            model.set_params(n_estimators=6).fit(other)
            folds = tw.cross_validate(booster(device), tw.Dataset(X, y), 2).to_numpy()
        return model, (scores, history, folds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binned, "choose_packing", lambda *_: None)
        plain, expected = run()
    with packing():
        model, found = run()
    assert_same_model(plain, model)
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("memory", ["1GB", "1500kB"])
def test_a_forest_takes_the_packed_pages_and_reads_nothing(device, memory, tmp_path):
    X, y = narrow_table(15_000)
    forest = {"n_estimators": 2, "max_depth": 4, "oob_score": True, "device": device}
    plain, path = tw.ForestRegressor(**forest).fit(X, y), tmp_path / "rows.parquet"
    X.assign(y=y).to_parquet(path)
    budgets = {"tallywood.memory.device": memory, "tallywood.memory.host": memory}
    with packing(), dask.config.set(budgets), tw.Dataset(path, target="y") as data:
        boosted = booster(device).fit(data)
        path.unlink()
        model = tw.ForestRegressor(**forest).fit(data)
        assert_same_model(boosted, booster(device).fit(data))
    assert_same_model(plain, model)
    assert model.oob_score_ == plain.oob_score_


def test_out_of_core_with_a_checkpoint(device, tmp_path):
    X, y = narrow_table(15_000)
    parameters = {"max_depth": 3, "subsample": 0.8, "max_bin": 32}
    plain = booster(device, **parameters).fit(X, y)
    tight = {"tallywood.memory.device": "600kB", "tallywood.memory.host": "600kB"}
    with packing() as seen, dask.config.set(tight):
        assert_same_model(plain, booster(device, **parameters).fit(X, y, checkpoint=tmp_path))
    assert_same_model(plain, booster(device, **parameters).fit(X, y, checkpoint=tmp_path))
    assert len({page["codes"].tier for page in seen[0]} | {seen[0][0]["at"].tier}) > 1


def test_two_workers(device):
    X, y = narrow_table()
    parameters = {"min_child_samples": 5, "colsample_bytree": 0.8}
    plain = booster(device, **parameters).fit(X, y)
    with packing(), cluster(2) as client, client.as_current():
        frame = cut_at(X.assign(y=y), [0, 100, 777])
        assert_same_model(plain, booster(device, **parameters).fit(frame, "y"))
