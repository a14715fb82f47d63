"""Tables, clusters and comparisons that several test files use."""

import time
from contextlib import contextmanager

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster


def mixed_table(rows=3000, seed=0):
    """Every kind of column, with a regression target `y` and a three-class `label`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "normal": rng.normal(size=rows),
            "skewed": np.exp(2 * rng.normal(size=rows)).astype("f4"),
            "count": rng.poisson(3, rows),
            "gappy": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
            "colour": rng.choice(np.array(["red", "green", "blue", "grey", None]), rows),
            "city": pd.Categorical(rng.integers(0, 70, rows).astype(str)),
        }
    )
    signal = (
        frame.normal * (frame.colour == "red")
        + np.log(frame.skewed) / 2
        + frame.gappy.fillna(2)
        + frame.city.cat.codes % 3
    )
    y = (signal + rng.normal(size=rows) / 2).astype(float)
    return frame, y.rename("y"), pd.Series(np.digitize(y, [1, 2.5]), name="label")


def cut_at(frame, cuts):
    """A Dask collection with partitions that end at these rows; repeats give empty ones."""
    spans = zip([0, *cuts], [*cuts, len(frame)], strict=True)
    parts = [dask.delayed(frame.iloc[start:stop]) for start, stop in spans]
    return dd.from_delayed(parts, meta=frame.iloc[:0], verify_meta=False)


def assert_same_model(first, second):
    """Bit for bit: bins, categories, trees and starting values."""
    ours, theirs = first.model_.to_contents(), second.model_.to_contents()
    assert first.model_.schema.categories == second.model_.schema.categories
    assert first.model_.schema.classes == second.model_.schema.classes
    for name, array in ours.arrays.items():
        np.testing.assert_array_equal(array, theirs.arrays[name], err_msg=name)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)


@contextmanager
def cluster(workers, threads=1, **options):
    """Real worker processes. On one GPU, each poses as a machine of its own to NCCL.

    The client is not the default one: use it through `client.as_current()`.
    """
    with (
        # Or the cluster gives up a killed worker that is slow to restart.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            preload=[_PRELOAD],
            **{"memory_limit": "4GB", **options},
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


_PRELOAD = """
import os
os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_IB_DISABLE="1")
"""
