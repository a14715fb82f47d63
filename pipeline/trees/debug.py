"""The grower that `tallywood.debug` selects: it checks every step against the rows themselves."""

from functools import cached_property

import numpy as np

from tallywood.data.packed_codes import unpack
from tallywood.data.pages import Page
from tallywood.data.sparse_codes import dense_codes
from tallywood.device import to_host
from tallywood.kernels import cpu
from tallywood.kernels.records import LOW_BITS, Array, Lists, Step
from tallywood.trees.grower import Grower
from tallywood.trees.lanes import Lane
from tallywood.trees.packed_grower import PackedGrower
from tallywood.trees.sparse_grower import SparseGrower


def whole_gradients(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """int64[rows, 2], from the two words of each."""
    whole, flagged = low.astype(np.int64), low[:, 1] < 0
    whole[flagged] += (high[flagged].astype(np.int64) << LOW_BITS) + np.array([0, 2**31])
    return whole


class CheckedGrower(Grower):
    @cached_property
    def _tallied(self) -> list[tuple[Array, Array]]:
        return []

    def _codes(self, page: Page) -> Array:
        if self.pages.packing is not None:
            return unpack(page.codes, self.pages.packing, self.device)
        return dense_codes(page.codes, slice(None), self.device)

    def tally(self, page: Page, lists: Lists | None, lane: Lane, fresh: Array) -> None:
        # Apart from the sums so far, to which another lane may be adding.
        own = self.device.xp.zeros_like(fresh)
        super().tally(page, lists, lane, own)
        self._tallied.append((fresh, own))
        if self.device.is_gpu:
            inputs = (to_host(a.copy()) for a in (page.codes, self.tallied, page.low, page.high))
            codes, features, low, high = inputs
            listed = None if lists is None else Lists(*map(to_host, lists))
            expected = np.zeros(own.shape, np.int64)
            cpu.histogram(codes, features, low, high, listed, expected, picked=self.picks.active)
            if not np.array_equal(expected, to_host(own)):
                raise AssertionError(f"The GPU's histogram of page {page.index} is not the CPU's")

    def search(self, step: Step) -> None:
        for fresh, own in self._tallied:
            fresh += own
        self._tallied.clear()
        super().search(step)
        count = 2 * len(step.pairs) if step.first_child else 1
        nodes = self.read(step.first_child, count)
        splits = nodes["feature"] >= 0
        sums = np.zeros((count, 2, 2), np.int64)
        for page in self.pages.scan("codes", "at", "low", "high"):
            codes, at, low, high = (
                to_host(a.copy()) for a in (self._codes(page), page.at, page.low, page.high)
            )
            node = at.astype(np.int64) - step.first_child
            rows = np.flatnonzero((node >= 0) & (node < count) & splits[node.clip(0, count - 1)])
            node = node[rows]
            code = codes[rows, nodes["feature"][node]]
            right = 1 - (nodes["mask"][node, code >> 5] >> (code & 31) & 1)
            np.add.at(sums, (node, right), whole_gradients(low, high)[rows])
        sums = self.collective.gather(sums).sum(axis=0)
        left = np.column_stack([nodes["left_g"], nodes["left_h"]])
        recorded = np.stack([left, np.column_stack([nodes["g"], nodes["h"]]) - left], axis=1)
        if (wrong := np.flatnonzero(splits & (sums != recorded).any(axis=(1, 2)))).size:
            raise AssertionError(
                f"Node {step.first_child + wrong[0]} records {recorded[wrong[0]].tolist()} "
                f"as its children's sums, but their rows add up to {sums[wrong[0]].tolist()}"
            )


class CheckedPackedGrower(CheckedGrower, PackedGrower):
    """Checks the joint histograms, and the splits' sums against rows that are unpacked."""


class CheckedSparseGrower(SparseGrower, CheckedGrower):
    """Checks the splits' sums against rows that are expanded to dense codes."""
