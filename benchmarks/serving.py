"""Prediction and SHAP beside XGBoost, and nvForest where it is installed, on exported models.

python benchmarks/serving.py {cpu,cuda} [predict] [shap] [forest]
"""

import argparse
import statistics
import tempfile
import time
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import xgboost
from dask.system import CPU_COUNT
from shapes import make

import tallywood as tw

FEATURES = 28
ROWS = {
    "cpu": {"train": 200_000, "predict": 200_000, "shap": 512},
    "cuda": {"train": 2_000_000, "predict": 11_000_000, "shap": 32_768},
}


def timed(work, X):
    """The median seconds of at least three calls after a first, and the answer on the host."""
    seconds = []
    while len(seconds) < 4 or sum(seconds[1:]) < 0.2:
        began = time.perf_counter()
        answer = work(X)
        if DEVICE == "cuda":
            xp.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:]), answer if isinstance(
        answer, np.ndarray
    ) else answer.get()


def race(name, X, own, peers):
    ours, expected = timed(own, X)

    def speed(seconds):
        return f"{seconds * 1e6:,.0f} us" if len(X) == 1 else f"{len(X) / seconds:,.0f} rows/s"

    print(f"{name}, {len(X):,} row(s): tallywood {speed(ours)}")
    for peer, work in peers.items():
        theirs, found = timed(work, X)
        found = found.reshape(len(X), -1)
        error = abs(found - expected[:, -found.shape[1] :]).max()
        print(f"  {peer} {speed(theirs)}: {theirs / ours:.2f}x; differs by {error:.0e}", flush=True)


def exported(model, name):
    path = Path(FOLDER) / f"{name}.json"
    model.fit(*make(xp, ROWS[DEVICE]["train"], FEATURES)).export(path)
    booster = xgboost.Booster(model_file=path)
    booster.set_param({"device": DEVICE})
    print(f"{name}: {len(model.model_.ensemble.nodes):,} nodes")
    return model, booster, path


@cache
def boosted():
    model = tw.BoostingClassifier(n_estimators=500, max_depth=8, device=DEVICE, verbosity=0)
    return exported(model, "500 trees of depth 8")


def batches(X, booster):
    """All rows and then one, with XGBoost on the threads that suit each."""
    for rows, threads in ((X, CPU_COUNT), (X[:1], 1)):
        booster.set_param({"nthread": threads})
        yield rows


def predictions(name, model, booster, path):
    X, _ = make(xp, ROWS[DEVICE]["predict"], FEATURES, seed=1)
    peers = {"xgboost": partial(booster.inplace_predict, validate_features=False)}
    if DEVICE == "cuda" and find_spec("nvforest"):
        import nvforest

        loaded = nvforest.load_model(path, model_type="xgboost_json", device="gpu")
        method = "predict_proba" if hasattr(loaded, "predict_proba") else "predict"
    else:
        loaded = None
    for rows in batches(X, booster):
        if loaded is not None:  # at its best layout and chunk size for a batch of this kind
            tuned = loaded.optimize(data=rows[:500_000], predict_method=method)
            peers["nvforest"] = getattr(tuned, method)
        race(name, rows, model.predict_proba, peers)


def predict():
    predictions("predict", *boosted())


def forest():
    model = tw.ForestClassifier(n_estimators=10, max_depth=24, device=DEVICE)
    predictions("forest", *exported(model, "10 trees of depth 24"))


def shap():
    model, booster, _ = boosted()
    X, _ = make(xp, ROWS[DEVICE]["shap"], FEATURES, seed=1)
    for rows in batches(X, booster):
        explain = partial(booster.predict, xgboost.DMatrix(rows), pred_contribs=True)
        race("SHAP", rows, model.explain, {"xgboost": lambda _, explain=explain: explain()})


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (predict, shap, forest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=ROWS)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    arguments = parser.parse_args()
    DEVICE, machine, xp = arguments.device, f"{CPU_COUNT} cores", np
    if DEVICE == "cuda":
        import cupy as xp

        machine = xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{machine}, XGBoost {xgboost.__version__}")
    with tempfile.TemporaryDirectory() as FOLDER:
        for name in arguments.jobs:
            jobs[name]()
