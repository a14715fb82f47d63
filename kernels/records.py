"""The layouts and argument bundles that both devices' primitives share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
GradientFormula: TypeAlias = Callable[[float, float, float], tuple[float, float]]

# Values are compared as int64 keys: a float's ordered bits, or an integer beyond 2^53 itself.
MISSING = -(2**63)
LARGEST_KEY = 2**63 - 1

GRADIENT_BITS = 24
HESSIAN_BITS = 21
LOW_BITS = 30  # a fixed-point gradient is low + (high << LOW_BITS)
MAX_REPEATS = 1024  # whole weights up to this count as repeated rows, bit for bit
EXPONENTS = 2048  # float64 exponent fields
DIGIT_BITS = 24  # an exact sum is DIGITS digits, from 2^-1074 up; the last counts non-finite terms
DIGITS = 90
MAX_PAIRS = 1024  # sibling pairs in one step of the grower

PATH_KEY, PATH_DEPTH, PATH_GROUPS = range(3)  # the words of `Restrictions.paths`
ROOT_STREAM, LEVEL_STREAM = 6, 7  # words of a tree's stream: its root's key, and its levels'

NUMERIC, NUMERIC_WITH_MISSING, CATEGORICAL = range(3)

# One node of a growing tree. Sums and gain are in the tree's fixed-point units.
NODE = np.dtype(
    [
        ("gain", "f8"),
        ("g", "i8"),
        ("h", "i8"),
        ("left_g", "i8"),
        ("left_h", "i8"),
        ("value", "f8"),
        ("left_value", "f8"),
        ("right_value", "f8"),
        ("mask", "u4", (8,)),  # bit c is set if code c goes left
        ("feature", "i4"),  # -1 for a leaf
        ("bin", "i4"),
        ("left", "i4"),  # 0 if the children are leaves with no record of their own
        ("unused", "i4"),
        ("h_unit", "f8"),
    ]
)
NODE_WORDS = NODE.itemsize // 8  # nodes travel as int64[count, NODE_WORDS]


def node_records(words: np.ndarray) -> np.ndarray:
    return words.view(NODE)[..., 0]


def slab_width(features: int) -> int:
    """How many features a histogram block tallies at once, without padding a row too far."""
    return 8 if features <= 8 else 16 if features < 128 and 0 < features % 32 <= 16 else 32


def row_bytes(features: int) -> int:
    return features + -features % slab_width(features)


class Regions(NamedTuple):
    """Disjoint key ranges, in order, for each feature."""

    whole: Array  # bool[features]: keys are the integers themselves
    starts: Array  # int64[features + 1], into bounds
    bounds: Array  # int64[regions, 2]: first and last key


class Edges(NamedTuple):
    """A value's code is the number of its feature's keys below it; the last code if missing."""

    whole: Array  # bool[features]
    keys: Array  # int64[features, 256], padded with LARGEST_KEY
    last_code: Array  # int32[features]


class RowLoss(NamedTuple):
    """What a page's pairs of terms come from: one output's gradients, or a metric's terms."""

    formula: GradientFormula  # (margin, target, parameter) -> (gradient, hessian)
    parameter: float
    floor: float  # gradients below this do not ask for a finer scale
    margin: Array  # float64[rows]
    target: Array  # float32 or float64 [rows]
    label: int  # if not negative, the formula's target is `target == label`
    offset: Array | None  # float64[rows], subtracted from the margin
    weight: Array | None  # float64[rows]


class Penalties(NamedTuple):
    reg_lambda: float
    reg_alpha: float
    gamma: float
    min_child_weight: float
    learning_rate: float


class Restrictions(NamedTuple):
    """Which splits a node may take, beyond the penalties."""

    keys: Array  # int64[3]: the fit's random key, the next tree's number, and this tree's key
    tallied: Array  # int32[the tree's features, 4]: their feature table, with each one's column
    left_out: Array  # bool[features]: not among those
    level_features: int  # drawn from the tree's
    node_features: int  # drawn from the level's
    groups: Array  # int64[features, words]: a bit for each interaction group that has the feature
    bounded: bool  # by either of the next two
    directions: Array  # int32[features]: -1, 0 or 1
    max_step: float
    least_rows: int  # of a child; if not 0, the next two are histograms of (0, 1) terms
    fresh_counts: Array
    pool_counts: Array
    paths: Array  # int64[nodes, 2 + words]: a random key, the depth, and the groups still open
    bounds: Array  # float64[nodes, 3]: the lowest and highest value, and its children's middle
    tallies_all: bool = True  # or else the cells of features that are left out stay zero

    @property
    def active(self) -> bool:
        sampled = self.node_features < len(self.left_out)
        return bool(sampled or self.groups.shape[1] or self.bounded or self.least_rows)


class Step(NamedTuple):
    """Parents to expand together. Pair p's children are first_child + 2p and the node after.

    The root's step has first_child 0 and one pair, whose only member is the root.
    """

    first_parent: int
    pair_of: Array  # int32[nodes from first_parent on]: the pair, or -1
    pairs: Array  # int32[pairs, 3]: the parent, its histogram's slot, the right child's slot
    first_child: int
    keep: bool  # the children's histograms will be needed


class Lists(NamedTuple):
    """The rows of each pair's smaller child on one page, in any order."""

    rows: Array  # int32[page rows]
    low: Array  # int32[page rows, 2]: their gradients' low words
    segments: Array  # int32[MAX_PAIRS, 4]: start, count, and two words for the kernels' own use
    counters: Array  # int32[MAX_PAIRS + 1], zero between calls


class ShortLists(NamedTuple):
    """A page's lists of up to `rows` rows, which are not in the fresh histograms."""

    codes: Array
    high: Array
    lists: Lists
    rows: int


class Trees(NamedTuple):
    """Finished trees, packed for prediction. A leaf is its own left child."""

    # uint32[nodes, 2]. Word 0 is the left child; the right one follows it. Word 1 is
    # feature << 16 | shift << 8 | limit: a row goes right if (code + shift) % 256 > limit.
    nodes: Array
    values: Array  # float64[nodes, 1], or [nodes, outputs] where a leaf adds to all outputs
    mask_of: Array  # int32[nodes]: the mask that decides instead, or -1; empty without masks
    masks: Array  # uint32[category splits, 8]
    roots: Array  # int32[trees, 2]: the root and the depth, grouped by output
    starts: Array  # int32[outputs + 1], into roots
