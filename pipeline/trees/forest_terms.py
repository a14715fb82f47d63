"""Each row's weight and target as integers, whose sums do not depend on their order."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.pages import Page, Pages
from tallywood.exact import exact_sums, terms
from tallywood.kernels.forest_records import MOST_DRAWS, Rules
from tallywood.kernels.records import MAX_REPEATS, Array

TERMS_ROW_BYTES = 64  # the most temporary memory that a page takes
_LIGHTEST = 2.0**12  # a weight below this would leave the row's weighted target too few bits
_TOTAL_BITS = 62 - MOST_DRAWS.bit_length()


class Units(NamedTuple):
    """An integer weight is weight * 2^weight_bits. A mean of the integer targets is
    (target - centre) * 2^target_bits."""

    weight_bits: int
    total_weight: float  # of the whole table, in integer weights
    target_bits: int = 0
    centre: float = 0.0

    def gain(self, rules: Rules) -> float:
        """The weighted fall in impurity that a gain of 1 stands for. Entropy is in bits."""
        exponent = self.weight_bits + self.target_bits * (1 if rules.logarithmic else 2)
        factor = 1 / np.log(2) if rules.logarithmic and rules.classes else 1.0
        return float(np.ldexp(factor, np.clip(-exponent, -1000, 900)))


def _distance(unused: float, target: float, centre: float) -> tuple[float, float]:
    return abs(target - centre), 1.0


def _spare_bits(total: Fraction | None) -> int:
    if total is None:
        raise OverflowError("The weights times the target overflow: rescale one of them")
    return _TOTAL_BITS - 1 - total.numerator.bit_length() + total.denominator.bit_length()


def write_terms(
    pages: Pages, rules: Rules, class_weights: np.ndarray | None, collective: Collective
) -> Units:
    """Fills the pages' `terms`. Whole weights count as repeated rows, bit for bit."""
    xp = collective.device.xp
    factors = None if class_weights is None else collective.device.upload(class_weights)

    def weights(page: Page) -> Array:
        given = xp.ones(page.rows) if page.weight is None else page.weight
        return given if factors is None else given * factors[page.target.astype(np.int64)]

    def totals(weight_of: Callable[[Page], Array], centre: float) -> list[Fraction | None]:
        weighted = ((page, weight_of(page)) for page in pages.scan("target", "weight"))
        rows = (terms(_distance, w, page.target, w, parameter=centre) for page, w in weighted)
        return exact_sums(rows, collective)

    highest = np.array([0.0, -1e300, -1e300])  # of: not whole, the target, its negative
    for page in pages.scan("target", "weight"):
        own = (weights(page) % 1).max(), page.target.max(), -page.target.min()
        highest = np.maximum(highest, [float(value) for value in own])
    fraction, top, bottom = collective.gather(highest).max(axis=0) * [1, 1, -1]
    total = totals(weights, 0.0)[1] or Fraction()
    bits = _spare_bits(total) if fraction else min(_spare_bits(total), 0)
    units = Units(bits, float(total * Fraction(2) ** bits))

    lightest = _LIGHTEST if bits and not rules.classes else 1.0

    def whole_weights(page: Page) -> Array:
        return xp.maximum(xp.rint(xp.ldexp(weights(page), np.int32(units.weight_bits))), lightest)

    if not rules.classes:
        # Targets that are all far from zero would waste their leading bits.
        centre = 0.0 if rules.logarithmic else float(np.clip(0.0, bottom, top))
        if rules.logarithmic and (bottom < 0 or top == 0):
            raise ValueError(
                "criterion='poisson' needs a target that is never negative, and not always zero"
            )
        units = Units(*units[:2], _spare_bits(totals(whole_weights, centre)[0]), centre)
    for page in pages.scan("target", "weight", write=["terms"]):
        weight = whole_weights(page)
        page.terms[:, 0] = weight.astype(np.int64)
        if rules.classes:
            page.terms[:, 1] = page.target.astype(np.int64)
            continue
        repeats = xp.where(weight <= (0 if fraction else MAX_REPEATS), weight, 1.0)
        target = xp.ldexp(page.target - units.centre, np.int32(units.target_bits))
        once = xp.rint(target * (weight / repeats))
        page.terms[:, 1] = once.astype(np.int64) * repeats.astype(np.int64)
    return units
