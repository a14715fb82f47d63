"""Changes of variables that make a linear model's objective round, and its L1 penalty a box.

They change the way to the optimum, never the optimum. Arrays are [outputs, width + 1].
"""

from typing import Any, NamedTuple

import numpy as np

from tallywood.kernels.records import Array

# A bounded coefficient that free ones can stand in for has next to no curvature left.
_LEAST_SCHUR = 1e-4


class Limits(NamedTuple):
    lower: Array
    upper: Array
    l1: float  # on all but the intercept


class Scaling:
    """Gives each coefficient a curvature of one."""

    def __init__(self, curvatures: Array, shiftable: Array | None) -> None:
        """A softmax does not change if all classes shift alike: `shiftable` places will not."""
        self.scales, self._shiftable = curvatures**-0.5, shiftable

    def _unshifted(self, vector: Array) -> Array:
        return vector if self._shiftable is None else vector - self._shiftable * vector.mean(axis=0)

    def step(self, move: Array) -> Array:
        return self._unshifted(self.scales * move)

    def slope(self, gradient: Array) -> Array:
        return self.scales * self._unshifted(gradient)


class Whitening:
    """Makes the Hessian of the `free` coefficients the identity. The others are only scaled, so
    that their box stays a box, and as one of them moves, the free ones follow at their best."""

    def __init__(self, xp: Any, hessian: Array, free: Array) -> None:
        mask, lengths = free.ravel(), xp.sqrt(xp.diagonal(hessian))
        unit, identity = hessian / lengths / lengths[:, None], xp.eye(len(mask))
        inverse = xp.linalg.inv(xp.linalg.cholesky(xp.where(mask & mask[:, None], unit, identity)))
        unit *= ~mask & mask[:, None]
        coupling = inverse @ unit
        stretch = xp.maximum(1.0 - (coupling * coupling).sum(axis=0), _LEAST_SCHUR) ** -0.5
        identity -= coupling
        self._matrix = inverse.T @ identity
        self._matrix *= stretch / lengths[:, None]
        self.scales = (stretch / lengths).reshape(free.shape)

    def step(self, move: Array) -> Array:
        return (self._matrix @ move.ravel()).reshape(move.shape)

    def slope(self, gradient: Array) -> Array:
        return (gradient.ravel() @ self._matrix).reshape(gradient.shape)


class Coordinates:
    """The optimiser's variables, [parts, outputs, width + 1], which are zero at `origin`.

    Under L1 a coefficient is one non-negative part less another. A `free` coefficient has one
    unbounded part, and its penalty keeps the sign that it has at the origin.
    """

    def __init__(
        self, xp: Any, origin: Array, limits: Limits, free: Array, metric: Scaling | Whitening
    ) -> None:
        self._xp, self._origin, self._free, self._metric = xp, origin, free, metric
        self._split, self._all_free = limits.l1 > 0, bool(free.all())
        lower, upper, scales = limits.lower, limits.upper, metric.scales
        if self._split:
            self._parts, self._least, self._most = (
                xp.maximum(xp.stack([positive, -negative]), 0.0)
                for positive, negative in ((origin, origin), (lower, upper), (upper, lower))
            )
            penalised = xp.arange(origin.shape[1]) < origin.shape[1] - 1
            sign = xp.sign(origin) * free * penalised
            of_free = metric.slope(limits.l1 * sign)
            self._l1_slope = limits.l1 * scales * ~free + xp.stack([of_free, -of_free])
            lower = xp.where(sign > 0, self._least[0], lower)
            upper = xp.where(sign < 0, -self._least[1], upper)
        else:
            self._parts, self._least, self._most = origin[None], lower[None], upper[None]
        self.lower = xp.where(free, 0.0, (self._least - self._parts) / scales)
        self.upper = xp.where(free, 0.0, (self._most - self._parts) / scales)
        self.lower[0] = xp.where(free, -np.inf, self.lower[0])
        self.upper[0] = xp.where(free, np.inf, self.upper[0])
        # Outside these, the free coefficients break their bounds or change their signs.
        self.floor, self.ceiling = xp.where(free, lower, -np.inf), xp.where(free, upper, np.inf)
        self.is_boxed = not self._all_free
        self.is_guess = bool((xp.isfinite(self.floor) | xp.isfinite(self.ceiling)).any())

    def _joined(self, parts: Array) -> Array:
        return parts[0] - parts[1] if self._split else parts[0]

    def coefficients(self, moved: Array, at_lower: Array, at_upper: Array) -> Array:
        """Exactly at a bound, or zero, where the masks say that the variables have got there."""
        xp, stepped = self._xp, self._origin + self._metric.step(self._joined(moved))
        if self._all_free:
            return stepped
        parts = xp.clip(self._parts + self._metric.scales * moved, self._least, self._most)
        parts = xp.where(at_lower, self._least, xp.where(at_upper, self._most, parts))
        return xp.where(self._free, stepped, self._joined(parts))

    def slope(self, gradient: Array) -> Array:
        """The variables' gradient, from that of the objective without its L1 term."""
        slope = self._metric.slope(gradient)
        return self._xp.stack([slope, -slope]) + self._l1_slope if self._split else slope[None]

    def l1_change(self, moved: Array) -> Array:
        return (self._l1_slope * moved).sum() if self._split else 0.0
