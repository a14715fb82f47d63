"""The line search of Moré and Thuente (1994), with the constants that L-BFGS-B gives it."""

import math
from collections.abc import Callable
from typing import NamedTuple

_DECREASE, _CURVATURE = 1e-3, 0.9  # the strong Wolfe conditions
_NARROWEST = 0.1  # of a bracket, relative to its far end
_SHRINKAGE = 0.66  # that two trials must bring a bracket, or else it is halved
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 4.0


class Point(NamedTuple):
    step: float
    value: float
    slope: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.slope)

    def tilted(self, slope: float) -> "Point":
        return Point(self.step, self.value - slope * self.step, self.slope - slope)


class Outcome(NamedTuple):
    point: Point | None  # the last one evaluated, if it is acceptable
    blocked: bool  # NaN or infinity kept the search from going further


def _divide(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan


def _cubic(a: Point, b: Point) -> tuple[float, bool]:
    """The minimum of the cubic through both points, and whether it has one."""
    span = b.step - a.step
    bend = 3 * _divide(a.value - b.value, span) + a.slope + b.slope
    scale = max(abs(bend), abs(a.slope), abs(b.slope)) or 1.0
    square = (bend / scale) ** 2 - (a.slope / scale) * (b.slope / scale)
    root = math.copysign(scale * math.sqrt(max(square, 0.0)), span)
    return a.step + span * _divide(root - a.slope + bend, 2 * root - a.slope + b.slope), square > 0


def _interpolate(best: Point, trial: Point, other: Point | None, low: float, high: float) -> float:
    """The paper's four cases. `other` is the bracket's second end, once there is a bracket."""
    span = trial.step - best.step
    if trial.value > best.value:
        cubic = _cubic(best, trial)[0]
        chord = _divide(trial.value - best.value, span)
        quadratic = best.step + span * _divide(best.slope, best.slope - chord) / 2
        nearer = abs(cubic - best.step) < abs(quadratic - best.step)
        return cubic if nearer else (cubic + quadratic) / 2

    def distance(step: float) -> float:
        return abs(step - trial.step)

    cubic, has_minimum = _cubic(trial, best)
    secant = trial.step - span * _divide(trial.slope, trial.slope - best.slope)
    if _slopes_differ(best, trial):
        return max(secant, cubic, key=distance)
    limit = high if span > 0 else low
    if abs(trial.slope) >= abs(best.slope):
        return _cubic(trial, other)[0] if other else limit
    if not (has_minimum and (cubic - trial.step) * span > 0):
        cubic = limit
    if other is None:
        return min(max(max(secant, cubic, key=distance), low), high)
    furthest = trial.step + _SHRINKAGE * (other.step - trial.step)
    return (min if span > 0 else max)(min(secant, cubic, key=distance), furthest)


def _slopes_differ(a: Point, b: Point) -> bool:
    return a.slope < 0 < b.slope or b.slope < 0 < a.slope


def search(
    evaluate: Callable[[float], Point],
    origin: Point,
    step: float,
    longest: float,
    trials: int,
    rounding: float,
) -> Outcome:
    """Looks in (0, longest], from `step`. A fall below `rounding` need not show in values."""
    enough = _DECREASE * origin.slope
    best = origin
    other: Point | None = None
    low, high = 0.0, step * (1 + _MOST_GROWTH)
    width, earlier_width = longest, 2 * longest
    turned_up, settling, retreat = False, False, 1.0
    for _ in range(trials):
        trial = evaluate(step)
        if not trial.is_finite:
            retreat /= 2
            step = best.step + retreat * (step - best.step)
            longest = max(step, best.step)
            continue
        blocked = retreat < 1
        fall = -enough * step
        decreased = trial.value <= origin.value - (fall if fall > rounding else 0.0)
        if settling or (decreased and abs(trial.slope) <= -_CURVATURE * origin.slope):
            return Outcome(trial, False)
        if step == longest and decreased and trial.slope <= enough:
            return Outcome(None if blocked and trial.value == origin.value else trial, blocked)

        turned_up = turned_up or (decreased and trial.slope >= 0)
        tilt = enough if not (turned_up or decreased) and trial.value <= best.value else 0.0
        seen_best, seen = best.tilted(tilt), trial.tilted(tilt)
        step = _interpolate(seen_best, seen, other and other.tilted(tilt), low, high)
        if seen.value > seen_best.value:
            other = trial
        else:
            best, other = trial, best if _slopes_differ(seen_best, seen) else other

        if other is None:
            low, high = (step + rate * (step - best.step) for rate in (_LEAST_GROWTH, _MOST_GROWTH))
        else:
            low, high = sorted((best.step, other.step))
            if high - low >= _SHRINKAGE * earlier_width or math.isnan(step):
                step = (low + high) / 2
            width, earlier_width = high - low, width
        step = min(step, longest)
        if other and (not low < step < high or high - low <= _NARROWEST * high):
            if best.value >= origin.value:
                break
            if best is trial:
                return Outcome(trial, False)
            step, settling = best.step, True
        if not step > 0:
            break
    return Outcome(None, retreat < 1)
