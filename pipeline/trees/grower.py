"""Grows one tree over all workers' pages."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise, takewhile

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.budget import Budget
from tallywood.data.pages import SCORED, Page, Pages, Working
from tallywood.data.schema import Binning
from tallywood.data.table import Share
from tallywood.device import to_host
from tallywood.kernels.packing_records import Digits
from tallywood.kernels.records import (
    NODE,
    NODE_WORDS,
    Array,
    Lists,
    RowLoss,
    Step,
    node_records,
)
from tallywood.trees.exchange import FEATURE, choose_exchange, planned_depth
from tallywood.trees.forest_sampling import number_rows
from tallywood.trees.growth import (
    Capacity,
    choose_capacity,
    least_histograms,
    planned_steps,
    root_step,
    steps_as_needed,
)
from tallywood.trees.lanes import Lane, Lanes
from tallywood.trees.leaf_limit import LeafLimit
from tallywood.trees.one_pass import OnePass
from tallywood.trees.picks import Picks
from tallywood.trees.restrictions import restrictions
from tallywood.trees.scaler import choose_scaler
from tallywood.trees.settings import TreeSettings

_FIRST_NODES = 1024  # room in a tree of unknown size; it doubles as needed
_TOP_PAIRS = 64


def plan_capacity(
    settings: TreeSettings,
    binning: Binning,
    pages: Pages,
    budget: Budget,
    collective: Collective,
    scratch: int,
) -> tuple[Capacity, Working]:
    """A capacity that all workers can afford, and the working memory that it takes here.

    `scratch` is what more each fresh histogram needs.
    """
    histogram = 16 * binning.histogram_layout()[1] * (1 + settings.counts_rows)
    candidates = 2 * NODE.itemsize * binning.schema.width + scratch
    limit, least = budget.limits[budget.near], least_histograms(settings.max_depth)
    affordable = max(limit // 8 // (histogram + candidates), least)
    shared = collective.gather(np.array([affordable, sum(pages.rows)]))
    capacity = choose_capacity(
        settings.max_depth,
        int(shared[:, 0].min()),
        int(shared[:, 1].sum()),
        planned_depth(binning, collective),
        settings.max_leaves,
    )
    size = capacity.slots * histogram + capacity.pairs * (histogram + candidates)
    lanes, in_transit = Lanes.working_bytes(pages)
    return capacity, Working(size + lanes, in_transit)


class Grower:
    def __init__(
        self,
        pages: Pages,
        binning: Binning,
        settings: TreeSettings,
        capacity: Capacity,
        collective: Collective,
        records: bool = False,
    ) -> None:
        """With `records`, the steps that are known beforehand are replayed from a recording."""
        self._records = records
        self.pages, self.settings, self.capacity = pages, settings, capacity
        self.collective, self.device = collective, collective.device
        exchange = choose_exchange(binning, pages, collective)
        self.exchange = exchange(binning.histogram_layout(), settings, capacity, collective)
        xp, features = self.device.xp, self.exchange.features
        self.features = self.device.upload(features)
        self.scaler = choose_scaler(pages, collective)
        self.lanes = Lanes(pages)
        size = 2**settings.max_depth - 1 if capacity.planned else _FIRST_NODES
        self.nodes = xp.zeros((size, NODE_WORDS), np.int64)
        spans = np.zeros((len(pages.rows), size, 2), np.int32)
        spans[:, 0, 1] = pages.rows
        self.spans = self.device.upload(spans)
        counts = [self.exchange.summed[1], self.exchange.pool[1]]
        self.rules = restrictions(settings, features, size, counts, self.device)
        self._sampled = settings.subsample < 1
        self._draws = self._sampled or self.rules.active
        self._restrict = self.device.primitives("restrict")
        self.picks = Picks(pages, self.rules, settings.subsample)
        self.tallied = self.rules.tallied if self.picks.active else self.features
        all_pick = collective.gather(np.array(int(self.picks.active))).all()
        self.rules = self.rules._replace(tallies_all=not all_pick)
        self._one_pass = OnePass(pages, self.picks, settings, self.lanes.counters)
        self.tallies = self.exchange.fresh  # where pages are tallied
        self.bins = int(features[:, 1].max())
        limit = settings.max_leaves, settings.max_depth, settings.best_first
        self._limit = LeafLimit(*limit) if settings.max_leaves else None
        # Under a limit on the leaves, a GPU expands the top levels whole rather than wait for them.
        top = min(capacity.pairs // 2, _TOP_PAIRS) if capacity.roomy and self.device.is_gpu else 0
        widest = capacity.slots if capacity.planned else top
        levels = planned_steps(settings.max_depth)
        self._levels = list(takewhile(lambda step: len(step.pairs) <= widest, levels))
        self.root, *self.planned = self._upload([root_step(settings.max_depth), *self._levels])
        self._top: Callable[[], None] | None = None
        for page in pages.scan(write=["at"]):
            page.at.fill(0)

    def start(self, share: Share, tree: int) -> None:
        """Says where the rows lie in the whole table, and how many trees came before."""
        self.rules.keys[1:2].fill(tree)
        if self._sampled:
            number_rows(self.pages, share)

    def skip(self, trees: int) -> None:
        """Passes over the random draws of trees that another grower takes."""
        if trees and self._draws:
            self.rules.keys[1:2] += trees

    def constrain(self, nodes: Array) -> None:
        """Brings leaf values that were refitted after `grow` back within the constraints."""
        if self.rules.bounded:
            rate, step = self.settings.penalties.learning_rate, self.rules.max_step
            self._restrict.constrain_leaves(nodes, self.rules, rate and rate * step)

    def _upload(self, steps: Iterable[Step]) -> list[Step]:
        """The parts in which to take the steps, sent to the device in one copy."""
        parts = [part for step in steps for part in self.exchange.parts(step)]
        tables = [table.ravel() for part in parts for table in (part.pair_of, part.pairs)]
        words = self.device.upload(np.concatenate(tables))
        own = (
            words[start:stop] for start, stop in pairwise(accumulate(map(len, tables), initial=0))
        )
        return [part._replace(pair_of=next(own), pairs=next(own).reshape(-1, 3)) for part in parts]

    def read(self, first: int, count: int) -> np.ndarray:
        self.exchange.wait()
        found = to_host(self.nodes[first : first + count])
        self.collective.check()
        return node_records(found)

    def _double_nodes(self) -> None:
        def doubled(array: Array, axis: int = 0) -> Array:
            return self.device.xp.concatenate([array, self.device.xp.zeros_like(array)], axis=axis)

        self.exchange.wait()
        self.nodes, self.spans = doubled(self.nodes), doubled(self.spans, axis=1)
        paths, bounds = doubled(self.rules.paths), doubled(self.rules.bounds)
        self.rules = self.rules._replace(paths=paths, bounds=bounds)
        self._top = None  # a recording refers to the old arrays

    def _unplanned_steps(self) -> Iterator[Step]:
        if self.capacity.planned:
            return
        if self._limit and self.capacity.roomy:
            steps = self._limit.steps(self.capacity.slots, self.read, self._levels)
        else:
            steps = steps_as_needed(self.settings.max_depth, self.capacity, self.read, self._limit)
        for step in steps:
            while step.first_child + 2 * len(step.pairs) > len(self.nodes):
                self._double_nodes()
            yield from self._upload([step])

    def _tally_root(self, loss: Callable[[Page], RowLoss]) -> None:
        read = *SCORED, "offset"
        for page in self.pages.scan(*read):
            self.scaler.count(loss(page), page)
        self.scaler.choose()
        if self._draws:
            self.draw_features()

        def begin(page: Page, lane: Lane) -> None:
            self.scaler.quantise(loss(page), page)
            self.picks.gather(page, self.tallied)
            if self._sampled:
                draws = page.number, self.rules.keys, int(self.settings.subsample * 2**62)
                self._restrict.sample_rows(*draws, page.low, page.at, lane.lists)
            self._tally_all(page, lane.lists if self._sampled else None, lane, 1)

        written = ["low", "high", *["at"] * self._sampled]
        self.lanes.each(self.pages.scan(*read, "codes", "number", write=written), begin)

    def _take(self, step: Step) -> None:
        self.exchange.prepare(step)
        if self.takes_one_pass(step):
            self._one_pass.take(step, self.digits(), self.nodes, self.spans)
        else:
            parents = slice(step.first_parent, step.first_parent + len(step.pair_of))
            splits = self.pages.routable(self.nodes, parents)
            pages = self.pages.scan("codes", "at", "low", "high", write=["at"])
            self.lanes.each(pages, partial(self._descend, step, splits))
        self.search(step)

    def digits(self) -> Digits:
        """How rows are tallied while they are routed."""
        return Digits(None, self.tallied, self.bins, self.tallies[0])

    def takes_one_pass(self, step: Step) -> bool:
        """The root's step routes nothing."""
        return step.first_child > 0 and self._one_pass.pays(step, self.digits())

    def _take_planned(self) -> None:
        for step in self.planned:
            self._take(step)

    def grow(self, loss: Callable[[Page], RowLoss]) -> Array:
        """The tree's nodes, until the next call. Each row's `at` is left on its way to a leaf."""
        self._tally_root(loss)
        self.search(self.root)
        if self._records and self.planned:
            self._top = self._top or self.device.recorded(self._take_planned)
        (self._top or self._take_planned)()
        size = 1 + 2 * sum(len(step.pairs) for step in self.planned)
        for step in self._unplanned_steps():
            self._take(step)
            size += 2 * len(step.pairs)
        self.exchange.wait()
        homes = None
        if self._limit:
            features, homes = self.device.upload(self._limit.cut())
            self.nodes.view(np.int32)[:size, FEATURE] = features
        for page in self.pages.scan("at", write=["at"]) if self._limit or self._sampled else ():
            self._restrict.renumber(page.at, size, homes)
        return self.nodes[:size]

    def draw_features(self) -> None:
        self._restrict.begin_tree(self.features, self.rules)

    def _descend(self, step: Step, splits: Array, page: Page, lane: Lane) -> None:
        rows = page.at, self.spans[page.index], lane.lists
        self.device.kernels.route(page.columns, page.low, splits, step, *rows)
        self._tally_all(page, lane.lists, lane, len(step.pairs))

    def _tally_all(self, page: Page, lists: Lists | None, lane: Lane, pairs: int) -> None:
        self.tally(page, lists, lane, self.tallies[0][:pairs])
        if self.rules.least_rows:
            terms, segments = lane.lists.low, lists and lists.segments[:pairs]
            self._restrict.count_terms(terms if lists else page.low, segments, terms)
            counted = Page(**vars(page) | {"low": terms[: page.rows]})
            self.tally(counted, lists, lane, self.tallies[1][:pairs])

    def tally(self, page: Page, lists: Lists | None, lane: Lane, fresh: Array) -> None:
        self._histogram(page, lists, lane, fresh)

    def _histogram(
        self, page: Page, lists: Lists | None, lane: Lane, fresh: Array, **more: int
    ) -> None:
        rows = self.picks.codes(page), self.tallied, page.low, page.high, lists
        layout = self.picks.in_place, self.bins, self.settings.has_one_hessian(page)
        self.device.kernels.histogram(*rows, fresh, lane.staging, *layout, **more)

    def search(self, step: Step) -> None:
        self.exchange.search(step, self.scaler.scale, self.rules, self.nodes)

    def add_leaves(self, nodes: Array, output: int) -> None:
        """Adds the last tree to its rows' margins, and sends the rows back to the root."""
        nodes = self.pages.routable(nodes)
        for page in self.pages.scan("codes", "at", "margin", write=["at", "margin"]):
            self.device.kernels.add_leaves(page.columns, nodes, page.at, page.margin[output])
