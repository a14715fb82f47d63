"""The caller's side of any fit: launches the long tasks, and goes on after a lost worker."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallywood.checkpoint import Checkpoint
from tallywood.cluster.team import Job, Team
from tallywood.data.pages import Pages, describe_bytes
from tallywood.data.table import Share, Table
from tallywood.data.tiers import Tier
from tallywood.io.model_file import Contents

_LOG = logging.getLogger("tallywood")


class MemoryPlan(NamedTuple):
    """Over all workers, for each table: the bytes of its pages, and those with the rows' state."""

    stored: list[Counter[Tier]]
    total: Counter[Tier]


def memory_plan(tables: Sequence[Pages], job: Job) -> MemoryPlan:
    """What a long task reports once its pages are arranged."""
    total = sum((table.bytes_by_tier() for table in tables), Counter[Tier]())
    own = [*(table.store.bytes_by_tier() for table in tables), total]
    sizes = job.collective.gather(np.array([[held[tier] for tier in Tier] for held in own]))
    *stored, total = (Counter(dict(zip(Tier, row, strict=True))) for row in sizes.sum(0).tolist())
    return MemoryPlan(stored, total)


class Fit(ABC):
    """A subclass keeps the work that its long tasks have reported, and starts them from there."""

    def __init__(self, tables: Sequence[Table], team: Team, checkpoint: Checkpoint | None) -> None:
        self.tables, self.team, self.checkpoint = tables, team, checkpoint

    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def progress(self) -> int:
        """Grows with the work that has been kept."""

    @abstractmethod
    def long_task(self, shares: Sequence[Share]) -> Callable[[Job], None]:
        """What the worker with these parts of the tables runs."""

    @abstractmethod
    def keep(self, update: Any) -> None: ...

    @abstractmethod
    def kept(self) -> Contents | None:
        """What a checkpoint holds."""

    def _save(self) -> None:
        if self.checkpoint is not None and (contents := self.kept()) is not None:
            self.checkpoint.save(contents)

    def _receive(self, update: object) -> None:
        if isinstance(update, MemoryPlan):
            for table, sizes in zip(self.tables, update.stored, strict=True):
                table.bytes_by_tier = sizes
            where = len(self.team.workers), self.team.placement.device_name
            rows, sizes_text = f"{self.tables[0].fingerprint.rows:,}", describe_bytes(update.total)
            _LOG.info("Training on %s rows with %d worker(s) on %s: %s", rows, *where, sizes_text)
            return
        self.keep(update)
        if self.checkpoint is not None and self.checkpoint.is_due():
            self._save()

    def _attempt(self) -> None:
        if not self.is_finished():
            shares = [table.shares(self.team) for table in self.tables]
            work = {w: self.long_task([share[w] for share in shares]) for w in self.team.workers}
            self.team.launch(work, self._receive)

    def run(self) -> None:
        try:
            self.team.persevere(self._attempt, self.progress)
        except BaseException:
            with suppress(OSError):  # the first error is the one to show
                self._save()
            for table in self.tables:
                table.drop()  # so that no spill file outlives the error
            raise
        self._save()


def measure(table: Table, team: Team, task: Callable[[Share, Job], None]) -> dict[str, float]:
    """The metrics that a long task reports from the table's workers."""
    scores: dict[str, float] = {}

    def attempt() -> None:
        shares = table.shares(team).items()
        team.launch({worker: partial(task, share) for worker, share in shares}, scores.update)

    team.persevere(attempt, table.progress)
    return scores
