"""Grows several classes' trees at once, where one tree is too small to fill a GPU."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import numpy as np

from tallywood.data.pages import Pages
from tallywood.data.table import Share
from tallywood.data.tiers import Tier
from tallywood.kernels.records import Array
from tallywood.trees.grower import Grower

_MOST_GROWERS = 4
_MOST_BYTES = 2**28  # for the further growers; a tree that needs more keeps the card busy alone
_OWN = ("at", "low", "high")


def reserve_growers(pages: Pages, working: int, outputs: int) -> int:
    """How many fit beside the arranged pages, if each needs that working memory."""
    if not pages.on_device():
        return 1
    each = working + sum(pages.state[name].nbytes(sum(pages.rows)) for name in _OWN)
    room = min(pages.spare.left[Tier.DEVICE], _MOST_BYTES)
    count = min(_MOST_GROWERS, outputs, 1 + room // each)
    pages.spare.take((count - 1) * each)
    return count


class Abreast:
    """Each grower takes a run of the round's trees, with rows' state and a stream of its own."""

    def __init__(self, make: Callable[[Pages], Grower], pages: Pages, outputs: int, count: int):
        self._device, self._outputs = pages.device, outputs
        self._runs = [run.tolist() for run in np.array_split(range(outputs), count)]
        self._growers = [make(pages), *(make(pages.with_own(_OWN)) for _ in self._runs[1:])]
        self._streams = [None, *(self._device.side_stream() for _ in self._runs[1:])]

    def start(self, share: Share, tree: int) -> None:
        for grower, run in zip(self._growers, self._runs, strict=True):
            grower.start(share, tree + run[0])

    def each(self, work: Callable[[Grower, int], Array]) -> list[Array]:
        """What work(grower, output) gives for every output."""
        trees = []
        with ExitStack() as joined:
            for stream in self._streams:
                joined.enter_context(self._device.forked(stream))
            for grower, run, stream in zip(self._growers, self._runs, self._streams, strict=True):
                with stream or nullcontext():
                    trees += [work(grower, output) for output in run]
                    grower.skip(self._outputs - len(run))
        return trees
