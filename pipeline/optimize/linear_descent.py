"""One run of L-BFGS-B in one set of coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallywood.device import to_host
from tallywood.kernels.records import Array
from tallywood.optimize.lbfgsb import minimize
from tallywood.optimize.linear_coordinates import Coordinates

# Near the optimum, rounding hides the difference of two values long before it hides the gradient.
# Differences below this share of the objective are taken from the gradients.
_LEAST_DIFFERENCE = 1e-10


def corrections(variables: int) -> int:
    return 20 if variables <= 2**16 else 10


class Point(NamedTuple):
    """With the objective and its gradient there, both without the L1 term."""

    coefficients: Array
    value: Array
    gradient: Array


class _Trial(NamedTuple):
    """A point in the optimiser's terms, which include the L1 penalty."""

    point: Point
    moved: Array
    slope: Array
    change: float  # of the objective, from the start


class _Crossed(Exception):
    """A trial is better, but a coefficient that was taken for free has met its bound."""


class Descent:
    """`here` is the best point so far, and `converged` says whether it meets the tolerance.

    `crossed` marks the coefficients that were taken for free in error, if that ended the run.
    """

    def __init__(
        self,
        xp: Any,
        start: Point,
        coordinates: Coordinates,
        evaluate: Callable[[Array], Point],
        size: float,
    ) -> None:
        """`size` is the objective's, which the tolerance and rounding are measured against."""
        self._xp, self._coordinates, self._evaluate, self._size = xp, coordinates, evaluate, size
        slope = coordinates.slope(start.gradient)
        self._best = self._latest = _Trial(start, xp.zeros_like(slope), slope, 0.0)
        self.converged = False
        self.crossed: Array | None = None

    @property
    def here(self) -> Point:
        return self._best.point

    @property
    def gain(self) -> float:
        """By how much the objective fell. Meeting a bound is progress, however small the step."""
        return -self._best.change if self.crossed is None else np.inf

    def run(self, tolerance: float, iterations: int, goes_on: Callable[[Point], bool]) -> None:
        """`goes_on` hears of each iteration."""
        xp, coordinates = self._xp, self._coordinates
        slope, enough = self._best.slope, tolerance * self._size**0.5
        projected = xp.clip(-slope, coordinates.lower, coordinates.upper)
        steepest = float(abs(projected).max())
        self.converged = steepest <= enough
        if self.converged or not iterations:
            return
        # L-BFGS-B's first step has length one: in this unit, that is Newton's step.
        unit = steepest * float(((projected / steepest) ** 2).sum()) ** 0.5
        lower, upper, first = coordinates.lower / unit, coordinates.upper / unit, [slope / unit]

        def fun(variables: Array) -> tuple[float, Array]:
            if first:
                return 0.0, first.pop()
            ends = (variables <= lower, variables >= upper) if coordinates.is_boxed else (None,) * 2
            moved = variables * unit
            self._try(coordinates.coefficients(moved, *ends), moved)
            return self._latest.change / unit / unit, self._latest.slope / unit

        def accept(_: object) -> None:
            self._best = self._latest
            if not goes_on(self.here):
                raise StopIteration

        try:
            result = minimize(
                fun,
                xp.zeros_like(slope),
                bounds=(lower, upper) if coordinates.is_boxed else None,
                maxcor=corrections(slope.size),
                ftol=1e-14,
                gtol=enough / unit,
                maxiter=iterations,
                maxfun=25 * iterations,
                callback=accept,
            )
        except _Crossed:
            self._step_back()
            goes_on(self.here)
            return
        left = xp.clip(-result.jac, lower - result.x, upper - result.x)
        self.converged = float(abs(left).max()) <= enough / unit

    def _try(self, coefficients: Array, moved: Array) -> None:
        xp, best, coordinates = self._xp, self._best, self._coordinates
        point, step = self._evaluate(coefficients), moved - best.moved
        slope = coordinates.slope(point.gradient)
        sums = (
            point.value - best.point.value + coordinates.l1_change(step),
            (best.slope * step).sum(),
            (slope * step).sum(),
        )
        change, least, most = to_host(xp.stack(sums)).tolist()
        # A convex function's change lies between these two, and a quadratic's half-way.
        if abs(most - least) + abs(change - least) <= _LEAST_DIFFERENCE * self._size:
            change = (least + most) / 2
        self._latest = _Trial(point, moved, slope, best.change + change)
        if coordinates.is_guess and self._latest.change < self._best.change:
            outside = (coefficients < coordinates.floor) | (coefficients > coordinates.ceiling)
            if bool(outside.any()):
                raise _Crossed

    def _step_back(self) -> None:
        """To where the last step first met a bound. By convexity, that is still a gain."""
        xp, inside, trial = self._xp, self.here.coefficients, self._latest.point.coefficients
        clipped = xp.clip(trial, self._coordinates.floor, self._coordinates.ceiling)
        crossed = self.crossed = clipped != trial
        shares = xp.where(
            crossed, (clipped - inside) / xp.where(crossed, trial - inside, 1), np.inf
        )
        share = shares.min()
        cut = xp.where(shares == share, clipped, inside + share * (trial - inside))
        cut = xp.clip(cut, self._coordinates.floor, self._coordinates.ceiling)
        self._best = self._best._replace(point=self._evaluate(cut))
