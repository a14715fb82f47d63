"""A model as the exporters take it: thresholds and category numbers in place of bins."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Label = str | int | float | bool
Link = Literal["identity", "log", "logistic", "softmax"]  # a forest's class shares need none


@dataclass(frozen=True, eq=False)
class Signature:
    """What goes into a model and what comes out."""

    names: tuple[str, ...] | None
    categories: tuple[tuple[Label, ...] | None, ...]  # a category's number is its place here
    missing: float  # a value that counts as missing, beside NaN
    classes: tuple[Label, ...] | None
    link: Link
    outputs: int  # one for two classes, unless the link is softmax

    def describe(self, feature: int) -> str:
        return f"column {feature if self.names is None else self.names[feature]!r}"

    def require_nan_as_missing(self, consumer: str) -> None:
        if not np.isnan(self.missing):
            raise ValueError(
                f"{consumer}'s format cannot record that {self.missing:g} means missing. Export "
                "to ONNX, or fit with NaN in its place."
            )


class Tree(NamedTuple):
    """Arrays over one tree's nodes. A row goes left if its value is at most the threshold."""

    output: int
    feature: np.ndarray  # -1 for a leaf
    left: np.ndarray  # the right child follows it
    threshold: np.ndarray
    missing_left: np.ndarray
    value: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    sets: dict[int, list[int]]  # for category splits: those on the side that missing does not take

    @property
    def has_set(self) -> np.ndarray:
        return np.isin(np.arange(len(self.feature)), list(self.sets))

    def swapped(self, where: np.ndarray) -> "Tree":
        """These nodes' children change places; their thresholds are the caller's to change."""
        order, lefts = np.arange(len(self.feature)), self.left[where]
        order[lefts], order[lefts + 1] = lefts + 1, lefts
        flipped = self._replace(missing_left=self.missing_left ^ where)
        sets = dict(sorted((int(order[node]), members) for node, members in self.sets.items()))
        return Tree._make([self.output, *(array[order] for array in flipped[1:-1]), sets])


@dataclass(frozen=True, eq=False)
class PortableTrees:
    """An output's margin is the sum of its trees, which come round by round."""

    signature: Signature
    trees: Callable[[], Iterator[Tree]]
    count: int
    edges: dict[int, np.ndarray]  # the bin edges of each numeric feature in use: float64 or int64
    # In a model of sparse data: the features that had missing values beside their absent zeros.
    sparse_with_missing: frozenset[int] | None = None

    def require_float64_to_do(self, consumer: str) -> None:
        for feature, edges in self.edges.items():
            # Times in whole microseconds lie further from every edge than rounding can move them.
            if edges.dtype.kind == "i" and ((edges % 500 != 0) | (abs(edges) >= 2**62)).any():
                raise ValueError(
                    f"{consumer} compares float64 values, which cannot tell apart the integers in "
                    f"{self.signature.describe(feature)}. Subtract an offset, and fit again."
                )


@dataclass(frozen=True, eq=False)
class PortableLinear:
    signature: Signature
    intercept: np.ndarray  # float64[outputs]
    coefficients: np.ndarray  # float64[terms, outputs]
    feature_of: np.ndarray  # each term's: a number has one term, and so has each category in order
