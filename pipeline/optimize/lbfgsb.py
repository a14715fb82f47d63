"""L-BFGS-B: Byrd, Lu, Nocedal and Zhu (1995), with the projection of Morales and Nocedal (2011)."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from tallywood.kernels.lbfgsb import Direction, Survey
from tallywood.kernels.records import Array
from tallywood.optimize.arrays import Space
from tallywood.optimize.box import read_box
from tallywood.optimize.line_search import Outcome, Point, search
from tallywood.optimize.quadratic import QuadraticModel

_LONGEST_STEP = 1e10
_NOISE = 64  # roundings by which a value, usually a long sum, may be off

# Each reason for stopping, with SciPy's status for it.
_REASONS = {
    "gtol": (0, "Converged: the projected gradient is within gtol"),
    "ftol": (0, "Converged: the relative reduction of the value is within ftol"),
    "xtol": (0, "Converged: the step is within xtol"),
    "maxiter": (1, "Stopped: the number of iterations reached maxiter"),
    "maxfun": (1, "Stopped: the number of function evaluations reached maxfun"),
    "callback": (99, "Stopped by the callback"),
    "non_finite": (2, "Failed: fun returned a NaN or infinite value or gradient"),
    "line_search": (2, "Failed: the line search found no lower point; check fun's gradient"),
}


@dataclass(frozen=True)
class _Settings:
    maxcor: int
    maxiter: int
    maxfun: int
    maxls: int
    ftol: float
    gtol: float
    xtol: float


def _count(name: str, value: Any, least: int) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _tolerance(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and float(value) >= 0):
        raise ValueError(f"{name} must be a number, 0 or more, not {value!r}")
    return float(value)


def _scalar(value: Any) -> float:
    if isinstance(value, float):
        return float(value)
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"fun's value must be one real number, not {value!r}") from error


def _wants_result(callback: Callable[..., Any]) -> bool:
    try:
        return list(inspect.signature(callback).parameters) == ["intermediate_result"]
    except ValueError:  # some built-in functions have no signature
        return False


class _Descent:
    """One minimisation: the state that outlives an iteration, and the loop."""

    def __init__(
        self, fun: Callable[[Any], Any], space: Space, bounds: Any, settings: _Settings
    ) -> None:
        self.fun, self.space, self.settings = fun, space, settings
        self.box = box = read_box(bounds, space)
        start = space.x0.astype(space.dtype, order="C").ravel()
        space.xp.clip(start, box.lower, box.upper, out=start)
        if not space.xp.isfinite(start).all():
            at = int(space.xp.argmin(space.xp.isfinite(start)))
            raise ValueError(f"x0 is NaN or infinite at index {space.index(at)}")
        corrections = max(1, min(settings.maxcor, settings.maxiter))
        self.passes = space.device.primitives("lbfgsb").Passes(
            start, box.lower, box.upper, corrections
        )
        self.epsilon = float(np.finfo(space.dtype).eps)
        self.iterations = self.evaluations = 0
        self._proposed: Array = start.copy()
        self.point = self._evaluate(1.0)
        self.passes.accept_trial()
        self.model = QuadraticModel(self.passes, self.survey, corrections)

    def _evaluate(self, step: float) -> Point:
        """Calls `fun` on an array of its own, which it may keep or overwrite."""
        x, self._proposed = self._proposed if step == 1 else None, None
        returned = self.fun(self.space.present(self.passes.advance(step) if x is None else x))
        self.evaluations += 1
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("fun must return a pair: (value, gradient)")
        self.survey: Survey = self.passes.survey(self.space.flat_gradient(returned[1]), step)
        return Point(step, _scalar(returned[0]), self.survey.slope)

    def _search(self, direction: Direction) -> Outcome:
        if not -math.inf < direction.slope < 0:
            return Outcome(None, False)
        step, longest = 1.0, min(-direction.minus_longest_step, _LONGEST_STEP)
        if not self.iterations:  # nothing is known of the scale yet
            longest = 1.0 if self.box.has_bounds else longest
            if not self.box.is_closed and 0 < direction.length_squared < math.inf:
                step = min(1 / math.sqrt(direction.length_squared), longest)
        trials = min(self.settings.maxls, self.settings.maxfun - self.evaluations)
        origin = Point(0.0, self.point.value, direction.slope)
        rounding = self.epsilon * abs(origin.value) / 2
        return search(self._evaluate, origin, step, longest, trials, rounding)

    def _is_flat(self, direction: Direction) -> bool:
        """Whether the whole step promises no more than ftol, or than the values can show."""
        size = abs(self.point.value)
        negligible = max(self.settings.ftol * max(size, 1.0), _NOISE * self.epsilon * size)
        return bool(self.passes.pairs or direction.slope) and 0 <= -direction.slope <= negligible

    def _recover(self, reason: str) -> str | None:
        """After a failure, tries steepest descent unless that is what failed."""
        if not self.passes.pairs:
            return reason
        self.model.forget()
        return None

    def _iterate(self) -> str | None:
        """Takes a step if it can. Returns the reason to stop, if there is one."""
        settings, before = self.settings, self.point.value
        proposal = self.model.propose()
        if proposal is None:
            return self._recover("line_search")
        self._proposed, direction = proposal
        del proposal
        found, blocked = self._search(direction)
        self._proposed = None
        if found is None:
            if self.evaluations >= settings.maxfun:
                return "maxfun"
            if blocked:
                return self._recover("non_finite")
            return "ftol" if self._is_flat(direction) else self._recover("line_search")
        self.point = found
        self.iterations += 1
        self.model.update(self.survey, found.step, direction.slope)
        if self.survey.projected_gradient <= settings.gtol:
            return "gtol"
        if blocked:  # a step that NaN cut short says nothing about convergence
            return None
        if before - found.value <= settings.ftol * max(abs(before), abs(found.value), 1.0):
            return "ftol"
        return "xtol" if found.step * direction.largest_move <= settings.xtol else None

    def _result(self, x: Array, gradient: Array) -> OptimizeResult:
        return OptimizeResult(
            x=self.space.present(x),
            fun=self.point.value,
            jac=self.space.present(gradient),
            nit=self.iterations,
            nfev=self.evaluations,
            njev=self.evaluations,
        )

    def _is_stopped_by(self, callback: Callable[..., Any], wants_result: bool) -> bool:
        x = self.passes.x.copy()
        try:
            if wants_result:
                answer = callback(intermediate_result=self._result(x, self.passes.gradient.copy()))
            else:
                answer = callback(self.space.present(x))
        except StopIteration:
            return True
        return answer is True or answer is np.True_

    def run(self, callback: Callable[..., Any] | None) -> OptimizeResult:
        wants_result = callback is not None and _wants_result(callback)
        reason = None
        if not self.point.is_finite:
            reason = "non_finite"
        elif self.survey.projected_gradient <= self.settings.gtol:
            reason = "gtol"
        while reason is None:
            done = self.iterations
            if done >= self.settings.maxiter:
                reason = "maxiter"
            elif self.evaluations >= self.settings.maxfun:
                reason = "maxfun"
            else:
                reason = self._iterate()
            stepped = self.iterations > done
            if stepped and callback is not None and self._is_stopped_by(callback, wants_result):
                reason = "callback"
        result = self._result(self.passes.x, self.passes.gradient)
        status, message = _REASONS[reason]
        result.update(success=status == 0, status=status, reason=reason, message=message)
        return result


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    bounds: Any = None,
    *,
    args: tuple[Any, ...] = (),
    maxcor: int = 10,
    ftol: float = 2.220446049250313e-09,
    gtol: float = 1e-5,
    xtol: float = 0.0,
    maxiter: int = 15000,
    maxfun: int = 15000,
    maxls: int = 20,
    callback: Callable[..., Any] | None = None,
) -> OptimizeResult:
    """Minimises a smooth function within a box, by L-BFGS-B, on the device where `x0` lies.

    Parameters
    ----------
    fun : `fun(x, *args)` returns `(value, gradient)`. `x` is like `x0`, and always in the box.
    x0 : a NumPy, CuPy, PyTorch or JAX array of any shape. float32 stays; all else is float64.
    bounds : a tuple `(lower, upper)` of scalars or arrays, a `scipy.optimize.Bounds`, or a list
        of `(low, high)` pairs. None or an infinity leaves a side open.
    maxcor : how many corrections the quasi-Newton matrix keeps.
    ftol : stop when a step lowers the value by at most `ftol * max(|value|, 1)`.
    gtol : stop when no element of the projected gradient is larger.
    xtol : stop when a step moves no variable further.
    maxiter, maxfun, maxls : the most iterations, evaluations, and evaluations in a line search.
    callback : called after each iteration with `x`, or with an `OptimizeResult` if its one
        parameter is named `intermediate_result`. It stops the run by raising `StopIteration` or
        returning True.

    Returns
    -------
    An `OptimizeResult` with `x`, `fun`, `jac`, `nit`, `nfev`, `njev`, `success`, `status`,
    `message`, and `reason`: "gtol", "ftol" or "xtol" on success, otherwise "maxiter", "maxfun",
    "callback", "non_finite" or "line_search".
    """
    settings = _Settings(
        maxcor=_count("maxcor", maxcor, 1),
        maxiter=_count("maxiter", maxiter, 0),
        maxfun=_count("maxfun", maxfun, 1),
        maxls=_count("maxls", maxls, 1),
        ftol=_tolerance("ftol", ftol),
        gtol=_tolerance("gtol", gtol),
        xtol=_tolerance("xtol", xtol),
    )
    space = Space(x0)
    with space.active():
        return _Descent(lambda x: fun(x, *args), space, bounds, settings).run(callback)
