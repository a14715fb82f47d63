"""Each CUDA primitive against its CPU twin, and whole models across the two devices."""

from importlib import import_module

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_model, mixed_table
from tables import awkward_columns, seeds

import tallywood as tw
from tallywood import losses
from tallywood.data.discovery import _BY_SIGN
from tallywood.data.sketch import Weighted, make_net, sketch_blocks
from tallywood.device import resolve_device, to_host
from tallywood.kernels.records import EXPONENTS, LARGEST_KEY, Edges
from tallywood.trees.debug import whole_gradients
from tallywood.trees.picks import Picks

pytestmark = pytest.mark.gpu


def assert_twins(work):
    """`work(device)` returns arrays, which must be equal on the two devices."""
    results = []
    for name in ("cpu", "cuda"):
        device = resolve_device(name, 2)
        with device.active():
            results.append([to_host(array) for array in work(device)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@given(seeds, st.integers(1, 700), st.booleans())
def test_cells_codes_and_hashes(seed, rows, weighted):
    rng = np.random.default_rng(seed)
    groups = awkward_columns(rng, rows)
    width = sum(group.shape[1] for group in groups)
    whole = rng.random(width) < 0.3
    units = rng.integers(1, 2**30, rows)
    keys = np.sort(
        rng.integers(-(2**63) + 1, LARGEST_KEY, (width, 256)) >> rng.integers(0, 3), axis=1
    )
    keys[:, 255] = LARGEST_KEY
    edges = Edges(whole, keys, rng.integers(0, 256, width).astype("i4"))

    def work(device):
        columns = [device.upload(group) for group in groups]
        net = make_net([_BY_SIGN] * width, whole)
        blocks = [Weighted(columns, device.upload(units) if weighted else None)]
        sketch = [
            part
            for bins in (None, 2, 256)
            for part in sketch_blocks(blocks, net, device, 0, bins)[0]
        ]
        codes = device.kernels.bin_columns(columns, Edges(*map(device.upload, edges)))
        by_column = device.xp.empty((width, rows), "u1")
        device.kernels.transpose_codes(codes, by_column)
        return *sketch, codes, by_column, device.kernels.hash_rows(columns)

    assert_twins(work)


@given(seeds, st.integers(1, 3000), st.sampled_from([0, 1, 6, 20]), st.booleans())
def test_fixed_point_gradients_and_exact_sums(seed, rows, tail, weighted):
    rng = np.random.default_rng(seed)
    target = (
        rng.normal(size=rows) * np.exp(tail * rng.normal(size=rows)) * 10.0 ** rng.integers(-60, 60)
    )
    weight = np.where(rng.random(rows) < 0.5, rng.integers(1, 2000, rows), rng.random(rows) + 0.01)

    def work(device):
        xp, kernels = device.xp, device.kernels
        weights = device.upload(weight) if weighted else None
        loss = losses.SQUARED_ERROR.rows(
            0, xp.zeros((1, rows)), device.upload(target), None, weights
        )
        counts, scale = xp.zeros((2, EXPONENTS), "i8"), xp.empty(4)
        low, high = xp.zeros((rows, 2), "i4"), xp.zeros((rows, 2), "i4")
        kernels.count_exponents(loss, counts)
        counted = counts.copy()
        kernels.choose_scale(counts, scale)
        kernels.quantise(loss, scale, low, high)
        return counted, counts, scale, low, high, kernels.sum_terms(loss)

    assert_twins(work)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("features", [3, 13, 28, 40, 70])
def test_histograms_survive_wrap_around_and_outliers(features, constant, monkeypatch):
    from tallywood.kernels.records import row_bytes

    # So few rows would otherwise always be tallied in the narrowest slabs.
    monkeypatch.setattr(import_module("tallywood.kernels.cuda.histogram"), "_FEW_ROWS", 1)
    rng, rows = np.random.default_rng(features), 20_000
    codes = np.zeros((rows, row_bytes(features)), "u1")
    codes[:, :features] = rng.integers(0, rng.choice([1, 3, 256], features), (rows, features))
    low = np.column_stack(
        [rng.integers(-(2**29), 2**29, rows), rng.integers(1, 2**30, rows)]
    ).astype("i4")
    high = rng.integers(0, 2**10, (rows, 2)).astype("i4")
    if constant:
        low[:, 1], high[:, 1] = low[0, 1], 0
    low[rng.random(rows) < 0.01, 1] |= np.int32(-(2**31))
    table = np.array([[256 * at, 256, 0, 0] for at in range(features)], "i4")
    expected = np.zeros((1, 256 * features, 2), "i8")
    for at in range(features):
        np.add.at(expected[0], 256 * at + codes[:, at].astype(int), whole_gradients(low, high))

    def work(device):
        out = device.xp.zeros(expected.shape, "i8")
        arrays = map(device.upload, (codes, table, low, high))
        device.kernels.histogram(*arrays, None, out, constant=constant)
        np.testing.assert_array_equal(to_host(out), expected)
        return [out]

    assert_twins(work)


@given(seeds, st.sampled_from([1, 2, 5, 9, 0]), st.sampled_from([2, 16, 256]), st.booleans())
def test_split_search_routing_and_prediction(seed, depth, max_bin, weighted):
    rng = np.random.default_rng(seed)
    X, y, _ = mixed_table(int(rng.integers(5, 400)), seed)
    weight = np.exp(3 * rng.normal(size=len(y))) if weighted else None
    settings = {
        "n_estimators": 3,
        "max_depth": depth,
        "max_bin": max_bin,
        "reg_alpha": rng.choice([0, 0.5]),
    }
    settings |= {"gamma": rng.choice([0, 0.3]), "reg_lambda": rng.choice([0, 1.0])}
    cpu, gpu = (
        tw.BoostingRegressor(device=name, **settings).fit(X, y, weight, eval_set=[(X, y)])
        for name in ("cpu", "cuda")
    )
    assert_same_model(cpu, gpu)
    assert cpu.evals_result() == gpu.evals_result()
    np.testing.assert_array_equal(cpu.predict(X), gpu.predict(X))


@pytest.mark.parametrize(
    ("rows", "features", "depth"), [(60_000, 5, 8), (9000, 150, 4), (30_000, 13, 14)]
)
def test_larger_tables_in_debug_mode(rows, features, depth, monkeypatch):
    monkeypatch.setattr(import_module("tallywood.kernels.cuda.histogram"), "_FEW_ROWS", 1)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features)).astype("f4")
    y = X[:, 0] * X[:, 1] + X[:, -1] + rng.standard_cauchy(rows) / 100
    with dask.config.set({"tallywood.debug": True}):
        cpu, gpu = (
            tw.BoostingRegressor(n_estimators=2, max_depth=depth, device=name).fit(X, y)
            for name in ("cpu", "cuda")
        )
    assert_same_model(cpu, gpu)
    np.testing.assert_array_equal(cpu.predict(X), gpu.predict(X))


