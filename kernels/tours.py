"""The layout of trees that both devices' TreeSHAP kernels read.

If each feature is known with chance t, a row reaches a leaf with the product, over the features on
its path, of `share * (1 - t) + inside * t`: `share` is the part of the cover that the feature's
splits let through, and `inside` says whether the row passes them all. A Shapley value is the
integral over t of a derivative of that polynomial, which Gauss-Legendre points give exactly.

A tour walks round a tree and changes one feature's condition at each step. It needs no stack and
is the same for every row, so rows go abreast. Steps are rounded to integers, whose sum does not
depend on the order.
"""

from typing import NamedTuple

from tallywood.kernels.records import Array

POINTS = 4  # of the quadrature, in one lap of a tour
MAX_PATH_FEATURES = 128  # with more, a chance could fall below what float64 holds
CERTAIN = 2.0**600  # a chance of one, scaled so that tiny ones do not vanish


class Tours(NamedTuple):
    """A node's condition is what its path asks of its parent's feature; a root's asks nothing."""

    allowed: Array  # uint32[nodes, 8]: the codes that meet the condition
    shares: Array  # float64[nodes]: the part of the cover that meets it
    steps: Array  # int32[steps, 3]: the feature, and the nodes of its old and its new condition
    starts: Array  # int64[trees + 1], into steps
    # float64[nodes, columns], zero but in leaves, in units of the sums and over CERTAIN.
    # Column c of tree t belongs to output (t * columns + c) % outputs.
    values: Array
    points: Array  # float64[laps, POINTS, 2]: t and its weight
