"""Scratch for working on a page, twice over where pages must cross the bus to a GPU."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tallywood.data.pages import Page, Pages
from tallywood.data.tiers import Tier
from tallywood.kernels.records import MAX_PAIRS, Array, Lists


class Lane(NamedTuple):
    lists: Lists
    staging: Array | None  # room on the device for the rows of a page that is not there


class Lanes:
    """Every other pinned page goes to a second stream, so that the bus and the card overlap."""

    def __init__(self, pages: Pages) -> None:
        self._device, xp = pages.device, pages.device.xp
        longest = max(pages.rows, default=0)
        codes = [page["codes"] for page in pages.buffers]
        far = [
            at for at, b in enumerate(codes) if pages.device.is_gpu and b.tier is not Tier.DEVICE
        ]
        # A page with a part on disk must be done with before the next, so it stays on the first.
        whole = [
            at for at in far if all(b.tier is not Tier.DISK for b in pages.buffers[at].values())
        ]
        self._far, self._second = set(far), set(whole[::2])
        shapes = longest, (longest, 2), (MAX_PAIRS, 4), MAX_PAIRS + 1
        self._lanes = [
            Lane(
                Lists(*(xp.zeros(shape, np.int32) for shape in shapes)),
                xp.empty((longest, codes[0].shape[1]), np.uint8) if far else None,
            )
            for _ in range(2 if self._second else 1)
        ]
        self.counters = self._lanes[0].lists.counters
        self._stream = pages.device.side_stream() if self._second else None

    @staticmethod
    def working_bytes(pages: Pages) -> tuple[int, int]:
        """Device memory for the scratch, and what more it takes once pages leave a GPU."""
        longest = max(pages.rows, default=0)
        width = pages.buffers[0]["codes"].shape[1] if longest else 0
        return 16 * longest, (2 * width + 12) * longest * pages.device.is_gpu

    def each(self, pages: Iterable[Page], work: Callable[[Page, Lane], None]) -> None:
        first, near = self._lanes[0], self._lanes[0]._replace(staging=None)
        with self._device.forked(self._stream):
            for page in pages:
                if self._stream is not None and page.index in self._second:
                    with self._stream:
                        work(page, self._lanes[1])
                else:
                    work(page, first if page.index in self._far else near)
