"""The limited-memory quadratic model, and the search direction that it gives.

The notation is that of `kernels.lbfgsb`. All that is here is of the history's size, in float64,
on the host. Its loops are compiled rather than left to LAPACK, whose rounding varies by processor:
the ranks of a cluster must take the same steps.
"""

import math
import sys
from typing import Any

import numpy as np

from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.lbfgsb import (
    ACTIVE_S,
    DESCENT,
    FREE_S,
    FREE_Y,
    Direction,
    Path,
    S,
    Survey,
    Y,
    segment_minimum,
)
from tallywood.kernels.records import Array

_EPSILON = sys.float_info.epsilon
_LATEST = sys.float_info.max
_FREE, _ACTIVE = range(2)


@kernel
def _append(gram: Array, products: Array) -> None:
    """Adds the last pair of `products`; the oldest makes way if need be."""
    dropped = int(len(products) > gram.shape[-1])
    new = len(products) - 1 - dropped
    blocks = gram.reshape(8, gram.shape[-1], gram.shape[-1])
    for block in range(8 * dropped):
        for i in range(new):
            for j in range(new):
                blocks[block, i, j] = blocks[block, i + 1, j + 1]
    for pair in range(new + 1):
        for kind in range(2):
            found = products[pair + dropped, kind]
            for group, half, probe in (
                (_FREE, Y, FREE_Y),
                (_FREE, S, FREE_S),
                (_ACTIVE, S, ACTIVE_S),
            ):
                gram[group, half, kind, new, pair] = found[probe]
                gram[group, kind, half, pair, new] = found[probe]


@kernel
def _transfer(gram: Array, change: Array) -> None:
    """Moves products from the active variables to the free ones."""
    pairs = change.shape[1] // 2
    for row in range(2 * pairs):
        for other in range(2 * pairs):
            a, b, i, j = row // pairs, other // pairs, row % pairs, other % pairs
            gram[_FREE, a, b, i, j] += change[row, other]
            gram[_ACTIVE, a, b, i, j] -= change[row, other]


@kernel
def _factorise(gram: Array, pairs: int, theta: float, subspace: bool) -> Array:
    """F of N = [[-theta D, L'], [L, S S']], or of N less W W' over the free variables.

    D and L are the diagonal and the part below it of S Y'. The subtraction is done on paper,
    where it cancels exactly. A pivot of the wrong sign leaves NaN.
    """
    free, active = gram[_FREE], gram[_ACTIVE]
    whole = 0.0 if subspace else 1.0
    factor = np.zeros((2 * pairs, 2 * pairs))
    for i in range(pairs):
        for j in range(pairs):
            below = active[S, Y, i, j] + whole * free[S, Y, i, j]
            factor[pairs + i, j] = below if j < i else (whole - 1) * free[S, Y, i, j]
            if j <= i:
                factor[i, j] = (whole - 1) * free[Y, Y, i, j]
                factor[pairs + i, pairs + j] = active[S, S, i, j] + whole * free[S, S, i, j]
        factor[i, i] -= theta * (free[S, Y, i, i] + active[S, Y, i, i])
    for i in range(2 * pairs):
        for j in range(i + 1):
            rest = factor[i, j]
            for k in range(j):
                rest += factor[i, k] * factor[j, k] * (1 if k < pairs else -1)
            rest = -rest if j < pairs else rest
            factor[i, j] = rest / factor[j, j] if j < i else np.sqrt(rest) if rest > 0 else np.nan
    return factor


@kernel
def _substitute(factor: Array, vector: Array, first: int) -> None:
    """Multiplies by F^-1 in place. The entries before `first` are zero."""
    for i in range(first, len(vector)):
        for j in range(first, i):
            vector[i] -= factor[i, j] * vector[j]
        vector[i] /= factor[i, i]


@kernel
def _project(gram: Array, theta: float, descent: Array) -> tuple[Array, Array, float]:
    """F, F^-1 W d and d'W'N^-1 Wd."""
    pairs = len(descent) // 2
    factor, projected, total = _factorise(gram, pairs, theta, False), descent.copy(), 0.0
    _substitute(factor, projected, 0)
    for row in range(2 * pairs):
        total += projected[row] ** 2 * (-1 if row < pairs else 1)
    return factor, projected, total


