"""The losses. Each formula is plain Python on floats, which both devices compile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tallywood.device import Device
from tallywood.kernels.records import Array, GradientFormula, RowLoss

# A well-classified row's gradient is as good as zero, and must not coarsen or refine the scale.
_PROBABILITY_FLOOR = 2.0**-14


def _squared_error(margin: float, target: float, parameter: float) -> tuple[float, float]:
    return margin - target, 1.0


def _logistic(margin: float, target: float, parameter: float) -> tuple[float, float]:
    probability = 1.0 / (1.0 + math.exp(-margin))
    return probability - target, probability * (1.0 - probability)


def _softmax(log_probability: float, target: float, factor: float) -> tuple[float, float]:
    probability = math.exp(log_probability)
    return probability - target, factor * probability * (1.0 - probability)


def _poisson(margin: float, target: float, parameter: float) -> tuple[float, float]:
    mean = math.exp(margin)
    return mean - target, mean


def _gamma(margin: float, target: float, parameter: float) -> tuple[float, float]:
    ratio = target * math.exp(-margin)
    return 1.0 - ratio, ratio


def _tweedie(margin: float, target: float, power: float) -> tuple[float, float]:
    """Outside powers 1 to 2 the hessian can be negative, so its expectation stands in."""
    expected = math.exp((2.0 - power) * margin)
    seen = target * math.exp((1.0 - power) * margin)
    hessian = (2.0 - power) * expected + (power - 1.0) * seen
    return expected - seen, hessian if abs(power - 1.5) < 0.5 else expected


# The losses themselves, as terms of a mean. Each is half a deviance: zero for a perfect margin.
def _squared_error_value(margin: float, target: float, parameter: float) -> tuple[float, float]:
    return 0.5 * (margin - target) * (margin - target), 1.0


def log_loss(margin: float, target: float, parameter: float) -> tuple[float, float]:
    return max(margin, 0.0) - margin * target + math.log1p(math.exp(-abs(margin))), 1.0


def _softmax_value(log_probability: float, target: float, factor: float) -> tuple[float, float]:
    return -log_probability * target, 1.0


def _poisson_value(margin: float, target: float, parameter: float) -> tuple[float, float]:
    excess = target * (math.log(target) - margin - 1.0) if target > 0.0 else 0.0
    return math.exp(margin) + excess, 1.0


def _gamma_value(margin: float, target: float, parameter: float) -> tuple[float, float]:
    return target * math.exp(-margin) - 1.0 + margin - math.log(target), 1.0


def _tweedie_value(margin: float, target: float, power: float) -> tuple[float, float]:
    best = 0.0 if target == 0.0 else math.pow(target, 2.0 - power) / (1.0 - power)
    seen = target * math.exp((1.0 - power) * margin) / (1.0 - power)
    return (best + math.exp((2.0 - power) * margin)) / (2.0 - power) - seen, 1.0


def _identity(mean: float) -> float:
    return mean


def _log(mean: float) -> float:
    return math.log(max(mean, 1e-300))


def _logit(mean: float) -> float:
    return _log(mean) - _log(max(1.0 - mean, 2.0**-53))


@dataclass(frozen=True)
class Loss:
    name: str
    formula: GradientFormula
    link: Callable[[float], float]  # from a mean target to a margin
    default_metric: str
    parameter: float = 0.0
    floor: float = 0.0
    outputs: int = 1
    value: GradientFormula = field(kw_only=True)
    log_link: bool = False  # a prediction is exp(margin)
    least_target: float = -math.inf

    def label(self, output: int) -> int:
        return output if self.outputs > 1 else -1

    def rows(
        self, output: int, margins: Array, target: Array, offset: Array | None, weight: Array | None
    ) -> RowLoss:
        """`offset` is the margins' log-sum-exp, if there are several outputs."""
        inputs = margins[output], target, self.label(output), offset, weight
        return RowLoss(self.formula, self.parameter, self.floor, *inputs)


SQUARED_ERROR = Loss("squared_error", _squared_error, _identity, "rmse", value=_squared_error_value)
LOGISTIC = Loss("logistic", _logistic, _logit, "logloss", floor=_PROBABILITY_FLOOR, value=log_loss)


def softmax(classes: int) -> Loss:
    # All classes step at once, which k / (k - 1) on the hessian allows for (Friedman, 2001).
    factor = classes / (classes - 1)
    return Loss(
        "softmax",
        _softmax,
        _log,
        "mlogloss",
        factor,
        _PROBABILITY_FLOOR,
        classes,
        value=_softmax_value,
    )


def tweedie(power: float) -> Loss:
    """With a log link. The variance is the mean to this power: 0, or at least 1."""
    name, formula, value = {
        1.0: ("poisson", _poisson, _poisson_value),
        2.0: ("gamma", _gamma, _gamma_value),
    }.get(power, ("tweedie", _tweedie, _tweedie_value))
    least = math.ulp(0.0) if power >= 2 else 0.0 if power else -math.inf
    return Loss(
        name, formula, _log, "deviance", power, value=value, log_link=True, least_target=least
    )


def log_probabilities(margins: Array, device: Device) -> Array:
    """From float64[classes, rows] of a softmax model."""
    offset = device.xp.empty(margins.shape[1])
    device.kernels.log_sum_exp(margins, offset)
    return margins - offset


def probabilities(margins: Array, device: Device) -> Array:
    """float64[classes, rows], from the margins of a logistic or a softmax model."""
    xp = device.xp
    if len(margins) > 1:
        return xp.exp(log_probabilities(margins, device))
    with np.errstate(over="ignore"):
        return 1.0 / (1.0 + xp.exp(xp.concatenate([margins, -margins])))


def likeliest(margins: Array) -> Array:
    """Each row's class number."""
    return margins.argmax(axis=0) if len(margins) > 1 else (margins[0] > 0).astype(np.int64)
