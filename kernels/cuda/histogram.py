from functools import cache

from tallywood.kernels.cuda.launch import attribute, ceil_div, kernel, launch, resident_blocks
from tallywood.kernels.records import Array, Lists, PackedCodes, slab_width

_THREADS = 1024
_SHARED = 2 * 256 * 32 * 4


@cache
def _shares(slabs: int, resident: int) -> int:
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
) -> None:
    if packed := isinstance(codes, PackedCodes):
        codes = codes.pairs
    columns = ceil_div(len(features), 2) if packed and not picked else len(features)
    width = slab_width(columns)
    variant = {"LISTED": int(lists is not None), "PICKED": int(picked), "PACKED": int(packed)}
    function = kernel(
        "histogram", "histogram", WIDTH=width, BINS=64 if bins <= 64 else 256, **variant
    )
    rows, slabs = len(codes), ceil_div(columns, width)
    grid = slabs, _shares(slabs, resident_blocks(function, _THREADS, _SHARED))
    listed, terms, segments = (None, low, None) if lists is None else lists[:3]
    if staging is not None:
        _stage(codes, lists, len(out), staging)
    launch(
        function,
        grid,
        _THREADS,
        *(codes if staging is None else staging, codes.shape[1] // 4, rows, features),
        *(len(features), terms, high, listed, int(staging is not None), segments),
        *(len(out), out, out.shape[1]),
        shared=_SHARED,
    )
