"""The long task that each worker runs to boost trees."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from tallywood.cluster.team import Job
from tallywood.data.budget import Budget
from tallywood.data.pages import Page, Pages, State, arrange, open_pages
from tallywood.data.schema import Binning
from tallywood.data.table import Share
from tallywood.data.tiers import Tier
from tallywood.device import to_host
from tallywood.exact import exact_mean, target_term, terms
from tallywood.fitting import memory_plan
from tallywood.kernels.records import NODE_WORDS, Array, RowLoss
from tallywood.losses import Loss
from tallywood.metrics import METRICS, SCORING_ROW_BYTES, scoring_state
from tallywood.trees.debug import CheckedGrower
from tallywood.trees.ensemble import Ensemble
from tallywood.trees.grower import Grower, TreeSettings, plan_capacity
from tallywood.trees.model import TreeModel
from tallywood.trees.training import Rounds

_REPORT_SECONDS = 0.05  # how much work is queued on a GPU between two waits


@dataclass(frozen=True)
class BoostingSettings:
    loss: Loss
    tree: TreeSettings
    rounds: int
    base_score: float | None
    metrics: tuple[str, ...]
    patience: int | None  # rounds without a better last metric on the last validation set

    def is_finished(self, history: np.ndarray) -> bool:
        return is_finished(history, self)

    def task(
        self, binning: Binning, shares: Sequence[Share], done: Rounds | None
    ) -> Callable[[Job], None]:
        return partial(boost, self, binning, shares, done)


def best_round(history: np.ndarray, settings: BoostingSettings) -> int:
    sign = -1.0 if METRICS[settings.metrics[-1]].maximize else 1.0
    return int(np.argmin(sign * history[:, -1, -1]))


def is_finished(history: np.ndarray, settings: BoostingSettings) -> bool:
    if settings.patience and len(history):
        if math.isnan(history[0, -1, -1]):
            raise ValueError(
                f"Early stopping cannot use {settings.metrics[-1]}: the last eval_set has one class"
            )
        if len(history) - 1 - best_round(history, settings) >= settings.patience:
            return True
    return len(history) >= settings.rounds


class _Booster:
    def __init__(
        self, settings: BoostingSettings, binning: Binning, tables: list[Pages], job: Job
    ) -> None:
        self.settings, self.binning, self.job = settings, binning, job
        self.train, *self.validation = tables
        device = job.device
        budget = Budget.measure(job.placement, device)
        capacity, working = plan_capacity(
            settings.tree, binning, self.train, budget, job.collective
        )
        scoring = max((rows for table in self.validation for rows in table.rows), default=0)
        working = working._replace(always=working.always + SCORING_ROW_BYTES * scoring)
        arrange(tables, budget, working, binning.schema.width, job.placement)
        debug = job.placement.resources.debug
        grower = CheckedGrower if debug else Grower
        self.grower = grower(self.train, binning, settings.tree, capacity, job.collective)
        shape = settings.loss.outputs * capacity.planned, len(self.grower.nodes), NODE_WORDS
        self.round_nodes = device.xp.empty(shape, np.int64)
        on_disk = any(table.in_tier(Tier.DISK) for table in tables)
        # An all-reduce is not recorded: NCCL cannot be aborted while a graph refers to it.
        self.recordable = capacity.planned and job.collective.size == 1 and not (debug or on_disk)

    def base(self) -> np.ndarray:
        loss = self.settings.loss

        def mean(label: int) -> float:
            scan = self.train.scan("margin", "target", "weight")
            rows = (terms(target_term, p.margin[0], p.target, p.weight, label=label) for p in scan)
            return exact_mean(rows, self.job.collective)

        given = self.settings.base_score
        means = (mean(loss.label(k)) if given is None else given for k in range(loss.outputs))
        return np.array([loss.link(value) for value in means])

    def start_from(self, ensemble: Ensemble) -> None:
        model = TreeModel(self.binning, ensemble)
        for table in (self.train, *self.validation):
            for page in table.scan("codes", write=["margin"]):
                model.fill_margins(page.codes, page.margin, self.job.device)
        self.job.device.synchronize()

    def _gradients(self, output: int, page: Page) -> RowLoss:
        return self.settings.loss.rows(output, page.margin, page.target, page.offset, page.weight)

    def _round(self) -> list[Array]:
        kernels, outputs, trees = self.job.device.kernels, self.settings.loss.outputs, []
        for page in self.train.scan("margin", write=["offset"]) if outputs > 1 else ():
            kernels.log_sum_exp(page.margin, page.offset)
        for output in range(outputs):
            nodes = self.grower.grow(partial(self._gradients, output))
            for page in self.train.scan("codes", "at", "margin", write=["at", "margin"]):
                kernels.add_leaves(page.columns, nodes, page.at, page.margin[output])
            for table in self.validation:
                for page in table.scan("codes", "margin", write=["margin"]):
                    kernels.add_leaves(page.columns, nodes, None, page.margin[output])
            if self.grower.capacity.planned:
                self.round_nodes[output] = nodes
            else:
                trees.append(nodes.copy())
        return trees

    def rounds(self) -> Iterator[tuple[list[Array], list[list[float]]]]:
        """Each round's trees, still on the device, and its metrics."""
        grow = self.job.device.recorded(self._round) if self.recordable else self._round
        metrics = [METRICS[name].compute for name in self.settings.metrics]
        collective = self.job.collective
        while True:
            trees = grow() or list(self.round_nodes.copy())
            yield trees, [[metric(t, collective) for metric in metrics] for t in self.validation]

    def fetch(self, base: np.ndarray, trees: list[Array]) -> Ensemble:
        words = to_host(self.job.device.xp.concatenate(trees))
        self.job.collective.check()
        features = self.binning.histogram_layout()[0]
        ensemble = Ensemble.from_grown(base, words, [len(tree) for tree in trees], features)
        if not np.isfinite(ensemble.nodes["value"]).all():
            raise OverflowError(
                "Training diverged: a leaf's value is not finite. Lower learning_rate, raise "
                "reg_lambda, or rescale the target and the weights."
            )
        return ensemble


