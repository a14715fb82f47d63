"""Steps that a GPU takes in one pass give the trees that the CPU grows from lists of rows."""

from importlib import import_module

import dask
import numpy as np
import pytest
from support import assert_same_model

import tallywood as tw
from tallywood.data import packed_codes
from tallywood.trees.one_pass import OnePass

pytestmark = pytest.mark.gpu

LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 200, "max_depth": 0}


@pytest.fixture
def taken(monkeypatch):
    """For each step that took one pass: its number of pairs, and whether it went by nibbles."""
    steps, take = [], OnePass.take

    def watch(self, step, digits, *arguments):
        steps.append((len(step.pairs), digits.nibbles))
        take(self, step, digits, *arguments)

    monkeypatch.setattr(OnePass, "take", watch)
    monkeypatch.setattr(packed_codes, "LEAST_ROWS", 0)
    monkeypatch.setattr(import_module("tallywood.kernels.cuda.descend"), "_MANY_ROWS", 8000)
    return steps


def table(features, rows=9001, narrow=False):
    """Columns of 2 to 300 values, one with gaps, and a few targets that take 64 bits."""
    rng = np.random.default_rng(features)
    counts = np.resize(
        [300, 2, 3, 2, 2] if narrow else [300, 2, 300, 7, 300, 300, 300, 300], features
    )
    X = rng.integers(0, counts, (rows, features)).astype("f4")
    y = (X / X.std(axis=0)) @ rng.normal(size=features) + 1e7 * (rng.random(rows) < 0.0005)
    X[rng.random(rows) < 0.2, 0] = np.nan
    return X, y


def assert_devices_agree(X, y, weight=None, **settings):
    cpu, gpu = (
        tw.BoostingRegressor(n_estimators=3, device=name, **settings).fit(X, y, weight)
        for name in ("cpu", "cuda")
    )
    assert_same_model(cpu, gpu)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("features", "max_bin"), [(5, 16), (13, 16), (28, 16), (28, 64), (13, 256)]
)
def test_upper_levels_hand_over_to_lists(features, max_bin, weighted, taken):
    X, y = table(features)
    weight = np.random.default_rng(0).integers(0, 900, len(y)) if weighted else None
    assert_devices_agree(X, y, weight, max_bin=max_bin, max_depth=9)
    assert {nibbles for _, nibbles in taken} == {max_bin == 16 and features > 8}
    assert max(taken)[0] < 128


def test_nibbles_in_several_slabs(taken):
    assert_devices_agree(*table(91, 5000), max_bin=16, max_depth=8)
    assert {nibbles for _, nibbles in taken} == {True}


def test_bytes_that_many_features_share(taken):
    assert_devices_agree(*table(60, narrow=True), max_depth=5)
    assert {nibbles for _, nibbles in taken} == {False}


@pytest.mark.parametrize(
    "settings",
    [
        LEAF_WISE,
        {"max_depth": 0},
        {"max_depth": 8, "subsample": 0.6},
        {"max_depth": 5, "colsample_bytree": 0.25},
    ],
)
@pytest.mark.parametrize("debug", [False, True])
def test_other_kinds_of_step(settings, debug, taken):
    with dask.config.set({"tallywood.debug": debug}):
        assert_devices_agree(*table(28), max_bin=16, min_child_weight=4, **settings)
    assert taken


def test_several_pages(taken):
    with dask.config.set({"tallywood.memory.device": "12MB"}):
        assert_devices_agree(*table(28, 40_000), max_bin=16, max_depth=5)
    assert taken


def test_a_card_with_64_kb_of_shared_memory_takes_fewer_levels(taken, monkeypatch):
    limits = {"MaxSharedMemoryPerBlockOptin": 2**16, "MultiProcessorCount": 40}
    monkeypatch.setattr(import_module("tallywood.kernels.cuda.descend"), "attribute", limits.get)
    assert_devices_agree(*table(28), max_bin=16, max_depth=8)
    assert max(taken) == (16, True)
