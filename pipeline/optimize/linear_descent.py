"""One run of L-BFGS-B in one set of coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallywood.device import to_host
from tallywood.kernels.records import Array
from tallywood.optimize.lbfgsb import minimize
from tallywood.optimize.linear_coordinates import Coordinates

# Two values of the objective differ by rounding well before its gradient does. These are shares
# of the objective's size.
_TRUST_GRADIENTS_BELOW = 1e-8
_VALUE_NOISE = 1e-11


def corrections(variables: int) -> int:
    return 20 if variables <= 2**16 else 10


class Point(NamedTuple):
    """With the objective and its gradient there, both without the L1 term."""

    coefficients: Array
    value: Array
    gradient: Array


class _Trial(NamedTuple):
    point: Point
    change: float  # of the whole objective, from the start
    precise: bool


class _Crossed(Exception):
    """A trial is better, but a coefficient that was taken for free has met its bound."""


class Descent:
    """`here` is the best point so far, and `converged` says whether it meets the tolerance."""

    def __init__(
        self,
        xp: Any,
        start: Point,
        coordinates: Coordinates,
        evaluate: Callable[[Array], Point],
        size: float,
    ) -> None:
        """`size` is the objective's, which the tolerance and rounding are measured against."""
        self._xp, self._start, self._coordinates = xp, start, coordinates
        self._evaluate, self._size = evaluate, size
        self._best = self._latest = _Trial(start, 0.0, precise=True)
        self.converged = False

    @property
    def here(self) -> Point:
        return self._best.point

    def run(self, tolerance: float, iterations: int, goes_on: Callable[[Point], bool]) -> None:
        """`goes_on` hears of each iteration."""
        xp, coordinates = self._xp, self._coordinates
        slope, enough = coordinates.slope(self._start.gradient), tolerance * self._size**0.5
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
            self._try(coordinates.coefficients(moved, *ends), coordinates.l1_change(moved))
            point, change, _ = self._latest
            return change / unit / unit, coordinates.slope(point.gradient) / unit

        def accept(_: object) -> None:
            gain, self._best = self._best.change - self._latest.change, self._latest
            drowned = not self._best.precise and gain < _VALUE_NOISE * self._size
            if not goes_on(self.here) or drowned:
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

    def _try(self, coefficients: Array, l1_change: float) -> None:
        xp, start, coordinates = self._xp, self._start, self._coordinates
        point, step = self._evaluate(coefficients), coefficients - start.coefficients
        slopes = (start.gradient * step).sum(), (point.gradient * step).sum()
        change, least, most = to_host(xp.stack([point.value - start.value, *slopes])).tolist()
        # A convex function's change lies between these two, and a quadratic's half-way.
        precise = abs(most - least) <= _TRUST_GRADIENTS_BELOW * self._size
        precise &= abs(change - least) <= 2 * _TRUST_GRADIENTS_BELOW * self._size
        self._latest = _Trial(
            point, ((least + most) / 2 if precise else change) + l1_change, precise
        )
        if coordinates.is_guess and self._latest.change < self._best.change:
            outside = (coefficients < coordinates.floor) | (coefficients > coordinates.ceiling)
            if bool(outside.any()):
                raise _Crossed

    def _step_back(self) -> None:
        """To where the last step first met a bound. By convexity, that is still a gain."""
        xp, inside, trial = self._xp, self.here.coefficients, self._latest.point.coefficients
        clipped = xp.clip(trial, self._coordinates.floor, self._coordinates.ceiling)
        crossed = clipped != trial
        shares = xp.where(
            crossed, (clipped - inside) / xp.where(crossed, trial - inside, 1), np.inf
        )
        share = shares.min()
        cut = xp.where(shares == share, clipped, inside + share * (trial - inside))
        cut = xp.clip(cut, self._coordinates.floor, self._coordinates.ceiling)
        self._best = self._best._replace(point=self._evaluate(cut))
