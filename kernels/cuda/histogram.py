from functools import cache

from tallywood.kernels.cuda.launch import (
    attribute,
    ceil_div,
    kernel,
    launch,
    leaves_room,
    resident_blocks,
)
from tallywood.kernels.records import Array, Lists, slab_width

_SHARED = 2 * 256 * 32 * 4
_FEW_ROWS, _MANY_ROWS = 4096, 32768  # for a processor, summed over its slabs


@cache
def slab_shares(slabs: int, resident: int) -> int:
    """How many blocks share a slab's rows: the fewest that leave little of the card idle."""

    def busy(shares: int) -> float:
        return slabs * shares / (ceil_div(slabs * shares, resident) * resident) - 0.02 * shares

    fewest = max(1, resident // slabs)
    return max(range(fewest, fewest + 8), key=busy)


def _stage(codes: Array, lists: Lists | None, pairs: int, staging: Array) -> None:
    if lists is None:
        staging[: len(codes)] = codes
        return
    word, size = ("int2", 8) if codes.shape[1] % 16 else ("int4", 16)
    # Enough loads in flight to fill the bus, on few enough processors to leave others free.
    blocks = ceil_div(attribute("MultiProcessorCount"), 8)
    arguments = codes, codes.shape[1] // size, lists.rows, lists.segments, pairs, staging
    launch(kernel("gather", "gather_rows", WORD=word), blocks, 512, *arguments)


def histogram(
    codes: Array,
    features: Array,
    low: Array,
    high: Array,
    lists: Lists | None,
    out: Array,
    staging: Array | None = None,
    picked: bool = False,
    bins: int = 256,
    constant: bool = False,
    longer_than: int = 0,
) -> None:
    """Only here: lists of up to `longer_than` rows are left to `scan_features`."""
    rows, pairs, processors = len(codes), len(out), attribute("MultiProcessorCount")
    # With few rows, flushing takes most of the time, and narrow slabs have less to flush.
    is_small = ceil_div(len(features), 8) * max(rows / _FEW_ROWS, pairs) <= processors
    width = 8 if is_small else slab_width(len(features))
    variant = {"LISTED": int(lists is not None), "PICKED": int(picked), "CONSTANT": int(constant)}
    tight = int(not leaves_room(_SHARED))
    function = kernel("histogram", "histogram", WIDTH=width, TIGHT=tight, **variant)
    slabs = ceil_div(len(features), width)
    threads = 512 if rows * slabs > _MANY_ROWS * processors else 1024
    shares = slab_shares(slabs, resident_blocks(function, threads, _SHARED))
    listed, terms, segments = (None, low, None) if lists is None else lists[:3]
    if staging is not None:
        _stage(codes, lists, pairs, staging)
    launch(
        function,
        (slabs, max(shares, pairs + shares // 2)),
        threads,
        *(codes if staging is None else staging, codes.shape[1], rows, features),
        *(len(features), bins, terms, high, listed, int(staging is not None), segments),
        *(pairs, longer_than, out, out.shape[1]),
        shared=_SHARED,
    )
