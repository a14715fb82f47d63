"""The caller's side of boosting: launches the long tasks, and keeps what they finish."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tallywood.checkpoint import Checkpoint
from tallywood.cluster.team import Team
from tallywood.data.pages import describe_bytes
from tallywood.data.schema import Binning
from tallywood.data.table import Table
from tallywood.io.model_file import Contents
from tallywood.trees.boosting import BoostingSettings, MemoryPlan, Rounds, boost, is_finished
from tallywood.trees.ensemble import Ensemble
from tallywood.trees.model import TreeModel

_LOG = logging.getLogger("tallywood")


class Training:
    def __init__(
        self,
        settings: BoostingSettings,
        binning: Binning,
        tables: Sequence[Table],
        team: Team,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.settings, self.binning, self.tables = settings, binning, tables
        self.team, self.checkpoint = team, checkpoint
        self._parts: list[Rounds] = []
        if checkpoint is not None:
            checkpoint.require_data(tables, binning.schema.names)
            if checkpoint.saved is not None:
                ensemble = TreeModel.from_contents(checkpoint.saved).ensemble
                self._parts.append(Rounds(ensemble, checkpoint.saved.arrays["history"]))
        self._count = sum(len(part.history) for part in self._parts)

    def _done(self) -> Rounds:
        ensembles, histories = zip(*self._parts, strict=True)
        self._parts = [Rounds(Ensemble.joined(ensembles), np.concatenate(histories))]
        return self._parts[0]

    def _save(self) -> None:
        if self.checkpoint is not None and self._parts:
            ensemble, history = self._done()
            header, arrays = TreeModel(self.binning, ensemble).to_contents()
            self.checkpoint.save(Contents(header, {**arrays, "history": history}))

    def _receive(
        self, watch: Callable[[int, np.ndarray], None], update: Rounds | MemoryPlan
    ) -> None:
        if isinstance(update, MemoryPlan):
            for table, sizes in zip(self.tables, update.stored, strict=True):
                table.bytes_by_tier = sizes
            _LOG.info(
                "Training on %s rows with %d worker(s) on %s: %s",
                f"{self.tables[0].fingerprint.rows:,}",
                *(
                    len(self.team.workers),
                    self.team.placement.device_name,
                    describe_bytes(update.total),
                ),
            )
            return
        self._parts.append(update)
        self._count += len(update.history)
        if self.checkpoint is not None and self.checkpoint.is_due():
            self._save()
        watch(self._count, update.history)

    def run(self, watch: Callable[[int, np.ndarray], None]) -> Rounds:
        """`watch` hears how many rounds are done, and the metrics of the latest ones."""

        def attempt() -> None:
            done = self._done() if self._parts else None
            if done is None or not is_finished(done.history, self.settings):
                shares = [table.shares(self.team) for table in self.tables]
                work = {
                    worker: partial(
                        boost, self.settings, self.binning, [s[worker] for s in shares], done
                    )
                    for worker in self.team.workers
                }
                self.team.launch(work, partial(self._receive, watch))

        try:
            self.team.persevere(attempt, lambda: self._count)
        except BaseException:
            with suppress(OSError):  # the first error is the one to show
                self._save()
            raise
        self._save()
        return self._done()
