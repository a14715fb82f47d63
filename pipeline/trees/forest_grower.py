"""Grows several trees of a forest at once, over all workers' pages.

Large nodes go a level at a time, through histograms that all workers add up. A small node's rows
are gathered, and one worker finishes its subtree. Both ways find the same splits, so it does not
show where the line between them was drawn.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.pages import Pages
from tallywood.data.schema import Binning
from tallywood.device import to_host
from tallywood.kernels.cpu.forest_rows import child_keys
from tallywood.kernels.forest_records import (
    GAIN,
    ROW_BITS,
    RULE,
    SUBTREE_ROWS,
    SUMS,
    Rows,
    deviation,
)
from tallywood.kernels.records import Array, row_bytes
from tallywood.trees.forest_nodes import GrownNodes
from tallywood.trees.forest_sampling import Sampling


class Capacity(NamedTuple):
    """How much goes on at once. It is the same on all workers."""

    trees: int
    histogram_bytes: int
    gathered_rows: int


class Limits(NamedTuple):
    """Those of a tree's limits that are not fixed by `Rules`, in the units of the rows' terms."""

    gain: float  # the least, for each unit of the tree's weight
    leaf_weight: int  # the least
    leaves: int | None  # the most


@dataclass
class _Floors:
    """Each tree's least gain for a split.

    Best-first growth takes splits by falling priority, which is the least gain on their path. So
    once a tree has enough splits for its leaves, none with a lower priority can be among them.
    """

    least: np.ndarray
    splits: int | None

    def __post_init__(self) -> None:
        self._best = [np.empty(0) for _ in self.least]

    def note(self, trees: np.ndarray, priorities: np.ndarray) -> None:
        for tree in np.unique(trees) if self.splits else ():
            known = np.sort(np.append(self._best[tree], priorities[trees == tree]))[::-1]
            self._best[tree] = best = known[: self.splits]
            if len(best) == self.splits:
                self.least[tree] = max(self.least[tree], best[-1])


def _gains(nodes: np.ndarray) -> np.ndarray:
    return nodes[:, GAIN].view(np.float64)


def _runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Consecutive items whose sizes add up to at most `most`, which each one alone does."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] - sizes[start] + most, "right"))
        yield slice(start, stop)
        start = stop


class ForestGrower:
    def __init__(
        self,
        pages: Pages,
        binning: Binning,
        capacity: Capacity,
        nodes: GrownNodes,
        collective: Collective,
    ) -> None:
        self.pages, self.capacity, self.nodes, self.rules = pages, capacity, nodes, nodes.rules
        self.collective, self.device = collective, collective.device
        self.features = self.device.upload(binning.histogram_layout()[0])
        self._rows = self.device.primitives("forest_rows")
        self._splits = self.device.primitives("forest_splits")
        words = [(name, np.int64) for name in ("node", "tree", "key", "depth", "rows")]
        spans = "spans", np.int64, (len(pages.rows), 2)
        self._open_node = np.dtype([*words, ("priority", np.float64), spans])

    def _fetch(self, array: Array) -> np.ndarray:
        found = to_host(array)
        self.collective.check()
        return found

    def _roots(self, sampling: Sampling, trees: range) -> np.ndarray:
        roots = np.zeros(len(trees), self._open_node)
        roots["node"] = roots["tree"] = np.arange(len(trees))
        roots["key"], roots["priority"] = sampling.keys(trees), np.inf
        for page in self.pages.scan("number", write=["lists"]):
            counts = self._fetch(sampling.draw(trees, page.number, page.lists, self.device))
            roots["spans"][:, page.index] = np.column_stack([roots["tree"] * page.rows, counts])
        return roots

    def class_weights(self, sampling: Sampling, tree: int) -> np.ndarray:
        """Each class's integer weight among a tree's rows."""
        (found,) = self._try_features(self._roots(sampling, range(tree, tree + 1)), 0)
        return np.asarray(found[0, SUMS + 1 : SUMS + self.rules.channels])

    def grow(self, sampling: Sampling, trees: range, limits: Limits) -> None:
        """Fills `nodes`."""
        self.rules = self.rules._replace(min_weight=limits.leaf_weight)
        self.nodes.start(len(trees))
        level, small = self._roots(sampling, trees), []
        found = self._search(level)
        weights = found[:, 0, SUMS + 1 : SUMS + 1 + max(self.rules.classes, 1)].sum(axis=1)
        floors = _Floors(limits.gain * weights, limits.leaves and limits.leaves - 1)
        self.nodes.words[: len(trees), SUMS:] = found[:, 0, SUMS:]
        while len(level):
            children = self._split(level, found, floors)
            is_small = children["rows"] <= min(SUBTREE_ROWS, self.capacity.gathered_rows)
            small.append(children[is_small])
            level = children[~is_small]
            found = self._search(level)
        waiting = np.concatenate(small)
        waiting = waiting[waiting["priority"] >= floors.least[waiting["tree"]]]
        waiting = waiting[
            np.argsort(-waiting["rows"], kind="stable")
        ]  # so that threads end together
        for run in _runs(waiting["rows"], self.capacity.gathered_rows):
            self._finish(waiting[run], floors)

    def _search(self, level: np.ndarray) -> np.ndarray:
        """Each node with its children. One whose features cannot split tries the next ones."""
        found = np.empty((len(level), 3, self.rules.node_words), np.int64)
        size = 8 * self.rules.tried * self.rules.bins * self.rules.channels
        pending, batch = np.arange(len(level)), self.capacity.histogram_bytes // size
        for first in range(0, len(self.features), self.rules.tried):
            if not len(pending):
                break
            for chosen in np.split(pending, range(batch, len(pending), batch)):
                found[chosen] = self._try_features(level[chosen], first)
            pending = pending[_gains(found[pending, 0]) < 0]
        if not self.rules.classes:
            self._close_pure(level, found)
        return found

    def _close_pure(self, level: np.ndarray, found: np.ndarray) -> None:
        """Takes back the splits of nodes with one target value, which sums alone cannot show."""
        split = np.flatnonzero(found[:, 0, RULE])
        means = found[split, 0, SUMS + 2] / found[split, 0, SUMS + 1]
        rows, weights, values = found[split, 1, SUMS : SUMS + 3].T
        alike = deviation(values / rows, weights / rows, means) <= 2  # true of every pure node
        if not alike.any():
            return
        suspects, means = split[alike], means[alike].tolist()
        differing = self.device.xp.zeros(len(suspects), np.int64)
        for page in self.pages.scan("terms", "lists"):
            for at, (start, count) in enumerate(level["spans"][suspects, page.index].tolist()):
                listed = page.lists.reshape(-1)[start : start + count].astype(np.int64)
                drawn = page.terms[listed & (2**ROW_BITS - 1)] * (listed >> ROW_BITS)[:, None]
                differing[at] += (deviation(drawn[:, 1], drawn[:, 0], means[at]) > 1).sum()
        self.collective.sum(differing)
        found[suspects[self._fetch(differing) == 0], 0, RULE] = 0

    def _try_features(self, level: np.ndarray, first: int) -> np.ndarray:
        rules, keys = self.rules, self.device.upload(level["key"].copy())
        cells = self.device.xp.zeros(
            (len(level), rules.tried, rules.bins, rules.channels), np.int64
        )
        for page in self.pages.scan("codes", "terms", "lists"):
            rows, spans = Rows(page.codes, page.terms), level["spans"][:, page.index].copy()
            self._rows.tally(rows, page.lists, spans, keys, first, len(self.features), rules, cells)
        self.collective.sum(cells)
        return self._fetch(self._splits.search(cells, keys, first, self.features, rules))

    def _split(self, level: np.ndarray, found: np.ndarray, floors: _Floors) -> np.ndarray:
        """Records the splits that gain enough, and returns the children that may split again."""
        level["priority"] = np.minimum(level["priority"], _gains(found[:, 0]))
        splits = (found[:, 0, RULE] != 0) & (level["priority"] >= floors.least[level["tree"]])
        level, found = level[splits], found[splits]
        floors.note(level["tree"], level["priority"])
        first = self.nodes.append(found[:, 1:].reshape(-1, self.rules.node_words))
        children = np.repeat(level, 2)
        children["node"] = first + np.arange(len(children))
        self.nodes.put(level["node"], found[:, 0], children["node"][::2])
        if not len(level) or level["depth"][0] + 1 == self.rules.max_depth:
            return children[:0]
        children["key"], children["rows"] = (
            child_keys(level["key"].copy()),
            found[:, 1:, SUMS].ravel(),
        )
        children["depth"] += 1
        parents = self.device.upload(found[:, 0].copy())
        for page in self.pages.scan("codes", "lists", write=["lists"]):
            spans = level["spans"][:, page.index].copy()
            lefts = self._fetch(self._rows.partition(page.columns, page.lists, spans, parents))
            start = (spans[:, 0] + page.lists.size // 2) % page.lists.size
            sides = np.column_stack([start, lefts, start + lefts, spans[:, 1] - lefts])
            children["spans"][:, page.index] = sides.reshape(-1, 2)
        return children[children["rows"] >= max(self.rules.min_split, 2 * self.rules.min_leaf)]

    def _gather(self, small: np.ndarray, starts: np.ndarray) -> Rows:
        """The nodes' rows from all workers, each node's from its start on."""
        collective, xp, count = self.collective, self.device.xp, int(small["rows"].sum())
        blank = xp.zeros if collective.size > 1 else xp.empty
        out = Rows(
            blank((count, row_bytes(len(self.features))), np.uint8), blank((count, 2), np.int64)
        )
        held = collective.gather(small["spans"][:, :, 1].sum(axis=1))
        places = starts + held[: collective.rank].sum(axis=0)
        for page in self.pages.scan("codes", "terms", "lists"):
            rows, spans = Rows(page.codes, page.terms), small["spans"][:, page.index].copy()
            self._rows.gather(rows, page.lists, spans, self.device.upload(places), self.rules, out)
            places = places + spans[:, 1]
        for array in out:
            collective.sum(array.view(np.int64))
        return out

    def _finish(self, small: np.ndarray, floors: _Floors) -> None:
        collective, rules, xp = self.collective, self.rules, self.device.xp
        starts = np.cumsum(small["rows"]) - small["rows"]
        rows = self._gather(small, starts)
        levels = np.minimum(rules.max_depth - small["depth"], 32)
        most_nodes = 2 * np.minimum(small["rows"] // rules.min_leaf, 2**levels) - 1
        least = floors.least[small["tree"]].view(np.int64)
        subtrees = np.column_stack(
            [starts, small["rows"], small["key"], small["depth"], least, most_nodes]
        )
        own = slice(collective.rank, None, collective.size)
        grown, places = xp.empty((0, rules.node_words), np.int64), np.zeros(len(small), np.int64)
        if collective.rank < len(small):
            inputs = (
                subtrees[own].copy(),
                self.nodes.words[small["node"][own]],
                self.features,
                rules,
            )
            grown, places[own] = self._splits.finish(rows, *inputs, self.capacity.histogram_bytes)
        if collective.size > 1:
            ends = np.cumsum([0, *collective.gather(np.array(len(grown)))])
            grown, mine = xp.zeros((int(ends[-1]), rules.node_words), np.int64), grown
            grown[ends[collective.rank] : ends[collective.rank + 1]] = mine
            collective.sum(grown)
            places[own] += ends[collective.rank]
            places = collective.gather(places).sum(axis=0)
        places += self.nodes.append(grown)
        collective.check()
        roots = self.nodes.words[places]
        self.nodes.put(small["node"], roots, places + (roots[:, RULE] >> 32))
