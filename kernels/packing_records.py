"""The layout of pages in which features with few bins share bytes."""

from typing import NamedTuple

from tallywood.kernels.records import Array


class Packing(NamedTuple):
    """Each feature's code is a bit field of one byte column.

    Primitives that know nothing of this take a column for one feature with joint codes.
    """

    fields: Array  # int32[features, 3]: the column, the lowest bit and the number of bits
    columns: Array  # int32[columns, 4]: the feature table of a joint histogram
    members: Array  # int32[features]: their numbers, column by column
    starts: Array  # int32[columns + 1], into members


class Digits(NamedTuple):
    """A way to tally rows: byte by byte, or nibble by nibble."""

    fields: Array | None  # as in Packing, if the page is packed
    features: Array  # int32[digits, 4]: their feature table
    bins: int  # of the digit that has most
    out: Array  # the fresh histograms that the table lays out
    nibbles: bool = False
