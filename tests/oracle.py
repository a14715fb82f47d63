"""A naive float64 grower on raw values, with no histograms and no fixed point."""

from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import combinations, count

import numpy as np
import pandas as pd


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


@dataclass(frozen=True)
class Rules:
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float = 1.0
    min_child_samples: int = 0
    max_leaves: int = 0
    grow_policy: str = "depthwise"
    max_delta_step: float = 0.0
    monotone_constraints: tuple = ()
    interaction_constraints: tuple = ()

    def leaf(self, g, h, bounds):
        """The best value within the bounds, and twice the fall in the loss that it gives."""
        g, h = g.sum(), h.sum() + self.reg_lambda
        value = np.clip(-np.sign(g) * max(abs(g) - self.reg_alpha, 0) / h, *bounds)
        return value, -2 * (g * value + self.reg_alpha * abs(value)) - h * value**2

    def may_meet(self, features):
        groups = self.interaction_constraints
        return not groups or len(features) == 1 or any(features <= set(group) for group in groups)


def grow(columns, g, h, depth, **rules):
    """Each row's leaf value in the greedy tree, whose leaves are split one at a time."""
    rules, values, queue, born = Rules(**rules), np.empty(len(g)), [], count()
    directions = rules.monotone_constraints or [0] * len(columns)

    def allowed(rows):
        enough = len(rows) >= max(rules.min_child_samples, 1)
        return enough and h[rows].sum() >= rules.min_child_weight

    def add_leaf(rows, depth, bounds, path):
        values[rows], own = rules.leaf(g[rows], h[rows], bounds)
        best, chosen = own + 1e-9 * abs(own) + rules.gamma, None
        for feature, column in enumerate(columns if depth else ()):
            for left in _left_sides(column[rows]) if rules.may_meet(path | {feature}) else ():
                sides = rows[left], rows[~left]
                if all(map(allowed, sides)):
                    (a, first), (b, second) = (rules.leaf(g[at], h[at], bounds) for at in sides)
                    if first + second > best and directions[feature] * (b - a) >= 0:
                        best, chosen = first + second, (feature, sides, (a + b) / 2)
        if chosen is not None:
            priority = own - best if rules.grow_policy == "lossguide" else 0
            heappush(queue, (priority, next(born), depth, bounds, path, *chosen))

    step, leaves = rules.max_delta_step or np.inf, 1
    add_leaf(np.arange(len(g)), depth, (-step, step), set())
    while queue and leaves != rules.max_leaves:
        *_, depth, (lower, upper), path, feature, sides, middle = heappop(queue)
        halves = [(lower, middle), (middle, upper)]
        ranges = halves[:: directions[feature]] if directions[feature] else [(lower, upper)] * 2
        for rows, bounds in zip(sides, ranges, strict=True):
            add_leaf(rows, depth - 1, bounds, path | {feature})
        leaves += 1
    return values


def boost_squared_error(columns, y, weight, rounds, depth, learning_rate, **penalties):
    margin = np.full(len(y), np.average(y, weights=weight))
    for _ in range(rounds):
        margin += learning_rate * grow(columns, (margin - y) * weight, weight, depth, **penalties)
    return margin