@pytest.mark.parametrize("classes", [2, 3])
def test_classifiers_agree_to_rounding(classes):
    X, _, label = mixed_table(2000)
    y, metrics = label.clip(upper=classes - 1), ["logloss", "error", "auc"]
    cpu, gpu = (
        tw.BoostingClassifier(n_estimators=4, max_depth=4, eval_metric=metrics, device=name).fit(
            X, y, eval_set=[(X, y)]
        )
        for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cpu.predict_proba(X), gpu.predict_proba(X), atol=1e-6)
    for metric, values in cpu.evals_result()["validation_0"].items():
        assert gpu.evals_result()["validation_0"][metric] == pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize("max_bin", [16, 256])
def test_classes_grown_at_once_give_the_trees_grown_in_turn(max_bin, monkeypatch):
    X, y, _ = mixed_table(1500)
    classes = np.digitize(y, np.quantile(y, np.arange(1, 6) / 6))
    settings = {"subsample": 0.7, "colsample_bynode": 0.6, "max_bin": max_bin, "device": "cuda"}

    def fit():
        model = tw.BoostingClassifier(n_estimators=4, max_depth=3, **settings)
        return model.fit(X, classes, eval_set=[(X, classes)])

    at_once = fit()
    monkeypatch.setattr("tallywood.trees.abreast._MOST_GROWERS", 1)
    in_turn = fit()
    assert_same_model(at_once, in_turn)
    assert at_once.evals_result() == in_turn.evals_result()


