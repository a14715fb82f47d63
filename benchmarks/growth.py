"""Time a tree under each growth policy, sampling mode and constraint, beside the peers.

python benchmarks/growth.py [leaves] [narrow] [modes] [lightgbm]    on one GPU
python benchmarks/growth.py cpu
"""

import gc
import statistics
import sys
import time

import numpy as np
import xgboost as xgb
from dask.system import CPU_COUNT
from shapes import SHAPES, log_loss, make

import tallywood as tw
from tallywood.device import to_host

LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}
LIGHTGBM = {"objective": "binary", "num_leaves": 255, "min_child_samples": 1, "verbose": -1}
LIGHTGBM |= {"min_child_weight": 1, "reg_lambda": 1}
MODES = {
    "default": {},
    "subsample": {"subsample": 0.5},
    "colsample_bytree": {"colsample_bytree": 0.5},
    "colsample_bylevel": {"colsample_bylevel": 0.5},
    "colsample_bynode": {"colsample_bynode": 0.5},
    "monotone": {"monotone_constraints": "(1,0,0,-1" + ",0" * 24 + ")"},
    "interaction": {"interaction_constraints": str([[*range(16)], [*range(12, 28)]])},
    "max_delta_step": {"max_delta_step": 0.7},
}


def a_tree(train, trees):
    """Median milliseconds a tree, and the model. Every `train` waits for its device."""
    train(3)
    gc.collect()  # an earlier table is not freed on this one's time
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 1.5:
        began = time.perf_counter()
        model = train(trees)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) / trees * 1e3, model


class Race:
    """One table, which each library bins once."""

    def __init__(self, device, rows, features, max_bin=256):
        self.xp = __import__("cupy") if device == "cuda" else np
        self.train = make(self.xp, rows, features)
        self.test = make(self.xp, min(rows, 500_000), features, seed=1)
        self.common = {"device": device, "max_bin": max_bin, "learning_rate": 0.1, "max_depth": 8}
        self.data = tw.Dataset(*self.train)
        self.matrix = xgb.QuantileDMatrix(*self.train, max_bin=max_bin)

    def loss(self, margin):
        return log_loss(self.xp, self.xp.asarray(margin), self.test[1])

    def tallywood(self, settings, trees):
        model = tw.BoostingClassifier(verbosity=0, **self.common | settings)
        took, _ = a_tree(lambda count: model.set_params(n_estimators=count).fit(self.data), trees)
        return took, self.loss(model.predict(self.test[0], output_margin=True))

    def xgboost(self, settings, trees):
        settings = {"objective": "binary:logistic", **self.common, **settings}
        took, booster = a_tree(lambda count: xgb.train(settings, self.matrix, count), trees)
        return took, self.loss(booster.inplace_predict(self.test[0], predict_type="margin"))

    def lightgbm(self, _, trees):
        import lightgbm

        settings = {**LIGHTGBM, "device_type": self.common["device"], "num_threads": CPU_COUNT}
        data = lightgbm.Dataset(*map(to_host, self.train), params=settings).construct()
        took, booster = a_tree(lambda count: lightgbm.train(settings, data, count), trees)
        return took, self.loss(booster.predict(to_host(self.test[0]), raw_score=True))

    def run(self, name, settings, trees, *peers):
        results = {side: getattr(self, side)(settings, trees) for side in ("tallywood", *peers)}
        cells = "; ".join(
            f"{side} {ms:.2f} ms, loss {loss:.4f}" for side, (ms, loss) in results.items()
        )
        own, *others = (took for took, _ in results.values())
        print(
            f"{name:24} {cells}" + (f" -> {min(others) / own:.2f}x" if others else ""), flush=True
        )
        return own


def leaves(*peers):
    for shape in ("higgs", "year"):
        Race("cuda", *SHAPES[shape]).run(f"{shape}, 255 leaves", LEAF_WISE, 50, "xgboost", *peers)


def modes():
    race = Race("cuda", *SHAPES["higgs"])
    for name, settings in MODES.items():
        race.run(f"higgs, {name}", settings, 60, "xgboost")
    race.run("higgs, min_child_samples", {"min_child_samples": 20}, 60)


def narrow():
    from tallywood.data.tiers import held_bytes
    from tallywood.device import resolve_device

    for shape in ("higgs", "year", "epsilon"):
        found = []
        for max_bin in (256, 16):
            race = Race("cuda", *SHAPES[shape], max_bin)
            took = race.run(f"{shape}, max_bin={max_bin}", {}, 60)
            found.append((took, sum(held_bytes(resolve_device("cuda", 1)).values())))
            race.data.close()
        speed, size = np.divide(*found)
        print(f"{'':24} {speed:.2f} times as fast, in pages of {1 / size:.2f} the size")


def cpu():
    for rows, features in ((1_000_000, 28), (200_000, 90)):
        Race("cpu", rows, features).run(f"{rows:,} x {features}", LEAF_WISE, 30, "lightgbm")


if __name__ == "__main__":
    jobs = {"leaves": leaves, "modes": modes, "narrow": narrow, "cpu": cpu}
    jobs["lightgbm"] = lambda: leaves("lightgbm")
    chosen = sys.argv[1:] or ["lightgbm", "narrow", "modes"]
    if chosen != ["cpu"]:
        print(__import__("cupy").cuda.runtime.getDeviceProperties(0)["name"].decode(), end=", ")
    print(f"{CPU_COUNT} cores, XGBoost {xgb.__version__}")
    for name in chosen:
        jobs[name]()
