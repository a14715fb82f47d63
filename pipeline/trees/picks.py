"""Whether only a tree's sampled features are tallied, and where their codes are read."""

from tallywood.data.pages import Page, Pages
from tallywood.data.tiers import Tier
from tallywood.kernels.records import Array, Restrictions, row_bytes

# The most that the picked codes may take of a row's bytes, or else all features are tallied.
_MOST_PICKED = 0.8  # on a CPU, or of a sparse table
_MOST_COPIED = 0.7
_MOST_IN_PLACE = 0.4
_LEAST_SUBSAMPLE = 0.5  # for a copy, which takes in unsampled rows too


def _room_for_copies(pages: Pages, width: int) -> list[Array]:
    """Empty unless the device holds every page by column, and the budget has that much to spare."""
    size, by_column = width * sum(pages.rows), all("columns" in page for page in pages.buffers)
    if not (by_column and pages.on_device() and size <= pages.spare.left[Tier.DEVICE]):
        return []
    pages.spare.take(size)
    return [pages.device.xp.empty((rows, width), "u1") for rows in pages.rows]


class Picks:
    """A GPU fetches whole rows to read any part, so it copies the picked codes side by side."""

    def __init__(self, pages: Pages, rules: Restrictions, subsample: float) -> None:
        self._device = device = pages.device
        padded = row_bytes if device.is_gpu else int  # a part of a slab takes as long as all of it
        width = padded(len(rules.tallied))
        share = width / padded(pages.code_bytes(len(rules.left_out)))
        reads_rows = device.is_gpu and pages.homes is None
        copies = reads_rows and share <= _MOST_COPIED and subsample >= _LEAST_SUBSAMPLE
        self._copies = _room_for_copies(pages, width) if copies else []
        most = _MOST_IN_PLACE if reads_rows else _MOST_PICKED
        self.in_place = not self._copies and share <= most
        self.active = self.in_place or bool(self._copies)

    def gather(self, page: Page, tallied: Array) -> None:
        """Once a tree, after its features are drawn."""
        if self._copies:
            self._device.primitives("picks").pick_codes(page.columns, tallied, self.codes(page))

    def codes(self, page: Page) -> Array:
        return self._copies[page.index] if self._copies else page.codes
