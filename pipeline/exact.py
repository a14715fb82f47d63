"""Weighted means over all workers' rows that do not depend on the order of summation."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.device import to_host
from tallywood.kernels.records import DIGIT_BITS, DIGITS, Array, GradientFormula, RowLoss

_UNIT = Fraction(1, 2**1074)


def terms(
    formula: GradientFormula,
    margin: Array,
    target: Array,
    weight: Array | None,
    *,
    parameter: float = 0.0,
    label: int = -1,
) -> RowLoss:
    """A page's rows under a formula that gives (value, 1 if the row counts)."""
    return RowLoss(formula, parameter, 0.0, margin, target, label, None, weight)


def exact_sums(pages: Iterable[RowLoss], collective: Collective) -> list[Fraction | None]:
    """The weighted sums of both terms. None where a term was not finite."""
    digits = np.zeros((2, DIGITS + 1), np.int64)
    for page in pages:
        digits[:, :DIGITS] += to_host(collective.device.kernels.sum_terms(page))
        digits[:, DIGITS] += digits[:, DIGITS - 1]  # the count of non-finite terms, set aside
        digits[:, DIGITS - 1] = 0
        carries = digits[:, : DIGITS - 2] >> DIGIT_BITS
        digits[:, : DIGITS - 2] -= carries << DIGIT_BITS
        digits[:, 1 : DIGITS - 1] += carries
    return [
        None if row[-1] else sum(d << (DIGIT_BITS * at) for at, d in enumerate(row) if d) * _UNIT
        for row in collective.gather(digits).sum(axis=0).tolist()
    ]


def exact_mean(pages: Iterable[RowLoss], collective: Collective) -> float:
    """Correctly rounded. NaN if no row counts, and infinite if a value was not finite."""
    total, weight = exact_sums(pages, collective)
    if not weight:
        return math.nan
    return math.inf if total is None else float(total / weight)


def target_term(margin: float, target: float, parameter: float) -> tuple[float, float]:
    return target, 1.0