def boost(
    settings: BoostingSettings,
    binning: Binning,
    shares: Sequence[Share],
    done: Rounds | None,
    job: Job,
) -> None:
    """Goes on from `done`. The first share is for training and the others are for validation."""
    outputs = settings.loss.outputs
    state = {**settings.tree.row_state, **scoring_state((), outputs)}
    if outputs > 1:
        state["offset"] = State((-1,), np.float64)
    states = [state, *[scoring_state(settings.metrics, outputs)] * (len(shares) - 1)]
    with ExitStack() as stack:
        tables = open_pages(stack, shares, states, job.device)
        booster = _Booster(settings, binning, tables, job)
        job.report(memory_plan(tables, job))
        start = done.ensemble if done else Ensemble.empty(booster.base())
        booster.start_from(start)
        count = reported = start.rounds
        history = np.empty(
            (min(settings.rounds, 2**16) + count, len(shares) - 1, len(settings.metrics))
        )
        history[:count] = done.history if done else 0
        trees: list[Array] = []
        rounds, batch, began = booster.rounds(), 1, time.monotonic()
        while not is_finished(history[:count], settings):
            if count == len(history):
                history = np.concatenate([history, history])
            grown, scores = next(rounds)
            history[count] = np.reshape(scores, history.shape[1:])
            trees, count = trees + grown, count + 1
            if count - reported == batch or is_finished(history[:count], settings):
                job.report(Rounds(booster.fetch(start.base, trees), history[reported:count].copy()))
                took, began = time.monotonic() - began, time.monotonic()
                batch = max(1, min(4 * batch, int(batch * _REPORT_SECONDS / max(took, 1e-6))))
                trees, reported = [], count
