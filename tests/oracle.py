"""A naive float64 grower on raw values, with no histograms and no fixed point."""

from itertools import combinations

import numpy as np
import pandas as pd


def _score(g, h, reg_alpha, reg_lambda):
    return max(abs(g.sum()) - reg_alpha, 0) ** 2 / (h.sum() + reg_lambda)


def _left_sides(column):
    """Every way to split a column. Missing values may go to either side."""
    missing = pd.isna(column)
    if column.dtype == object:
        labels = np.where(missing, "missing", column)
        present = sorted(set(labels))
        for size in range(1, len(present)):
            yield from (np.isin(labels, chosen) for chosen in combinations(present, size))
        return
    for threshold in np.unique(column[~missing]):
        yield column <= threshold
        if missing.any():
            yield (column <= threshold) | missing


def grow(columns, g, h, depth, *, reg_lambda=1.0, reg_alpha=0.0, gamma=0.0, min_child_weight=1.0):
    """Each row's leaf value in the best greedy tree."""
    values = np.empty(len(g))

    def visit(rows, depth):
        def score(side):
            return _score(g[rows[side]], h[rows[side]], reg_alpha, reg_lambda)

        def allowed(side):
            return side.any() and h[rows[side]].sum() >= min_child_weight

        best, chosen = score(slice(None)) * (1 + 1e-9) + gamma, None
        for column in columns if depth else ():
            for left in _left_sides(column[rows]):
                if allowed(left) and allowed(~left) and score(left) + score(~left) > best:
                    best, chosen = score(left) + score(~left), left
        if chosen is None:
            total = g[rows].sum()
            values[rows] = (
                -np.sign(total) * max(abs(total) - reg_alpha, 0) / (h[rows].sum() + reg_lambda)
            )
        else:
            visit(rows[chosen], depth - 1)
            visit(rows[~chosen], depth - 1)

    visit(np.arange(len(g)), depth)
    return values


def boost_squared_error(columns, y, weight, rounds, depth, learning_rate, **penalties):
    margin = np.full(len(y), np.average(y, weights=weight))
    for _ in range(rounds):
        margin += learning_rate * grow(columns, (margin - y) * weight, weight, depth, **penalties)
    return margin