@kernel
def _invert(factor: Array) -> Array:
    columns = np.zeros(factor.shape)
    for at in range(len(factor)):
        columns[at, at] = 1.0
        _substitute(factor, columns[at], at)
    return columns.T.copy()


@kernel
def _solve_subspace(gram: Array, theta: float, right: Array) -> tuple[Array, bool]:
    """The weights of the history's rows in the step to the minimum over the free variables."""
    pairs = len(right) // 2
    factor, weights, total = _factorise(gram, pairs, theta, True), right.copy(), 0.0
    _substitute(factor, weights, 0)
    for i in range(2 * pairs - 1, -1, -1):
        rest = -weights[i] if i < pairs else weights[i]
        for j in range(i + 1, 2 * pairs):
            rest -= factor[j, i] * weights[j]
        weights[i] = rest / factor[i, i]
        total += weights[i]
    return weights, math.isfinite(total)


class QuadraticModel:
    """The model about the current point, which `passes` holds."""

    def __init__(self, passes: Any, survey: Survey, corrections: int) -> None:
        self.passes, self.survey = passes, survey
        # [free or active, Y or S, Y or S, pair, pair]. Over the active variables only S S' and
        # the lower triangle of S Y' are needed, and only they are right.
        self._gram = np.zeros((2, 2, 2, corrections, corrections))
        self.forget()

    def forget(self) -> None:
        self.passes.pairs, self.theta, self._descent = 0, 1.0, np.empty(0)

    def update(self, survey: Survey, step: float, first_slope: float) -> None:
        """Moves to the trial point, and keeps its pair unless the curvature is not positive."""
        self.passes.accept_trial()
        self.survey, products = survey, survey.products
        sy = products.item(-1, Y, FREE_S) + products.item(-1, Y, ACTIVE_S)
        if sy * step > -_EPSILON * first_slope and 0 < survey.y_squared / sy < math.inf:
            _append(self._gram, products)
            self.passes.keep_pair()
            self.theta, products = survey.y_squared / sy, products[-self.passes.pairs :]
        else:
            products = products[:-1]
        self._descent = products[:, :, DESCENT].T.flatten()

    def cauchy_time(self) -> float:
        """Where the model has its first minimum along the projected steepest descent path."""
        if not self.passes.pairs:
            return 1 / self.theta  # the model is separable, so bounds do not move its minimum
        dd = self.survey.descent_squared
        factor, descent, dd_history = _project(self._gram, self.theta, self._descent)
        least = _EPSILON * (dd - dd_history)
        if not least > 0:
            return math.nan
        time = segment_minimum(dd, dd_history, 0.0, self.theta, least)
        if time < -self.survey.minus_first_hit:
            return time
        path, reach = Path(self.theta, dd, least, descent, _invert(factor)), 1.25
        while True:
            horizon = min(reach * time, _LATEST)
            time = self.passes.walk(path, horizon)
            if not horizon < time < math.inf:
                return float(time)
            reach *= 2

    def propose(self) -> tuple[Array, Direction] | None:
        """The next trial point and the direction to it; None if rounding has spoilt the model."""
        passes, survey, right = self.passes, self.survey, self._descent
        time = self.cauchy_time()
        if not math.isfinite(time):
            return None
        if survey.free_set_changed or time >= -survey.minus_first_hit or not passes.pairs:
            change = passes.regroup(time)
            _transfer(self._gram, change)
            right = right + change[-2] + self.theta * change[-1]
        weights, solved = _solve_subspace(self._gram, self.theta, right)
        if not solved:
            return None
        point, direction = passes.aim(weights, self.theta, time, 1.0)
        if direction.slope > 0 and direction.minus_fraction > -1:
            del point  # projecting turned the step uphill: stop at the first bound instead
            point, direction = passes.aim(weights, self.theta, time, -direction.minus_fraction)
        return point, direction
