"""A worker's rows grouped by query, for LambdaMART and for ranking metrics.

A query with rows on several workers is shared: all hold its labels, and exchange its scores.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.pages import Page, Pages
from tallywood.exact import exact_mean, target_term, terms
from tallywood.kernels.objective_records import Queries
from tallywood.kernels.records import Array
from tallywood.trees.forest_sampling import row_numbers

MAX_QUERY_ROWS = 2**16
MAX_RELEVANCE = 31
QUERY_ROW_BYTES = 160  # the most that grouping takes for a row


def joined_over_workers(own: Array, collective: Collective) -> tuple[Array, slice]:
    """All ranks' int64 or float64 rows end to end, and where this rank's lie."""
    counts = collective.gather(np.array(len(own))).tolist()
    first = sum(counts[: collective.rank])
    whole = collective.device.xp.zeros((sum(counts), *own.shape[1:]), own.dtype)
    whole[first : first + len(own)] = own
    if len(whole):
        collective.sum(whole.view(np.int64))
    return whole, slice(first, first + len(own))


def column(pages: Pages, take: Callable[[Page], Array], names: Sequence[str], dtype: type) -> Array:
    """One array over all of this worker's pages."""
    values, first = pages.device.xp.empty(sum(pages.rows), dtype), 0
    for page in pages.scan(*names):
        values[first : first + page.rows], first = take(page), first + page.rows
    return values


def weights(pages: Pages) -> Array:
    return column(pages, lambda p: 1.0 if p.weight is None else p.weight, ["weight"], np.float64)


class Ranking:
    def __init__(self, pages: Pages, first_rows: dict[int, int], collective: Collective) -> None:
        self.pages, self.collective = pages, collective
        self.kernels, xp = collective.device.primitives("ranking"), collective.device.xp
        ids = column(pages, lambda page: page.query, ["query"], np.int64)
        numbers = column(pages, lambda p: row_numbers(pages, first_rows, p.index), [], np.int64)
        labels = column(pages, lambda page: page.target, ["target"], np.float64)
        own = [ids, numbers, labels, weights(pages)]
        shared = self._is_shared(ids)
        pooled = [joined_over_workers(values[shared], collective) for values in own]
        ids, numbers, labels, weight = (
            xp.concatenate([theirs, values[~shared]])
            for (theirs, _), values in zip(pooled, own, strict=True)
        )
        if len(ids) >= 2**31:
            raise ValueError("A worker can rank fewer than 2^31 rows. Add workers.")
        order = xp.lexsort(xp.stack([numbers, ids])) if len(ids) else xp.arange(0)
        places, common = xp.empty(len(ids), np.int32), len(pooled[0][0])
        places[order] = xp.arange(len(ids), dtype=np.int32)
        self.shared, self.own_shared = places[:common].copy(), pooled[0][1]
        own_places = xp.empty(len(shared), np.int32)
        own_places[shared], own_places[~shared] = self.shared[self.own_shared], places[common:]
        ends = list(accumulate(pages.rows, initial=0))
        self.places = [own_places[ends[at] : ends[at + 1]] for at in range(len(pages.rows))]

        ids, self.labels, weight = ids[order], labels[order], weight[order]
        begins = xp.ones(len(ids) + 1, bool)
        begins[1:-1] = ids[1:] != ids[:-1]
        self.starts = xp.flatnonzero(begins)
        self.query_of = (xp.cumsum(begins[:-1]) - 1).astype(np.int32)
        firsts = self.starts[:-1]
        self.weight = weight[firsts]
        if bool((weight != self.weight[self.query_of]).any()):
            raise ValueError("For ranking, all rows of a query must have the same weight")
        if collective.rank:  # the first worker alone counts shared queries in a metric
            self.weight[order[firsts] < common] = 0.0
        longest = self._checked_length()
        self.discount = collective.device.upload(1.0 / np.log2(np.arange(longest) + 2.0))
        self.scores, self.order = xp.zeros(len(ids)), xp.empty(len(ids), np.int32)
        self.running, self.sums = xp.empty((len(ids), 2)), xp.empty(len(firsts))
        self._ideals: dict[tuple[bool, int], tuple[Queries, Array]] = {}
        self._terms: Array = None

    def _is_shared(self, ids: Array) -> Array:
        xp = self.collective.device.xp
        if self.collective.size == 1:
            return xp.zeros(len(ids), bool)
        held = xp.sort(joined_over_workers(xp.unique(ids), self.collective)[0])
        return xp.searchsorted(held, ids, "right") - xp.searchsorted(held, ids, "left") > 1

    def _checked_length(self) -> int:
        labels = self.labels
        if bool(((labels < 0) | (labels > MAX_RELEVANCE) | (labels % 1 != 0)).any()):
            raise ValueError(f"A ranking's labels must be whole numbers from 0 to {MAX_RELEVANCE}")
        longest = int((self.starts[1:] - self.starts[:-1]).max()) if len(labels) else 0
        if longest > MAX_QUERY_ROWS:
            raise ValueError(f"A query has {longest:,} rows; the limit is {MAX_QUERY_ROWS:,}")
        return longest

    def _ideal(self, by_precision: bool, cutoff: int) -> tuple[Queries, Array]:
        """The queries under one measure, and the most that each can reach."""
        if (by_precision, cutoff) not in self._ideals:
            whole = self.labels.astype(np.int64)
            gain = (whole > 0 if by_precision else 2**whole - 1).astype(np.float64)
            queries = Queries(self.starts, self.query_of, gain, self.discount, by_precision)
            self.kernels.sort_queries(queries, gain, self.order)
            self.kernels.measure_queries(queries, self.order, cutoff, self.running, self.sums)
            self._ideals[by_precision, cutoff] = queries, self.sums.copy()
        return self._ideals[by_precision, cutoff]

    def _rank(self, queries: Queries) -> None:
        for page in self.pages.scan("margin"):
            self.scores[self.places[page.index]] = page.margin[0]
        if len(self.shared):
            scores = self.collective.device.xp.zeros(len(self.shared))
            scores[self.own_shared] = self.scores[self.shared[self.own_shared]]
            self.collective.sum(scores.view(np.int64))
            self.scores[self.shared] = scores
        self.kernels.sort_queries(queries, self.scores, self.order)

    def metric(self, by_precision: bool, cutoff: int) -> float:
        """The mean over all queries. One without a relevant row scores 1."""
        xp, (queries, ideal) = self.collective.device.xp, self._ideal(by_precision, cutoff)
        self._rank(queries)
        self.kernels.measure_queries(queries, self.order, cutoff, self.running, self.sums)
        shares = xp.where(ideal > 0, self.sums / xp.maximum(ideal, 1e-300), 1.0)
        return exact_mean([terms(target_term, shares, shares, self.weight)], self.collective)

    def fill_gradients(self, by_precision: bool, top: int) -> None:
        """Puts each row's gradient and hessian in its page's `offset`."""
        xp = self.collective.device.xp
        queries, ideal = self._ideal(by_precision, MAX_QUERY_ROWS if by_precision else top)
        if self._terms is None:
            self._terms = xp.empty((3, len(self.scores)))
        self._rank(queries)
        if by_precision:
            rest = MAX_QUERY_ROWS, self.running, self.sums
            self.kernels.measure_queries(queries, self.order, *rest)
        ranked = self.scores, self.order, self.running
        self.kernels.lambdas(queries, ranked, top, ideal, self._terms)
        for page in self.pages.scan(write=["offset"]):
            page.offset[...] = self._terms[:2, self.places[page.index]]
