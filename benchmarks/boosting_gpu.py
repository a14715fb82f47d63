"""Boosting on one GPU beside XGBoost, at equal settings: depth 8, 256 bins, rate 0.1.

python benchmarks/boosting_gpu.py [small year higgs epsilon airline] [numpy] [parquet]
"""

import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager

import cupy as cp
import xgboost as xgb
from shapes import SHAPES, log_loss, make

import tallywood as tw

SETTINGS = {"max_depth": 8, "learning_rate": 0.1, "max_bin": 256, "device": "cuda"}
PEER = {**SETTINGS, "objective": "binary:logistic", "tree_method": "hist"}


def timed(work, repeats=1):
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        cp.cuda.Device().synchronize()
        began = time.perf_counter()
        result = work()
        cp.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def ours(trees):
    return tw.BoostingClassifier(n_estimators=trees, verbosity=0, **SETTINGS)


def report(name, unit, own, peer, model, booster):
    """Prints both sides' times, with their losses on a million fresh rows."""
    X, y = make(cp, min(1_000_000, 2**28 // model.n_features_in_), model.n_features_in_, seed=1)
    booster.set_param({"device": "cuda"})
    theirs = log_loss(
        cp, booster.inplace_predict(X, predict_type="margin", validate_features=False), y
    )
    loss = log_loss(cp, model.predict(X, output_margin=True), y)
    print(
        f"{name:8} tallywood {own:8.3f} {unit}, xgboost {peer:8.3f} {unit}: {peer / own:5.2f}x; "
        f"held-out loss {loss:.5f} and {theirs:.5f} ({loss / theirs - 1:+.2%})",
        flush=True,
    )


def time_a_tree(name, trees=100):
    X, y = make(cp, *SHAPES[name])
    repeats = 3 if X.size < 10**8 else 1
    with tw.Dataset(X, y) as data:
        binning, _ = timed(lambda: ours(1).fit(data))
        own, model = timed(lambda: ours(trees).fit(data), repeats)
    their_binning, matrix = timed(lambda: xgb.QuantileDMatrix(X, y))
    peer, booster = timed(lambda: xgb.train(PEER, matrix, trees), repeats)
    report(name, "ms a tree", own / trees * 1e3, peer / trees * 1e3, model, booster)
    print(f"{'':8} binning: {binning:.3f} s (with one tree) and {their_binning:.3f} s")


def from_numpy(trees=100):
    X, y = (array.get() for array in make(cp, *SHAPES["higgs"]))
    own, model = timed(lambda: ours(trees).fit(X, y))
    peer, classifier = timed(lambda: xgb.XGBClassifier(n_estimators=trees, **PEER).fit(X, y))
    report("numpy", "s", own, peer, model, classifier.get_booster())


@contextmanager
def peak_card_memory():
    """Yields a list that ends up holding the most bytes used beyond those at the start."""
    free, done, peak = cp.cuda.runtime.memGetInfo()[0], threading.Event(), [0]

    def sample():
        while not done.wait(0.001):
            peak[0] = max(peak[0], free - cp.cuda.runtime.memGetInfo()[0])

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def from_parquet(trees=500, files=22, file_rows=1_000_000, features=28):
    import cudf
    import dask_cudf
    from dask_cuda import LocalCUDACluster
    from distributed import Client
    from xgboost import dask as dxgb

    def read():
        frame = dask_cudf.read_parquet(folder)
        return frame.drop(columns="y"), frame["y"]

    def fit_peer(trees):
        matrix = dxgb.DaskQuantileDMatrix(client, *read())
        return dxgb.train(client, PEER, matrix, trees, verbose_eval=False)["booster"]

    with tempfile.TemporaryDirectory() as folder:
        for number in range(files):
            X, y = make(cp, file_rows, features, seed=number + 2)
            frame = cudf.DataFrame(X, columns=[f"x{at}" for at in range(features)]).assign(y=y)
            frame.to_parquet(f"{folder}/part.{number}.parquet")
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with LocalCUDACluster(**loopback) as cluster, Client(cluster) as client:
            ours(2).fit(f"{folder}/part.0.parquet", "y")
            ours(2).fit(*read())
            time.sleep(0.5)  # the worker frees that fit's pages
            client.run(lambda: __import__("tallywood.device.gpu").device.gpu.POOL.free_all_blocks())
            with peak_card_memory() as peak:
                ours(5).fit(*read())
            partitions = read()[0].npartitions
            own, model = timed(lambda: ours(trees).fit(*read()))
            by_path, _ = timed(lambda: ours(trees).fit(tw.Dataset(folder, target="y")))
            fit_peer(2)
            peer, booster = timed(lambda: fit_peer(trees))
    report("parquet", "s", own, peer, model, booster)
    print(f"{'':8} from tw.Dataset(path): {by_path:.3f} s, {peer / by_path:.2f}x")
    rows = files * file_rows
    histograms = 128 * features * 256 * 16
    allowed = (2.5 * features + 48) * rows + rows / partitions * (features + 1) * 4 + histograms
    print(
        f"{'':8} peak device memory {peak[0] / 1e9:.2f} GB, {peak[0] / rows:.0f} bytes a row; "
        f"the bound is {allowed / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    card = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, XGBoost {xgb.__version__}")
    for features in (13, 28):  # compiles the kernels
        X, y = make(cp, 5000, features)
        ours(3).fit(X, y).predict(X)
        xgb.train(PEER, xgb.QuantileDMatrix(X, y), 2)
    for name in sys.argv[1:] or [*SHAPES, "numpy", "parquet"]:
        jobs = {"numpy": from_numpy, "parquet": from_parquet}
        jobs[name]() if name in jobs else time_a_tree(name)
        cp.get_default_memory_pool().free_all_blocks()
