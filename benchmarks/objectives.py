"""Time a tree under each objective, beside XGBoost at equal settings: depth 8, 256 bins, rate 0.1.

python benchmarks/objectives.py [cuda|cpu] [SHAPE] [TREES]

Times leave out binning, and hold all else that a fit does. A query has 100 rows.
"""

import sys
import time
from importlib import import_module

import xgboost as xgb
from shapes import SHAPES, make

import tallywood as tw

CASES = {  # for each kind of estimator: the objective, its metric, and further settings
    "Regressor": [
        ("reg:squarederror", "rmse", {}),
        ("count:poisson", "poisson-nloglik", {}),
        ("reg:quantileerror", "quantile", {"quantile_alpha": 0.9}),
        ("reg:absoluteerror", "mae", {}),
        ("reg:gamma", "gamma-deviance", {}),
        ("reg:tweedie", "tweedie-nloglik@1.5", {}),
        ("reg:pseudohubererror", "mphe", {}),
    ],
    "Ranker": [("rank:ndcg", "ndcg@10", {}), ("rank:map", "map@10", {})],
    "Classifier": [("binary:logistic", "logloss", {"scale_pos_weight": 3})],
}


def rows_for(xp, kind, rows, features, seed):
    X, y = make(xp, rows, features, seed)
    if kind == "Regressor":
        y = xp.exp(y + xp.random.default_rng(seed + 7).standard_normal(rows, dtype=xp.float32) / 2)
    return X, y, xp.arange(rows) // 100 if kind == "Ranker" else None


def timed(xp, work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    float(xp.zeros(1)[0])  # waits for the device
    return time.perf_counter() - began, result


def main(device="cuda", shape="higgs", trees="100"):
    xp, (rows, features) = import_module("cupy" if device == "cuda" else "numpy"), SHAPES[shape]
    card = xp.cuda.runtime.getDeviceProperties(0)["name"].decode() if device == "cuda" else "CPU"
    print(f"{card}, XGBoost {xgb.__version__}, {rows:,} x {features}, {trees} trees")
    for kind, cases in CASES.items():
        X, y, qid = rows_for(xp, kind, rows, features, 0)
        data, matrix = tw.Dataset(X, y, group=qid), xgb.QuantileDMatrix(X, y, qid=qid)
        X, y, qid = rows_for(xp, kind, min(rows, 500_000), features, 1)
        fresh, fresh_matrix = tw.Dataset(X, y, group=qid), xgb.DMatrix(X, y, qid=qid)
        for objective, metric, more in cases:
            settings = {"max_depth": 8, "learning_rate": 0.1, "device": device, **more}
            settings |= {"objective": objective, "eval_metric": metric}
            model = getattr(tw, f"Boosting{kind}")(n_estimators=2, verbosity=0, **settings)
            model.fit(data)  # bins the rows, and compiles the kernels
            own, _ = timed(xp, model.set_params(n_estimators=int(trees)).fit, data)
            xgb.train(settings, matrix, 2)
            peer, booster = timed(xp, xgb.train, settings, matrix, int(trees))
            theirs = float(booster.eval(fresh_matrix).rpartition(":")[2])
            print(
                f"{objective:21} {own / int(trees) * 1e3:6.2f} and {peer / int(trees) * 1e3:6.2f} "
                f"ms a tree: {peer / own:5.2f}x; held-out {metric} "
                f"{model.evaluate(fresh)[metric]:.5f} and {theirs:.5f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
