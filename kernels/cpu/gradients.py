"""Gradients as fixed-point integers: count their exponents, choose a scale, quantise."""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tallywood.kernels.cpu.threads import kernel, kernel_for, register_formula, spread
from tallywood.kernels.formulas import scale_exponent
from tallywood.kernels.records import (
    DIGIT_BITS,
    DIGITS,
    EXPONENTS,
    GRADIENT_BITS,
    HESSIAN_BITS,
    LOW_BITS,
    MAX_REPEATS,
    Array,
    GradientFormula,
    RowLoss,
)

_ABSENT = np.empty(0)
_QUANTISE, _COUNT, _SUM = range(3)


@kernel
def _exponent(value: float) -> Any:
    return np.uint64((np.float64(value).view(np.int64) >> 52) & (EXPONENTS - 1))


@kernel
def _pack(g: int, h: int, row: Any, low: Array, high: Array) -> None:
    """The sign bit of the hessian's low word says that the row has high words."""
    high_g, high_h = (g + (1 << (LOW_BITS - 1))) >> LOW_BITS, h >> LOW_BITS
    low[row, 0], low[row, 1] = g - (high_g << LOW_BITS), h - (high_h << LOW_BITS)
    if high_g | high_h:
        low[row, 1] -= 1 << 31
        high[row, 0], high[row, 1] = high_g, high_h


@kernel
def _add_exactly(value: float, repeats: int, digits: Array) -> None:
    bits: Any = np.float64(value).view(np.int64)
    exponent = (bits >> 52) & (EXPONENTS - 1)
    if exponent == EXPONENTS - 1:
        digits[DIGITS - 1] += 1
        return
    rest = (bits & (2**52 - 1)) | (np.int64(exponent > 0) << 52)
    first, shift = divmod(max(exponent - 1, 0), DIGIT_BITS)
    for digit in range(first, first + 4):
        part = (rest & ((1 << (DIGIT_BITS - shift)) - 1)) << shift
        digits[digit] += part * (-repeats if bits < 0 else repeats)
        rest, shift = rest >> (DIGIT_BITS - shift), 0


@cache
def _compile(formula: GradientFormula, task: int) -> Callable[..., Array]:
    register_formula(formula)
    source = inspect.getsource(formula)

    @kernel_for(f"{task} {source}")
    def visit(start: int, stop: int, inputs: Any, outputs: Any) -> Array:
        parameter, floor, margin, target, label, offset, weight = inputs
        counts = np.zeros((2, (0, EXPONENTS, DIGITS)[task]), np.int64)
        for index in range(start, stop):
            row = np.uint64(index)
            wanted = np.float64(target[row]) if label < 0 else np.float64(target[row] == label)
            g, h = formula(margin[row] - (offset[row] if len(offset) else 0.0), wanted, parameter)
            repeats, factor = 1, 1.0
            if len(weight):
                if weight[row] <= MAX_REPEATS and weight[row] == math.floor(weight[row]):
                    repeats = int(weight[row])
                else:
                    factor = weight[row]
            if task == _QUANTISE:
                scale, low, high = outputs
                whole_g = int(np.rint(g * factor * scale[0]))
                whole_h = max(int(np.rint(h * factor * scale[1])), 1)
                _pack(whole_g * repeats, whole_h * repeats, row, low, high)
            elif task == _COUNT:
                counts[0, _exponent(max(abs(g), floor) * factor)] += repeats
                counts[1, _exponent(max(h, floor) * factor)] += repeats
            else:
                _add_exactly(g * factor, repeats, counts[0])
                _add_exactly(h * factor, repeats, counts[1])
        return counts

    return visit


def _visit(task: int, loss: RowLoss, *outputs: Array) -> list[Array]:
    inputs = tuple(_ABSENT if value is None else value for value in loss[1:])
    return spread(_compile(loss.formula, task), len(loss.margin), 8, inputs, outputs)


def count_exponents(loss: RowLoss, counts: Array) -> None:
    """Adds the float64 exponents of the gradients and the hessians to int64[2, EXPONENTS]."""
    for part in _visit(_COUNT, loss):
        counts += part


def quantise(loss: RowLoss, scale: Array, low: Array, high: Array) -> None:
    """Fills `low` (int32[rows, 2]), and `high` for the outliers. No hessian rounds to zero."""
    _visit(_QUANTISE, loss, scale, low, high)


def sum_terms(loss: RowLoss) -> Array:
    """The exact weighted sums of the formula's two terms, as int64[2, DIGITS] without carries."""
    return sum(_visit(_SUM, loss))


@kernel
def choose_scale(counts: Array, scale: Array) -> None:
    """Sets float64[2] from the exponent counts, which it clears. NaN if a gradient overflowed."""
    for plane in range(2):
        rows = counts[plane, 1:].sum()
        seen = small = large = top = 0
        for exponent in range(1, EXPONENTS):
            if counts[plane, exponent]:
                small = exponent if seen <= rows >> 3 else small
                large = exponent if seen < rows - (rows >> 7) else large
                top = exponent
                seen += counts[plane, exponent]
        total = 0  # an upper bound of the magnitudes' sum, in 256ths of the top exponent's unit
        for exponent in range(1, top + 1):
            if counts[plane, exponent]:
                total += ((counts[plane, exponent] << 8) >> min(top - exponent, 63)) + 1
        total_log2 = top - 8
        while total:
            total, total_log2 = total >> 1, total_log2 + 1
        bits = float(HESSIAN_BITS if plane else GRADIENT_BITS)
        power = scale_exponent(large - 1022.0, small - 1022.0, total_log2 - 1022.0, bits)
        scale[plane] = np.nan if top == EXPONENTS - 1 else math.ldexp(1.0, int(power) * (rows > 0))
    counts[:] = 0


@kernel
def _log_sum_exp(start: int, stop: int, margins: Array, offset: Array) -> None:
    for row in range(start, stop):
        top, total = margins[0, row], 0.0
        for output in range(1, len(margins)):
            top = max(top, margins[output, row])
        for output in range(len(margins)):
            total += math.exp(margins[output, row] - top)
        offset[row] = top + math.log(total)


def log_sum_exp(margins: Array, offset: Array) -> None:
    """Fills `offset` from float64[outputs, rows], so that exp(margin - offset) is the softmax."""
    spread(_log_sum_exp, len(offset), 5 * len(margins), margins, offset)