@pytest.mark.parametrize("rules", [{}, {"colsample_bytree": 0.5, "subsample": 0.8}])
def test_short_lists_tallied_by_the_search_give_the_same_trees(rules, monkeypatch):
    monkeypatch.setattr("tallywood.trees.lone_grower._CROWDED", 1)
    monkeypatch.setattr(import_module("tallywood.kernels.cuda.search"), "_BLOCKS", 1)
    X, y, _ = mixed_table(4000)
    y = y + np.random.default_rng(0).standard_cauchy(len(y)) ** 3  # some rows get high words
    settings = {"n_estimators": 3, "max_depth": 7, "min_child_weight": 5, **rules}
    cpu, gpu = (tw.BoostingRegressor(device=name, **settings).fit(X, y) for name in ("cpu", "cuda"))
    assert_same_model(cpu, gpu)


@pytest.mark.parametrize("share", [0.02, 0.05, 0.1, 0.15, 0.33])
@pytest.mark.parametrize("copied", [False, True])
def test_sampled_features_give_the_same_trees_copied_or_in_place(share, copied, monkeypatch):
    places, gather = set(), Picks.gather

    def watch(self, page, tallied):
        if not isinstance(page.codes, np.ndarray):
            places.add(self.in_place)
        gather(self, page, tallied)

    monkeypatch.setattr(Picks, "gather", watch)
    monkeypatch.setattr("tallywood.trees.picks._MOST_COPIED", 0.7 * copied)
    X = np.random.default_rng(0).normal(size=(1501, 380))
    settings = {"n_estimators": 4, "max_depth": 4, "colsample_bytree": share}
    cpu, gpu = (
        tw.BoostingRegressor(device=name, **settings).fit(X, X.sum(axis=1))
        for name in ("cpu", "cuda")
    )
    assert_same_model(cpu, gpu)
    assert places == {not copied}


def test_a_guessed_scale_gives_the_same_trees_while_the_scale_moves(monkeypatch):
    monkeypatch.setattr("tallywood.trees.scaler._GUESSING_ROWS", 1)
    X = np.random.default_rng(0).integers(0, 4, (2000, 2))
    settings = {"n_estimators": 12, "max_depth": 4, "learning_rate": 0.3}
    cpu, gpu = (
        tw.BoostingRegressor(device=name, **settings).fit(X, X[:, 0] * X[:, 1])
        for name in ("cpu", "cuda")
    )
    assert_same_model(cpu, gpu)


def test_a_replay_leaves_later_arrays_alone():
    device = resolve_device("cuda", 1)
    with device.active(), device.own_stream():
        total = device.xp.zeros(64)

        def work():
            total[...] = total + 1  # through a temporary

        replay = device.recorded(work)
        replay()
        replay()
        later = [device.xp.zeros(64) for _ in range(200)]
        replay()
        assert to_host(total).tolist() == [3] * 64
        assert not any(to_host(array).any() for array in later)


def test_a_card_with_64_kb_of_shared_memory_gives_the_same_trees(monkeypatch):
    launcher = import_module("tallywood.kernels.cuda.launch")
    real, used = launcher.attribute, []

    def attribute(name):
        return 2**16 if name == "MaxSharedMemoryPerBlockOptin" else real(name)

    def occupancy(function, threads, shared):
        used.append(function.shared_size_bytes + shared)
        return 1

    monkeypatch.setattr(launcher, "attribute", attribute)
    monkeypatch.setattr(launcher, "_blocks_on_a_processor", occupancy)
    X = np.asfortranarray(np.random.default_rng(0).normal(size=(2000, 32)))
    cpu, gpu = (
        tw.BoostingRegressor(n_estimators=1, max_depth=12, device=name).fit(X, X[:, 0] * X[:, 1])
        for name in ("cpu", "cuda")
    )
    assert_same_model(cpu, gpu)
    assert max(used) <= 2**16
