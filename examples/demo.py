"""The main job: partitioned Parquet to a trained, saved, loaded and scored model.

    python examples/demo.py                      # scikit-learn's handwritten digits
    python examples/demo.py a.parquet b.parquet  # your own files, with a column named "target"

It runs on a LocalCUDACluster if there is a GPU, and on two CPU workers if not.
"""

import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from distributed import Client, LocalCluster
from sklearn.datasets import load_digits

import tallywood as tw
from tallywood.device import gpu_count


def start_cluster():
    """The cluster, and the function that reads Parquet for it."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    if gpu_count() and find_spec("dask_cuda"):
        import dask_cudf
        from dask_cuda import LocalCUDACluster

        return LocalCUDACluster(**loopback), dask_cudf.read_parquet
    return LocalCluster(n_workers=2, threads_per_worker=1, **loopback), dd.read_parquet


def run(name, table, read_parquet, folder):
    held_out = table.index % 5 == 0
    for part, rows in (("train", table[~held_out]), ("test", table[held_out])):
        dd.from_pandas(rows, npartitions=4).to_parquet(folder / part, write_index=False)
    train, test = read_parquet(folder / "train"), read_parquet(folder / "test")

    began = time.perf_counter()
    model = tw.BoostingClassifier(n_estimators=100, max_depth=6)
    model.fit(train.drop(columns="target"), train["target"])
    took = time.perf_counter() - began
    model.save(folder / "model.tw")

    loaded = tw.load(folder / "model.tw")
    scores = loaded.predict_proba(test).compute()
    metrics = loaded.evaluate(test, "target", metrics=["logloss", "error"])
    print(
        f"{name}: {(~held_out).sum():,} rows, {len(loaded.classes_)} classes, "
        f"trained in {took:.1f} s; "
        f"scored {len(scores):,} held-out rows into a {type(scores).__module__.split('.')[0]} "
        f"frame: "
        f"log loss {metrics['logloss']:.4f}, accuracy {1 - metrics['error']:.2%}"
    )


if __name__ == "__main__":
    tables = {
        Path(path).stem: pd.read_parquet(path).reset_index(drop=True) for path in sys.argv[1:]
    }
    cluster, read_parquet = start_cluster()
    with cluster, Client(cluster) as client:
        print(f"{type(cluster).__name__} with {len(client.nthreads())} worker(s)")
        for name, table in (tables or {"digits": load_digits(as_frame=True).frame}).items():
            with tempfile.TemporaryDirectory() as folder:
                run(name, table, read_parquet, Path(folder))
