"""A whole `fit` on the CPU beside XGBoost and LightGBM, and the loss on public data sets.

python benchmarks/boosting_cpu.py [tall] [wide] [--data FOLDER]
"""

import argparse
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from dask.system import CPU_COUNT
from shapes import make
from sklearn.metrics import log_loss, root_mean_squared_error

import tallywood as tw

SHAPES = {"tall": (1_000_000, 28, 100), "wide": (50_000, 1000, 30)}  # rows, features, trees
REAL = ["adult", "higgs_sample", "letter", "california_housing"]


def contenders(kind, trees, depth):
    """The three libraries at equal settings."""
    common = {"n_estimators": trees, "max_depth": depth, "learning_rate": 0.1, "n_jobs": CPU_COUNT}
    common |= {"reg_lambda": 1, "min_child_weight": 1}
    leaves = {"num_leaves": 2**depth, "min_child_samples": 1, "verbose": -1}
    return {
        "tallywood": getattr(tw, f"Boosting{kind}")(device="cpu", **common),
        "xgboost": getattr(xgboost, f"XGB{kind}")(enable_categorical=True, **common),
        "lightgbm": getattr(lightgbm, f"LGBM{kind}")(**common, **leaves),
    }


def race(name, kind, trees, depth, train, test):
    results = {}
    for library, model in contenders(kind, 2, depth).items():
        model.fit(train[0][:20_000], train[1][:20_000])  # compiles, and starts threads
        began = time.perf_counter()
        model.set_params(n_estimators=trees).fit(*train)
        took = time.perf_counter() - began
        if kind == "Regressor":
            results[library] = took, root_mean_squared_error(test[1], model.predict(test[0]))
        else:
            results[library] = took, log_loss(test[1], model.predict_proba(test[0]))
    (ours, loss), *peers = results.values()
    cells = "; ".join(
        f"{key} {took:.2f} s, loss {loss:.5g}" for key, (took, loss) in results.items()
    )
    speed, excess = min(took for took, _ in peers) / ours, loss / min(loss for _, loss in peers) - 1
    print(f"{name}: {cells} -> {speed:.2f}x the faster, loss {excess:+.2%}", flush=True)


def real(folder, name):
    frame = pd.read_parquet(folder / f"{name}.parquet")
    y, kind = frame.pop("target"), "Regressor" if name == "california_housing" else "Classifier"
    y = y.to_numpy() if kind == "Regressor" else pd.factorize(y, sort=True)[0]
    X = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    held = np.arange(len(y)) % 5 == 0
    race(name, kind, 100, 6, (X[~held], y[~held]), (X[held], y[held]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(REAL)} as Parquet")
    arguments = parser.parse_args()
    print(f"{CPU_COUNT} cores, XGBoost {xgboost.__version__}, LightGBM {lightgbm.__version__}")
    for name in arguments.shapes:
        rows, features, trees = SHAPES[name]
        train, test = make(np, rows, features), make(np, 50_000, features, seed=1)
        race(name, "Classifier", trees, 8, train, test)
    for name in REAL if arguments.data else ():
        real(arguments.data, name)
