"""Scalar formulas that both devices compile from this one source."""

import math


def leaf_score(g: float, h: float, alpha: float, ridge: float) -> float:
    shrunk = max(abs(g) - alpha, 0.0)
    return shrunk * shrunk / (h + ridge)


def split_score(
    left_g: float, left_h: float, right_g: float, right_h: float, alpha: float, ridge: float
) -> float:
    """The children's two leaf scores over one denominator: division is the dear part."""
    left = max(abs(left_g) - alpha, 0.0)
    right = max(abs(right_g) - alpha, 0.0)
    left_d = left_h + ridge
    right_d = right_h + ridge
    return (left * left * right_d + right * right * left_d) / (left_d * right_d)


def score_to_beat(g: float, h: float, alpha: float, ridge: float, gamma: float) -> float:
    """A split must beat its parent by more than rounding, at any scale of the targets."""
    return leaf_score(g, h, alpha, ridge) * (1.0 + 1e-13) + gamma


def leaf_value(g: float, h: float, alpha: float, ridge: float) -> float:
    return -math.copysign(max(abs(g) - alpha, 0.0), g) / (h + ridge)


def scale_exponent(large: float, small: float, total: float, bits: float) -> float:
    """The power of two that makes gradients integers, from the log2 of three magnitudes.

    Nearly all rows lie below `large`, and get `bits` bits unless that starves the `small` ones.
    The `total` must fit a 64-bit sum in any case.
    """
    wanted = bits - large if bits - large + small >= 10.0 else bits - 4.0 - small
    return min(min(wanted, 60.0 - total), 1000.0)


FORMULAS = (leaf_score, split_score, score_to_beat, leaf_value, scale_exponent)
