"""Every memory tier gives the same model, within its budget, and leaves nothing behind."""

import contextlib
import errno
import gc
import glob
import logging
import os
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from support import assert_same_model, cluster, mixed_table

import tallywood as tw
from tallywood.data import tiers

GPU = pytest.mark.gpu
# The device, its budgets, and the places that the plan must then name.
TIERS = [
    ("cpu", {"host": "1.5MB"}, ["in host memory", "on disk"]),
    pytest.param("cuda", {"device": "1.5MB"}, ["on the device", "in host memory"], marks=GPU),
    pytest.param(
        "cuda", {"device": "1.5MB", "host": "600kB"}, ["on the device", "on disk"], marks=GPU
    ),
]


def budgets(folder=None, **limits):
    settings = {f"tallywood.memory.{tier}": size for tier, size in limits.items()}
    return dask.config.set({**settings, "tallywood.spill-dir": folder})


def spill_files(folder):
    """This process's open descriptors of files in the folder, named or not."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc to see files without a name")
    found = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                found.append(int(descriptor))
    return found


@pytest.mark.parametrize(("device", "limits", "places"), TIERS)
@pytest.mark.parametrize("depth", [4, 10])
def test_every_tier_gives_the_same_model_and_metrics(
    device, limits, places, depth, tmp_path, caplog
):
    X, y, label = mixed_table(30_000)
    frame = X.assign(y=label, w=y.abs())
    frame.to_parquet(tmp_path / "one large row group.parquet")
    settings = {"n_estimators": 3, "max_depth": depth, "max_bin": 32, "device": device}
    settings |= {"eval_metric": ["mlogloss", "auc"], "min_child_weight": 30}
    fit = {"eval_set": [(frame[:4000], "y")]}
    expected = tw.BoostingClassifier(**settings).fit(frame, "y", "w", **fit)
    with budgets(tmp_path / "spill", **limits), caplog.at_level(logging.INFO, "tallywood"):
        data = tw.Dataset(tmp_path, target="y", weight="w")
        model = tw.BoostingClassifier(**settings).fit(data, **fit)
        streamed = model.predict_proba(X)
    assert_same_model(model, expected)
    assert model.evals_result() == expected.evals_result()
    np.testing.assert_array_equal(streamed, expected.predict_proba(X))
    plan = [record.message for record in caplog.records if record.name == "tallywood"][-1]
    assert all(place in plan for place in places), plan
    assert places[-1] in repr(data)
    # With room again, the cached pages come back from where they were put.
    assert_same_model(tw.BoostingClassifier(**settings).fit(data), expected)
    assert places[-1] not in repr(data)


@GPU
@pytest.mark.parametrize("features", [20, 100])
def test_wide_pages_cross_the_bus_whole(features):
    X = np.random.default_rng(0).normal(size=(40_000, features)).astype("f4")
    y = X[:, 0] * X[:, -1] + np.random.default_rng(1).standard_cauchy(len(X))
    settings = {"n_estimators": 3, "max_depth": 5, "max_bin": 17}
    with budgets(device=X.size + 200_000):
        data = tw.Dataset(X, y)
        model = tw.BoostingRegressor(device="cuda", **settings).fit(data)
    assert "in host memory" in repr(data)
    assert_same_model(model, tw.BoostingRegressor(device="cpu", **settings).fit(X, y))


def test_workers_spill_to_their_own_directories():
    X, y, _ = mixed_table(60_000)
    expected = tw.BoostingRegressor(n_estimators=2, max_bin=32, device="cpu").fit(X, y)
    with cluster(2) as client, client.as_current(), budgets(host="1MB"), tw.Dataset(X, y) as data:
        assert_same_model(tw.BoostingRegressor(**expected.get_params()).fit(data), expected)
        assert "on disk" in repr(data)

        def spills_here(dask_worker):
            paths = (os.path.realpath(path) for path in glob.glob("/proc/self/fd/*"))
            return any(dask_worker.local_directory in path and "deleted" in path for path in paths)

        assert all(client.run(spills_here).values())


def test_peak_memory_stays_within_the_budget_however_long_the_table(tmp_path):
    def peak(rows):
        X = da.random.default_rng(0).random((rows, 24), chunks=(5000, 24), dtype="f4")
        model = tw.BoostingRegressor(n_estimators=1, max_depth=3, device="cpu")
        tracemalloc.start()
        with budgets(tmp_path, host="4MB"):
            model.fit((X * 200).round(), X[:, 0])
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(5000)  # compiles
    assert peak(600_000) < 4e6 + 12e6  # in memory, the pages and their state would take 53 MB


def spilled(tmp_path):
    X, y, _ = mixed_table(30_000)
    data, model = tw.Dataset(X, y), tw.BoostingRegressor(n_estimators=2, max_bin=16, device="cpu")
    with budgets(tmp_path, host="600kB"):
        return data, model.fit(data)


def test_spill_files_are_private_nameless_and_closed(tmp_path):
    data, _ = spilled(tmp_path)
    (descriptor,) = spill_files(tmp_path)
    assert os.fstat(descriptor).st_mode & 0o077 == 0
    assert not list(tmp_path.iterdir())  # so not even a killed process leaves one
    data.close()
    assert not spill_files(tmp_path)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_spill_files_are_closed_after_an_error(tmp_path, monkeypatch, error):
    def fail(*_):
        assert spill_files(tmp_path)
        raise error

    monkeypatch.setattr("tallywood.trees.grower.Grower.search", fail)
    X, y, _ = mixed_table(30_000)
    with budgets(tmp_path, host="600kB"), pytest.raises(error) as caught:
        tw.BoostingRegressor(max_bin=16, device="cpu").fit(X, y)
    assert caught.traceback  # as a notebook keeps it
    assert not spill_files(tmp_path)


def test_a_damaged_page_is_noticed(tmp_path):
    data, model = spilled(tmp_path)
    (descriptor,) = spill_files(tmp_path)
    os.pwrite(descriptor, b"\xaa" * 40, os.fstat(descriptor).st_size - 40)
    with budgets(tmp_path, host="600kB"), pytest.raises(OSError, match=r"damaged.*spill-dir"):
        model.fit(data)


def test_a_full_disk_says_what_to_change(tmp_path, monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(tiers.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match=r"No space left.*tallywood\.spill-dir") as caught:
        spilled(tmp_path)
    assert caught.value.errno == errno.ENOSPC


def test_budgets_that_cannot_work_say_what_to_change(device):
    tier, (X, y, _) = "host" if device == "cpu" else "device", mixed_table(500)
    for size, cause in (("10kB", "one page"), ("150kB", "working memory")):
        with (
            budgets(**{tier: size}),
            pytest.raises(MemoryError, match=rf"{cause}.*tallywood\.memory\.{tier}"),
        ):
            tw.BoostingRegressor(max_depth=9, device=device).fit(X, y)
    with (
        budgets(host="plenty"),
        pytest.raises(ValueError, match=r"tallywood\.memory\.host is 'plenty'"),
    ):
        tw.BoostingRegressor().fit(X, y)


@pytest.mark.parametrize("spot", [slice(-30, -10), slice(4, 300)], ids=["footer", "page"])
def test_a_corrupt_parquet_file_is_named(tmp_path, device, spot):
    X, y, _ = mixed_table(2000)
    for name in "ab":
        X.assign(y=y).to_parquet(tmp_path / f"{name}.parquet")
    content = bytearray((tmp_path / "b.parquet").read_bytes())
    content[spot] = b"\xff" * len(content[spot])
    (tmp_path / "b.parquet").write_bytes(content)
    with pytest.raises(ValueError, match=r"b\.parquet cannot be read"):
        tw.BoostingRegressor(device=device).fit(tmp_path, "y")


def test_a_dropped_dataset_in_a_reference_cycle_does_not_use_up_the_budget(tmp_path):
    gc.disable()
    try:
        cycle = [spilled(tmp_path)]
        cycle.append(cycle)
        del cycle
        assert spilled(tmp_path)[1].n_features_in_ == 6
    finally:
        gc.enable()


@pytest.mark.gpu
def test_memory_that_lies_idle_in_cupys_pool_is_not_lost_to_the_budget():
    import cupy as cp

    pool, size = cp.get_default_memory_pool(), cp.cuda.runtime.memGetInfo()[0] // 8
    pool.malloc(size)
    assert pool.free_bytes() >= size
    booster = tw.BoostingRegressor(n_estimators=1, device="cuda")
    booster.fit(np.arange(20.0)[:, None], np.arange(20.0))
    assert pool.free_bytes() < size
