"""The layouts and formulas that both devices' forest primitives share."""

from typing import Any, NamedTuple

from tallywood.kernels.records import Array

# A growing node is a row of int64 words: its gain's bits, its rule, its sums and, in a table with
# categories, a mask of the codes that go left. A leaf's rule is 0. Any other is
#     (left child - node) << 32 | feature << 16 | also << 8 | bin
# and sends left the codes up to `bin`, and the code `also`. The right child follows the left.
GAIN, RULE, SUMS = range(3)
MASK_WORDS = 4
MASKED = 255  # as a bin: the mask decides
NO_SPLIT = -1.0  # as a gain: none of the features that were tried can split the node

ROW_BITS = 27  # a listed row is its place on the page, below the number of times it was drawn
MOST_DRAWS = 31
SUBTREE_ROWS = 4096  # the most rows of a subtree that is finished in one go

# A key starts a SplitMix64 stream. Its first two words are the children's keys, the next ones
# shuffle the features, and a tree's rows are drawn with those from ROW_STREAM on.
SHUFFLE_STREAM, SHUFFLE_ROUNDS, ROW_STREAM = 2, 3, 8


class Rules(NamedTuple):
    """What decides a split. Sums are the row count, then either each class's weight, or the
    weight and the weighted target."""

    classes: int  # 0 for a numeric target
    logarithmic: int  # entropy or Poisson deviance, rather than Gini or squared error
    masks: int  # some feature is categorical
    bins: int  # the most of any feature
    tried: int  # features for each node
    min_leaf: int
    min_split: int
    max_depth: int
    min_weight: int = 0  # of a leaf

    @property
    def channels(self) -> int:
        return 1 + (self.classes or 2)

    @property
    def node_words(self) -> int:
        return SUMS + self.channels + MASK_WORDS * self.masks


class Rows(NamedTuple):
    codes: Array  # uint8[rows, row bytes]
    terms: Array  # int64[rows, 2]: the weight, and the class or the weighted target


def imbalance(left: float, left_weight: float, right: float, right_weight: float) -> float:
    """The fall in squared error, times the weights of the node and of both sides."""
    difference = left * right_weight - right * left_weight
    return difference * difference


def deviation(value: Any, weight: Any, mean: Any) -> Any:
    """Above 1 if a row's weighted target differs from the mean by more than rounding."""
    return abs(value - mean * weight) / (4.0 + 1e-14 * abs(value))


def logarithm(mantissa: float, exponent: float) -> float:
    """From frexp's parts. The two devices' own logarithms differ in the last bit."""
    low = 1.0 if mantissa < 0.7071067811865476 else 0.0
    near_one = mantissa + low * mantissa
    z = (near_one - 1.0) / (near_one + 1.0)
    s = z * z
    tail = 1 / 11 + s * (1 / 13 + s * (1 / 15 + s * (1 / 17 + s * (1 / 19))))
    series = 1.0 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s * (1 / 9 + s * tail))))
    return 2.0 * z * series + (exponent - low) * 0.6931471805599453


FORMULAS = (imbalance, deviation, logarithm)
