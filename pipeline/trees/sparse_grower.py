"""Grows trees over sparse pages, which are routed like any other but tallied by their entries."""

from typing import Any

import numpy as np

from tallywood.data.pages import Page, Pages
from tallywood.device import to_host
from tallywood.kernels.records import Array, Lists
from tallywood.trees.grower import Grower
from tallywood.trees.lanes import Lane


class SparseGrower(Grower):
    def __init__(self, pages: Pages, *arguments: Any) -> None:
        super().__init__(pages, *arguments)
        self._kernels = self.device.primitives("sparse")
        slab, features = np.flatnonzero(to_host(pages.homes) >= 0), to_host(self.features)
        self._slab_features = self.device.upload(features[slab])
        self._first_cells = self.device.upload(features[:, 0].copy())
        self._whole = int(slab[0])
        self._without_zeros: list[Array] = []
        self.rules = self.rules._replace(tallies_all=True)  # of the slab

    def draw_features(self) -> None:
        super().draw_features()
        if self.picks.active:
            self._first_cells.fill(-1)
            self._kernels.note_first_cells(self.rules.tallied, self._first_cells)

    def tally(self, page: Page, lists: Lists | None, lane: Lane, fresh: Array) -> None:
        terms = page.low, page.high, lists, fresh
        self.device.kernels.histogram(page.codes.slab, self._slab_features, *terms, lane.staging)
        self._kernels.tally_entries(page.codes, self._first_cells, *terms)
        if page.index == 0:
            self._without_zeros.append(fresh)

    def search(self, *arguments: Any) -> None:
        """Absent entries are added once for all pages. Sums are exact, so they equal dense ones."""
        while self._without_zeros:
            fresh = self._without_zeros.pop()
            layout = self.features, self._first_cells, self.pages.homes
            self._kernels.tally_absent(*layout, self._whole, fresh)
        super().search(*arguments)
