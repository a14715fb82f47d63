"""The caller's handle on a table that lies on the workers as pages."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any
from uuid import uuid4
from weakref import finalize

import dask
from dask.delayed import Delayed

from tallywood.cluster.team import Team
from tallywood.cluster.worker import WorkerLost, resident
from tallywood.data.fingerprint import DataChanged, Fingerprint, concatenated
from tallywood.data.sources import Source
from tallywood.data.store import Recipe, Store, add_partition, take_stock
from tallywood.data.tiers import Tier


@dataclass(frozen=True)
class Share:
    """What a long task needs to find its part of a table."""

    token: str
    first_rows: dict[int, int]  # of the worker's partitions, in the whole table

    def store(self) -> Store:
        store: Store | None = resident(self.token)
        if store is None or store.partitions.keys() != self.first_rows.keys():
            raise WorkerLost("A worker no longer holds its part of the table")
        return store


class Partitions:
    """A source's partitions, cut once so that a lost one can be read again by its number."""

    def __init__(self, source: Source, team: Team) -> None:
        self.source, self._count = source, len(team.workers)
        self._tasks: list[Delayed] | None = None
        self.kept = False

    def tasks(self, team: Team) -> list[Delayed]:
        if self._tasks is None:
            self._tasks = self.source.partitions(team, self._count)
        return self._tasks

    def keep(self, team: Team) -> None:
        """Holds one reading of a source that gives other rows each time."""
        self._tasks, self.kept = team.persist(self.tasks(team)), True

    def release(self) -> None:
        """Lets go of raw rows that were sent to, or kept on, the workers."""
        self._tasks = None


def _release(stores: dict[str, Any]) -> None:
    while stores:
        stores.popitem()[1].release()


class Table:
    def __init__(self, partitions: Partitions, recipe: Recipe) -> None:
        self.partitions, self._recipe = partitions, recipe
        self._token = uuid4().hex
        self._stores: dict[str, Any] = {}
        finalize(self, _release, self._stores).atexit = False
        self._prints: dict[int, Fingerprint] = {}
        self._count: int | None = None
        self.bytes_by_tier: Counter[Tier] = Counter()

    @property
    def fingerprint(self) -> Fingerprint:
        return concatenated(self._prints[index] for index in sorted(self._prints))

    def progress(self) -> int:
        return len(self._prints)

    def drop(self) -> None:
        """Frees the pages now, whoever still refers to them. `shares` would read them again."""
        _release(self._stores)
        self._token = uuid4().hex
        self.bytes_by_tier = Counter()

    def shares(self, team: Team) -> dict[str, Share]:
        """Reads whichever partitions no worker holds, and says who holds what."""
        try:
            held = self._take_stock(team) if self._stores else {}
            newcomers = [worker for worker in team.workers if worker not in held]
            self._stores |= team.house(newcomers, Store, self._token, self._recipe, team.placement)
            if self._count is None or sum(map(len, held.values())) < self._count:
                held = self._read_missing(team, held)
        except WorkerLost:
            raise
        except BaseException:
            self.drop()  # a store may hold part of a partition
            raise
        finally:
            self.partitions.release()
        starts = list(accumulate((self._prints[at].rows for at in sorted(self._prints)), initial=0))
        return {
            worker: Share(self._token, {index: starts[index] for index in held.get(worker, ())})
            for worker in team.workers
        }

    def _read_missing(self, team: Team, held: dict[str, set[int]]) -> dict[str, set[int]]:
        tasks = self.partitions.tasks(team)
        self._count = len(tasks)
        missing = sorted(set(range(len(tasks))).difference(*held.values()))
        add = dask.delayed(partial(add_partition, self._token), pure=False)
        team.compute([add(index, tasks[index]) for index in missing])
        held = self._take_stock(team)
        if sum(map(len, held.values())) < len(tasks):
            raise WorkerLost("Workers changed while the table was read")
        return held

    def _take_stock(self, team: Team) -> dict[str, set[int]]:
        """Who holds what. A store with a partial or a repeated partition is given up."""
        held: dict[str, set[int]] = {}
        for worker, stock in team.each(take_stock, self._token).items():
            if (
                stock is None
                or worker not in self._stores
                or any(stock.keys() & h for h in held.values())
            ):
                continue
            whole = {index: prints for index, prints in stock.items() if prints is not None}
            if len(whole) == len(stock):
                if any(
                    self._prints.setdefault(at, prints) != prints for at, prints in whole.items()
                ):
                    raise DataChanged(
                        "A partition that was read again after a lost worker gave other rows. Make "
                        "the source repeatable: seed its random steps, or store it as Parquet."
                    )
                held[worker] = set(whole)
        for worker in self._stores.keys() - held.keys():
            self._stores.pop(worker).release()
        return held
