"""What both devices' passes over a linear model's rows take."""

from typing import NamedTuple

from tallywood.kernels.records import Array, GradientFormula

# What a pass computes. With w a row's weight, x its centred features, and the loss's g and h:
GRADIENT = 0  # the sums of w g x, of w g and of w times the loss
CURVATURE = 1  # the sums of w h x^2 and of w h
TOTALS = 2  # the sums of w x, of w times the target and of w
MARGINS = 3  # each row's margins
ROW_CURVATURES = 4  # each row's w h


class LinearRows(NamedTuple):
    """Rows with dense numbers, which take the first coefficients, and entries that name theirs.

    Entries are categories (`places` is 2-D, and their values are 1) or a CSR matrix.
    """

    rows: int
    numbers: Array | None = None  # float32 or float64 [rows, dense], C-ordered
    places: Array | None = None  # int32[rows, categorical columns], -1 if missing; or int32[stored]
    starts: Array | None = None  # int64[rows + 1], into places and values
    values: Array | None = None  # float32 or float64 [stored]
    target: Array | None = None  # float64[rows]: the value, or the class number
    weight: Array | None = None  # float64[rows]
    base_margin: Array | None = None  # float64[rows, outputs]


class LinearTerms(NamedTuple):
    """A model and its loss. With several outputs, the formulas get log-probabilities."""

    slopes: GradientFormula  # (margin, target, parameter) -> (g, h)
    value: GradientFormula  # (margin, target, parameter) -> (loss, 1)
    parameter: float
    unit: float  # multiplies every weight
    centres: Array  # float64[dense], subtracted from the numbers
    coefficients: Array  # float64[outputs, width + 1]: the intercept is last
