import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_model, cut_at
from tables import awkward_columns, seeds

import tallywood as tw


def stump(X, y=None, weight=None, **settings):
    y = pd.Series(np.zeros(len(X))) if y is None else y
    return tw.BoostingRegressor(**{"n_estimators": 1, "max_depth": 1, **settings}).fit(X, y, weight)


def bin_counts(values, weight=None, **settings):
    thresholds = stump(values[:, None], weight=weight, **settings).model_.binning.thresholds(0)
    return np.bincount(np.searchsorted(thresholds, values), weight)


@given(seeds, st.lists(st.integers(0, 3000), max_size=4), st.sampled_from([2, 3, 17, 256]))
def test_edges_do_not_depend_on_the_partitioning(seed, cuts, max_bin):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        dict(enumerate(c for group in awkward_columns(rng, 3000) for c in group.T))
    )
    frame["sorted"] = np.sort(rng.lognormal(0, 9, 3000))
    frame["clustered"] = np.where(rng.random(3000) < 0.9, 1e3 + rng.random(3000) / 1e7, frame[0])
    frame["y"], frame["w"] = 0.0, rng.random(3000)
    whole, cut = (
        stump(data, "y", "w", max_bin=max_bin) for data in (frame, cut_at(frame, sorted(cuts)))
    )
    assert_same_model(whole, cut)
    assert whole.model_.binning.bins.max() <= max(max_bin, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng, n: rng.normal(size=n),
        lambda rng, n: rng.lognormal(0, 5, n).astype("f4"),
        lambda rng, n: np.append(rng.uniform(37.7, 37.8, n - 2), [1e-300, 1e300]),
        lambda rng, n: 2**62 + rng.integers(0, 10**6, n),
    ],
)
def test_bins_hold_about_equal_weight(device, make):
    rng = np.random.default_rng(0)
    values = make(rng, 40_000)
    for weight in (None, 1e-9 * (1 + 3 * (values > np.median(values)))):
        counts = bin_counts(values, weight, max_bin=64, device=device)
        assert len(counts) == 64
        assert counts.max() < 1.6 * counts.mean()


def test_few_values_get_a_bin_each_however_rare():
    values = np.append(np.zeros(50_000), 1 + np.arange(255) * 1e-12)
    assert bin_counts(values).tolist() == [50_000] + [1] * 255


def test_a_heavy_value_takes_one_bin_and_leaves_the_rest():
    values = np.append(np.full(90_000, 0.3), np.random.default_rng(0).normal(size=10_000))
    counts = np.sort(bin_counts(values, max_bin=101))
    assert counts[-1] == 90_000
    assert len(counts) == 101
    assert counts[-2] < 200


def test_two_bins_and_missing_values():
    X = np.tile([0.0, 1.0, np.nan], 20)[:, None]
    y = np.tile([0.0, 5.0, 9.0], 20)
    model = stump(X, y, max_bin=2, max_depth=2, learning_rate=1, reg_lambda=0)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [
        np.array([1.0, 1.0 + 2**-52]),
        np.array([2**62, 2**62 + 1]),
        np.array([2**63 - 2, 2**63 - 1], "u8"),
        np.array([1e-45, 3e-45], "f4"),
        np.array([1e308, np.inf]),
        np.array([-np.inf, -1e308]),
        np.array([-np.inf, np.inf], "f4"),
        np.array([1_700_000_000_000_000_000, 1_700_000_000_000_000_001], "M8[ns]"),
        np.array(["1500-01-01", "9999-12-31"], "M8[D]"),
    ],
    ids=str,
)
def test_the_closest_and_largest_values_can_be_split(device, values):
    X, y = np.tile(values, 10)[:, None], np.tile([0.0, 1.0], 10)
    model = stump(X, y, learning_rate=1, reg_lambda=0, device=device)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-6)


def test_a_million_labels_share_a_bin_but_the_frequent_ones():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": pd.array(np.arange(1_000_000)).astype("str"), "y": 0.0})
    frame.loc[rng.integers(0, 1_000_000, 3000), ["id", "y"]] = "often", 1.0
    frame.loc[:499, "id"] = "early"
    whole, cut = (
        stump(data, "y", learning_rate=1) for data in (frame, cut_at(frame, [9, 300_000]))
    )
    assert whole.model_.schema.categories == (("early", "often"),)
    assert_same_model(whole, cut)
    assert whole.predict(pd.DataFrame({"id": ["often", "777"]})) == pytest.approx([1, 0], abs=1e-2)


def test_the_heaviest_categories_fill_the_bins():
    frame = pd.DataFrame({"c": np.repeat(list("abcdef"), [1, 9, 2, 8, 7, 2])})
    assert stump(frame, max_bin=4).model_.schema.categories == (("b", "d", "e"),)
