"""Grows one tree over all workers' pages."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.budget import Budget
from tallywood.data.pages import SCORED, Page, Pages, Working
from tallywood.data.schema import Binning
from tallywood.data.table import Share
from tallywood.device import to_host
from tallywood.kernels.records import (
    EXPONENTS,
    NODE,
    NODE_WORDS,
    Array,
    Lists,
    RowLoss,
    Step,
    node_records,
)
from tallywood.trees.growth import (
    Capacity,
    choose_capacity,
    least_histograms,
    planned_steps,
    root_step,
    steps_as_needed,
)
from tallywood.trees.lanes import Lane, Lanes
from tallywood.trees.settings import TreeSettings

_FIRST_NODES = 1024  # room in a tree of unknown size; it doubles as needed


def plan_capacity(
    settings: TreeSettings, binning: Binning, pages: Pages, budget: Budget, collective: Collective
) -> tuple[Capacity, Working]:
    """A capacity that all workers can afford, and the working memory that it takes here."""
    histogram = 16 * binning.histogram_layout()[1]
    candidates = 2 * NODE.itemsize * binning.schema.width
    limit, least = budget.limits[budget.near], least_histograms(settings.max_depth)
    affordable = max(limit // 8 // (histogram + candidates), least)
    shared = collective.gather(np.array([affordable, sum(pages.rows)]))
    # Planned levels spare a GPU its waits, but cost CPU workers traffic for absent nodes.
    planned_depth = 12 if collective.device.is_gpu else 8 if collective.size == 1 else 0
    capacity = choose_capacity(
        settings.max_depth, int(shared[:, 0].min()), int(shared[:, 1].sum()), planned_depth
    )
    size = capacity.slots * histogram + capacity.pairs * (histogram + candidates)
    scratch, in_transit = Lanes.working_bytes(pages)
    return capacity, Working(size + scratch, in_transit)


class Grower:
    def __init__(
        self,
        pages: Pages,
        binning: Binning,
        settings: TreeSettings,
        capacity: Capacity,
        collective: Collective,
    ) -> None:
        self.pages, self.settings, self.capacity = pages, settings, capacity
        self.collective, self.device = collective, collective.device
        xp, (features, cells) = self.device.xp, binning.histogram_layout()
        self.features = self.device.upload(features)
        self.fresh = xp.zeros((capacity.pairs, cells, 2), np.int64)
        self.pool = xp.empty((capacity.slots, cells, 2), np.int64)
        self.candidates = xp.empty((2 * capacity.pairs, len(features), NODE_WORDS), np.int64)
        self.exponents, self.scale = xp.zeros((2, EXPONENTS), np.int64), xp.empty(2)
        self.lanes = Lanes(pages)
        size = 2**settings.max_depth - 1 if capacity.planned else _FIRST_NODES
        self.nodes = xp.zeros((size, NODE_WORDS), np.int64)
        spans = np.zeros((len(pages.rows), size, 2), np.int32)
        spans[:, 0, 1] = pages.rows
        self.spans = self.device.upload(spans)
        self.root = self._upload(root_step(settings.max_depth))
        planned = planned_steps(settings.max_depth) if capacity.planned else ()
        self.planned = [self._upload(step) for step in planned]
        for page in pages.scan(write=["at"]):
            page.at.fill(0)

    def start(self, share: Share, tree: int) -> None:
        """Says where the rows lie in the whole table, and how many trees came before."""

    def constrain(self, nodes: Array) -> None:
        """Brings leaf values that were refitted after `grow` back within the constraints."""

    def _upload(self, step: Step) -> Step:
        return step._replace(
            pair_of=self.device.upload(step.pair_of), pairs=self.device.upload(step.pairs)
        )

    def read(self, first: int, count: int) -> np.ndarray:
        found = to_host(self.nodes[first : first + count])
        self.collective.check()
        return node_records(found)

    def _steps(self) -> Iterator[Step]:
        yield from self.planned
        if not self.capacity.planned:
            for step in steps_as_needed(self.settings.max_depth, self.capacity, self.read):
                if step.first_child + 2 * len(step.pairs) > len(self.nodes):
                    xp = self.device.xp
                    self.nodes = xp.concatenate([self.nodes, xp.zeros_like(self.nodes)])
                    self.spans = xp.concatenate([self.spans, xp.zeros_like(self.spans)], axis=1)
                yield self._upload(step)

    def grow(self, loss: Callable[[Page], RowLoss]) -> Array:
        """The tree's nodes, until the next call. Each row's `at` is left at its last node."""
        kernels, read = self.device.kernels, (*SCORED, "offset")
        for page in self.pages.scan(*read):
            kernels.count_exponents(loss(page), self.exponents)
        self.collective.sum(self.exponents)
        kernels.choose_scale(self.exponents, self.scale)

        def begin(page: Page, lane: Lane) -> None:
            kernels.quantise(loss(page), self.scale, page.low, page.high)
            self.tally(page, None, lane, self.fresh[:1])

        self.lanes.each(self.pages.scan(*read, "codes", write=["low", "high"]), begin)
        self.search(self.root)
        size = 1
        for step in self._steps():
            pages = self.pages.scan("codes", "at", "low", "high", write=["at"])
            self.lanes.each(pages, partial(self._descend, step))
            self.search(step)
            size = step.first_child + 2 * len(step.pairs)
        return self.nodes[:size]

    def _descend(self, step: Step, page: Page, lane: Lane) -> None:
        self.route(step, page, lane)
        self.tally(page, lane.lists, lane, self.fresh[: len(step.pairs)])

    def route(self, step: Step, page: Page, lane: Lane) -> None:
        rows = page.at, self.spans[page.index], lane.lists
        self.device.kernels.route(page.columns, page.low, self.nodes, step, *rows)

    def tally(self, page: Page, lists: Lists | None, lane: Lane, fresh: Array) -> None:
        gradients = page.low, page.high
        self.device.kernels.histogram(
            page.codes, self.features, *gradients, lists, fresh, lane.staging
        )

    def search(self, step: Step) -> None:
        self.collective.sum(self.fresh[: len(step.pairs)])
        self.device.kernels.search_splits(
            *(self.fresh, self.pool, self.features, step, self.scale),
            *(self.settings.penalties, self.candidates, self.nodes),
        )
