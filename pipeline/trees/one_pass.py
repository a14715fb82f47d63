"""Routes and tallies a step in one pass, where its histograms fit a GPU's shared memory.

No lists of rows are then written or read. The fewer the bins, the more levels fit.
"""

from typing import Any

from tallywood.data.pages import Pages
from tallywood.kernels.packing_records import Digits
from tallywood.kernels.records import Array, Step
from tallywood.trees.picks import Picks
from tallywood.trees.settings import TreeSettings


class OnePass:
    def __init__(self, pages: Pages, picks: Picks, settings: TreeSettings, counters: Array) -> None:
        self._pages, self._picks, self._settings, self._counters = pages, picks, settings, counters
        is_dense = bool(pages.rows) and pages.homes is None
        self._is_able = is_dense and pages.on_device()
        self._is_able &= not (picks.in_place or settings.counts_rows)

    def pays(self, step: Step, digits: Digits) -> bool:
        """Whether the step fits, and lists would be no quicker."""
        return self._is_able and self._kernels().pays(max(self._pages.rows), step, digits)

    def _kernels(self) -> Any:
        return self._pages.device.primitives("descend")

    def take(self, step: Step, digits: Digits, nodes: Array, spans: Array) -> None:
        for page in self._pages.scan():
            rows = self._picks.codes(page), page.columns, digits, page.low, page.high
            places = page.at, spans[page.index], self._counters
            constant = self._settings.has_one_hessian(page)
            self._kernels().descend(*rows, nodes, step, *places, constant)
