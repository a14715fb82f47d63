"""A whole forest `fit` beside cuML on a GPU and scikit-learn on the CPU, at equal settings.

python benchmarks/forest.py gpu [higgs:16 year:18 ...] [--trees N]
python benchmarks/forest.py cpu [--trees N]
python benchmarks/forest.py accuracy --data FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from dask.system import CPU_COUNT
from shapes import SHAPES, make
from sklearn import ensemble

import tallywood as tw

CASES = ["higgs:16", "higgs:18", "higgs:24", "higgs:32", "year:18", "epsilon:18", "airline:18"]
REAL = ["adult", "letter", "higgs_sample", "california_housing"]
BINS, HELD_OUT = 128, 200_000


def quality(kind, predicted, y):
    """Accuracy, or RMSE."""
    return float(
        (predicted == y).mean() if kind == "Classifier" else ((predicted - y) ** 2).mean() ** 0.5
    )


def race(name, kind, models, train, test):
    """Each side's time includes its binning, and ends when the model can predict."""
    results = {}
    for library, model in models.items():
        trees = model.n_estimators
        model.set_params(n_estimators=2).fit(train[0][:20_000], train[1][:20_000])  # compiles
        began = time.perf_counter()
        model.set_params(n_estimators=trees).fit(*train)
        took = time.perf_counter() - began
        results[library] = took / trees, quality(kind, model.predict(test[0]), test[1])
    measure = "accuracy" if kind == "Classifier" else "RMSE"
    cells = (
        f"{key} {1e3 * took:,.1f} ms a tree, {measure} {score:.4f}"
        for key, (took, score) in results.items()
    )
    (ours, _), *peers = results.values()
    print(f"{name}: {'; '.join(cells)} -> {min(peers)[0] / ours:.1f}x", flush=True)


def on_gpu(cases, default_trees, streams):
    import cuml
    import cupy as cp

    card = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, cuML {cuml.__version__}, {BINS} bins")
    for case in cases:
        shape, depth, trees = (*case.split(":"), default_trees)[:3]
        rows, features = SHAPES[shape]
        X, y = make(cp, rows + HELD_OUT, features)
        kind = "Regressor" if shape == "year" else "Classifier"
        y = y + X[:, 0] * X[:, 2] + cp.sin(X[:, 4]) if kind == "Regressor" else y.astype(cp.int32)
        common = {"n_estimators": int(trees), "max_depth": int(depth), "random_state": 0}
        common["max_features"] = 1.0 if kind == "Regressor" else "sqrt"
        peer = getattr(cuml.ensemble, f"RandomForest{kind}")
        models = {"tallywood": getattr(tw, f"Forest{kind}")(max_bin=BINS, device="cuda", **common)}
        models |= {f"cuML, {n} streams": peer(n_bins=BINS, n_streams=n, **common) for n in streams}
        race(
            f"{shape}, depth {depth}, {trees} trees",
            kind,
            models,
            (X[:rows], y[:rows]),
            (X[rows:], y[rows:]),
        )
        del X, y, models
        cp.get_default_memory_pool().free_all_blocks()


def on_cpu(trees):
    print(f"{CPU_COUNT} cores, scikit-learn {sklearn.__version__}, {trees} trees")
    models = {
        "tallywood": tw.ForestClassifier(trees, device="cpu"),
        "scikit-learn": ensemble.RandomForestClassifier(trees, n_jobs=CPU_COUNT, random_state=0),
    }
    race("500k x 28", "Classifier", models, make(np, 500_000, 28), make(np, HELD_OUT, 28, seed=1))


def on_real_data(folder, seeds=5):
    """Default forests, on every fifth row. scikit-learn gets categories as their codes."""
    for name in REAL:
        X = pd.read_parquet(folder / f"{name}.parquet")
        y, held = X.pop("target").to_numpy(), np.arange(len(X)) % 5 == 0
        texts = X.select_dtypes(exclude="number")
        coded = X.assign(**{c: X[c].astype("category").cat.codes for c in texts})
        kind = "Regressor" if name == "california_housing" else "Classifier"
        sides = {
            "tallywood": (getattr(tw, f"Forest{kind}"), X),
            "scikit-learn": (getattr(ensemble, f"RandomForest{kind}"), coded),
        }
        for library, (forest, rows) in sides.items():
            fits = (
                forest(random_state=seed, n_jobs=-1).fit(rows[~held], y[~held])
                for seed in range(seeds)
            )
            scores = [quality(kind, model.predict(rows[held]), y[held]) for model in fits]
            print(f"{name}, {library}: {np.mean(scores):.4f} +- {np.std(scores):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["gpu", "cpu", "accuracy"])
    parser.add_argument("cases", nargs="*", default=CASES, help="SHAPE:DEPTH[:TREES]")
    parser.add_argument("--trees", type=int, default=32)
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 8], help="cuML's best counts")
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(REAL)} as Parquet")
    arguments = parser.parse_args()
    if arguments.what == "gpu":
        on_gpu(arguments.cases, arguments.trees, arguments.streams)
    elif arguments.what == "cpu":
        on_cpu(arguments.trees)
    else:
        on_real_data(arguments.data)
