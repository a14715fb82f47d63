"""Boosting on a sparse matrix beside XGBoost, on one GPU: depth 8, 256 bins, rate 0.1.

python benchmarks/boosting_sparse.py [TREES [ROWS [FEATURES]]]

Both sides are given the same SciPy CSR matrix, with 0.5% of its entries stored.
"""

import sys
from contextlib import ExitStack, contextmanager

import cupy as cp
import numpy as np
import xgboost as xgb
from boosting_gpu import PEER, ours, peak_card_memory, timed
from scipy import sparse
from shapes import log_loss

import tallywood as tw
from tallywood.device.gpu import POOL

DENSITY = 0.005


def make(rows, features, seed):
    """Positive values, like word weights, at random places. Early features matter most."""
    rng = cp.random.default_rng(seed)
    gaps = cp.log1p(-rng.random(int(1.01 * DENSITY * rows * features))) / np.log1p(-DENSITY)
    cells = cp.cumsum(gaps.astype(np.int64) + 1)
    starts = cp.searchsorted(cells, cp.arange(rows + 1) * features)
    places = (cells[: int(starts[-1])] % features).astype(np.int32)
    values = 0.05 + rng.random(len(places), dtype=np.float32)
    effects = cp.asarray(
        np.random.default_rng(0).normal(size=features) * 8 / (1 + np.arange(features) / 30)
    )
    running = cp.concatenate([cp.zeros(1), cp.cumsum(values * effects[places])])
    y = rng.random(rows) < 1 / (1 + cp.exp(-cp.diff(running[starts])))
    X = sparse.csr_matrix((values.get(), places.get(), starts.get()), (rows, features))
    return X, y.astype(np.float32).get()


@contextmanager
def tallywood_side(X, y):
    with tw.Dataset(X, y) as data:
        yield (
            lambda trees: ours(trees).fit(data),
            lambda model, X: model.predict(X, output_margin=True),
        )


def xgboost_side(kind):
    @contextmanager
    def side(X, y):
        matrix = kind(X, y)
        yield (
            lambda trees: xgb.train(PEER, matrix, trees),
            lambda booster, X: booster.predict(xgb.DMatrix(X), output_margin=True),
        )

    return side


SIDES = {
    "tallywood": tallywood_side,
    "xgboost, DMatrix": xgboost_side(xgb.DMatrix),
    "xgboost, QuantileDMatrix": xgboost_side(xgb.QuantileDMatrix),
}


def measure(name, train, held_out, trees):
    cp.get_default_memory_pool().free_all_blocks()
    POOL.free_all_blocks()
    with ExitStack() as stack:
        with peak_card_memory() as peak:
            opening, (fit, predict) = timed(lambda: stack.enter_context(SIDES[name](*train)))
            first, _ = timed(lambda: fit(2))
        seconds, model = timed(lambda: fit(trees))
        loss = log_loss(np, predict(model, held_out[0]), held_out[1])
    print(
        f"{name}: {seconds / trees * 1e3:.2f} ms a tree; {opening + first:.2f} s to bin and grow "
        f"two; peak {peak[0] / 1e9:.2f} GB on the card; held-out loss {loss:.5f}",
        flush=True,
    )


def warm_up():
    for side in SIDES.values():
        with side(*make(20_000, 500, seed=2)) as (fit, _):
            fit(3)


def main(trees=100, rows=10_000_000, features=5000):
    card = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    warm_up()
    train, held_out = make(rows, features, seed=0), make(rows // 20, features, seed=1)
    print(f"{card}, XGBoost {xgb.__version__}; {rows:,} x {features:,}, {train[0].nnz:,} stored")
    for name in SIDES:
        measure(name, train, held_out, trees)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
