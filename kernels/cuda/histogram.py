from functools import cache

from tallywood.kernels.cuda.launch import ceil_div, kernel, launch, resident_blocks
from tallywood.kernels.records import Array, Lists, slab_width

_THREADS = 1024
_SHARED = 2 * 256 * 32 * 4


@cache
def _shares(slabs: int, resident: int) -> int:
    """How many blocks share a slab's rows: the fewest that leave little of the card idle."""

    def busy(shares: int) -> float:
        return slabs * shares / (ceil_div(slabs * shares, resident) * resident) - 0.02 * shares

    fewest = max(1, resident // slabs)
    return max(range(fewest, fewest + 8), key=busy)


def histogram(
    codes: Array, features: Array, low: Array, high: Array, lists: Lists | None, out: Array
) -> None:
    width = slab_width(len(features))
    function = kernel("histogram", "histogram", WIDTH=width, LISTED=int(lists is not None))
    rows, slabs = len(codes), codes.shape[1] // width
    grid = slabs, _shares(slabs, resident_blocks(function, _THREADS, _SHARED))
    listed, terms, segments = (None, low, None) if lists is None else lists[:3]
    page = codes, codes.shape[1] // 4, rows, features, len(features), terms, high, listed, 0
    launch(function, grid, _THREADS, *page, segments, len(out), out, out.shape[1], shared=_SHARED)
