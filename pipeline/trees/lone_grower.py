"""Grows trees on a GPU that holds the whole table as one page.

Deep in a wide tree most nodes have fewer rows than a feature has bins, and the time goes on moving
empty cells. With nothing to sum over pages or workers, the search tallies such nodes itself.
"""

from tallywood.cluster.collective import Collective
from tallywood.data.pages import Page, Pages
from tallywood.kernels.records import Array, Lists, ShortLists, Step
from tallywood.trees.grower import Grower
from tallywood.trees.lanes import Lane
from tallywood.trees.settings import TreeSettings

_SHORT_ROWS = 512
_CROWDED = 8192  # pairs times features; a smaller step is bound by latency, which this adds to


def is_lone(pages: Pages, settings: TreeSettings, collective: Collective) -> bool:
    alone = collective.size == len(pages.rows) == 1
    return alone and pages.on_device() and not settings.counts_rows


class LoneGrower(Grower):
    _short: ShortLists | None = None

    def tally(self, page: Page, lists: Lists | None, lane: Lane, fresh: Array) -> None:
        if lists is not None and len(fresh) * len(self.features) >= _CROWDED:
            self._short = ShortLists(page.codes, page.high, lists, _SHORT_ROWS)
        self._histogram(page, lists, lane, fresh, longer_than=_SHORT_ROWS if self._short else 0)

    def search(self, step: Step) -> None:
        short, self._short = self._short, None
        self.exchange.choose(step, self.scaler.scale, self.rules, self.nodes, short=short)
