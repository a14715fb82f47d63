"""One worker's part in boosting: its memory, its starting margins, and a round at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from tallywood.cluster.team import Job
from tallywood.data.budget import Budget
from tallywood.data.pages import SCORED, Page, Pages, State, arrange
from tallywood.data.schema import Binning
from tallywood.data.table import Share
from tallywood.data.tiers import Tier
from tallywood.device import to_host
from tallywood.exact import exact_mean, target_term, terms
from tallywood.kernels.records import NODE_WORDS, Array, RowLoss
from tallywood.losses import Loss
from tallywood.metrics import scoring_state
from tallywood.ranking import grouping_bytes
from tallywood.scoring import Measure, Scored, measuring_bytes, measuring_state
from tallywood.trees import refit
from tallywood.trees.abreast import Abreast, reserve_growers
from tallywood.trees.debug import CheckedGrower, CheckedPackedGrower, CheckedSparseGrower
from tallywood.trees.ensemble import Ensemble
from tallywood.trees.folds import FOLD_STATE, Fold
from tallywood.trees.grower import Grower, plan_capacity
from tallywood.trees.growth import Capacity
from tallywood.trees.lone_grower import LoneGrower, is_lone
from tallywood.trees.model import TreeModel
from tallywood.trees.packed_grower import PackedGrower, joint_bytes
from tallywood.trees.settings import TreeSettings
from tallywood.trees.sparse_grower import SparseGrower


@dataclass(frozen=True)
class RoundSettings:
    loss: Loss
    tree: TreeSettings
    rounds: int  # to add
    base_score: float | None
    metrics: tuple[Measure, ...]
    fold: Fold | None = None  # these training rows are the validation set instead

    def row_states(self, tables: int) -> list[dict[str, State]]:
        """What the training rows keep, and then the rows of each validation set."""
        loss, measuring = self.loss, measuring_state(self.metrics, self.loss.outputs)
        state = {**self.tree.row_state, **scoring_state((), loss.outputs)}
        if loss.is_given or loss.outputs > 1:
            state["offset"] = State((2 * loss.outputs, -1) if loss.is_given else (-1,), np.float64)
        if loss.start_quantile is not None:
            state |= refit.LEAF_STATE
        if self.fold:
            state |= measuring | FOLD_STATE
        return [state, *[measuring] * (tables - 1)]


def _grower_class(pages: Pages, settings: TreeSettings, job: Job) -> type[Grower]:
    debug = job.placement.resources.debug
    if pages.homes is not None:
        return CheckedSparseGrower if debug else SparseGrower
    if pages.packing is not None:
        return CheckedPackedGrower if debug else PackedGrower
    if debug:
        return CheckedGrower
    return LoneGrower if is_lone(pages, settings, job.collective) else Grower


class Booster:
    def __init__(
        self,
        settings: RoundSettings,
        binning: Binning,
        tables: list[Pages],
        shares: Sequence[Share],
        job: Job,
    ) -> None:
        self.settings, self.binning, self.job = settings, binning, job
        self.train, *self.validation = tables
        device, loss, fold = job.device, settings.loss, settings.fold
        if fold:
            fold.prepare(self.train)
        self.capacity, working = self._arrange(tables)
        parts = [(table, share.first_rows) for table, share in zip(tables, shares, strict=True)]
        if fold:
            parts.append((fold.split(*parts[0]), shares[0].first_rows))
        self.training, *self.held_out = (Scored(*part, loss, job.collective) for part in parts)
        self.refitter: refit.Refitter | None = None
        self._features = binning.histogram_layout()[0]

        waits = job.placement.resources.debug or any(table.in_tier(Tier.DISK) for table in tables)
        # An all-reduce is not recorded: NCCL cannot be aborted while a graph refers to it.
        records = job.collective.size == 1 and not waits and settings.rounds > 2
        self._records_rounds = records and self.capacity.planned
        self.growers = self._growers(working, records_top=records and not self.capacity.planned)
        # Where no round waits for the host, the next are queued before the last are unpacked.
        computes = self.held_out or loss.is_given
        self.runs_ahead = self._records_rounds and device.is_gpu and not computes
        size = 2**settings.tree.max_depth - 1 if self.capacity.planned else 0
        self._round_nodes = device.xp.empty((loss.outputs, size, NODE_WORDS), np.int64)

    def _arrange(self, tables: list[Pages]) -> tuple[Capacity, int]:
        """Gives the pages their tiers. Returns a grower's capacity, and the bytes that it takes."""
        settings, job, loss = self.settings, self.job, self.settings.loss
        budget = Budget.measure(job.placement, job.device)
        joint = joint_bytes(self.train, settings.tree)
        capacity, working = plan_capacity(
            settings.tree, self.binning, self.train, budget, job.collective, joint
        )
        more = measuring_bytes(settings.metrics, tables if settings.fold else self.validation)
        more += grouping_bytes(budget) * bool(loss.top_ranks)
        more += refit.working_bytes(capacity.pairs) * (loss.start_quantile is not None)
        needed = working._replace(always=working.always + more)
        arrange(tables, budget, needed, self.binning.schema.width, job.placement)
        return capacity, working.always

    def _growers(self, working: int, records_top: bool) -> Abreast:
        loss, collective = self.settings.loss, self.job.collective
        tree = replace(self.settings.tree, constant_hessian=loss.constant_hessian)
        kind = _grower_class(self.train, tree, self.job)

        def make(pages: Pages) -> Grower:
            return kind(pages, self.binning, tree, self.capacity, collective, records_top)

        count = reserve_growers(self.train, working, loss.outputs) if self._records_rounds else 1
        return Abreast(make, self.train, loss.outputs, count)

    def _base(self) -> np.ndarray:
        """The best constant margins, on top of the rows' base margins."""
        loss, given, collective = self.settings.loss, self.settings.base_score, self.job.collective
        if given is not None:
            return np.full(loss.outputs, loss.link(given))
        own = sum("base_margin" in page for page in self.train.buffers)
        shifted = collective.gather(np.array(own)).any()
        if loss.is_given or (shifted and loss.name in ("logistic", "softmax")):
            return np.zeros(loss.outputs)
        if self.refitter is not None:
            return np.array([self.refitter.overall()])

        def mean(output: int) -> float:
            formula, label = loss.start or target_term, loss.label(output)
            rows = (
                terms(
                    formula, p.margin[0], p.target, p.weight, parameter=loss.parameter, label=label
                )
                for p in self.train.scan(*SCORED)
            )
            return exact_mean(rows, collective)

        return np.array([loss.link(mean(output)) for output in range(loss.outputs)])

    def start_from(self, ensemble: Ensemble | None) -> Ensemble:
        """Sets all margins from these trees, or from the starting values."""
        loss, pairs = self.settings.loss, self.capacity.pairs
        if ensemble is None:
            TreeModel(self.binning, Ensemble.empty(np.zeros(loss.outputs))).fill_pages(self.train)
        if loss.start_quantile is not None:
            alpha = loss.start_quantile
            self.refitter = refit.Refitter(self.train, self.job.collective, alpha, pairs)
        model = TreeModel(self.binning, ensemble or Ensemble.empty(self._base()))
        for table in (self.train, *self.validation):
            model.fill_pages(table)
        self.job.device.synchronize()
        return model.ensemble

    def _gradients(self, output: int, page: Page) -> RowLoss:
        return self.settings.loss.rows(output, page.margin, page.target, page.offset, page.weight)

    def _derive(self) -> None:
        """Works out the gradients that no formula gives."""
        loss, device = self.settings.loss, self.job.device
        if loss.top_ranks:
            self.training.ranking.fill_gradients(loss.name, loss.top_ranks)
        elif loss.derive is not None:
            for page in self.train.scan("margin", "target", write=["offset"]):
                margins = (page.margin[0] if loss.outputs == 1 else page.margin.T).copy()
                given = loss.derive(page.target.astype(np.float64), margins)
                shapes = isinstance(given, tuple | list) and [np.shape(part) for part in given]
                if shapes != [margins.shape] * 2:
                    raise ValueError(
                        "A custom objective must return (gradient, hessian), each with the "
                        f"margins' shape {margins.shape}"
                    )
                page.offset[: loss.outputs] = device.xp.asarray(given[0]).T
                page.offset[loss.outputs :] = device.xp.asarray(given[1]).T

    def _grow(self, grower: Grower, output: int) -> Array:
        nodes = grower.grow(partial(self._gradients, output))
        if self.refitter is not None and self.settings.loss.refits:
            self.refitter.refit(nodes, self.settings.tree.penalties.learning_rate)
            grower.constrain(nodes)
            self.refitter.add(nodes)
        else:
            grower.add_leaves(nodes, output)
        if not self.capacity.planned:
            return nodes.copy()
        self._round_nodes[output] = nodes
        return self._round_nodes[output]

    def _round(self) -> list[Array]:
        kernels, loss = self.job.device.kernels, self.settings.loss
        softmax = loss.outputs > 1 and not loss.is_given
        for page in self.train.scan("margin", write=["offset"]) if softmax else ():
            kernels.log_sum_exp(page.margin, page.offset)
        trees = self.growers.each(self._grow)
        for table, (output, nodes) in product(self.validation, enumerate(trees)):
            splits = table.routable(nodes)
            for page in table.scan("codes", "margin", write=["margin"]):
                kernels.add_leaves(page.columns, splits, None, page.margin[output])
        return trees

    def rounds(self) -> Iterator[tuple[list[Array], list[list[float]]]]:
        """Each round's trees, still on the device, and its metrics."""
        grow = self.job.device.recorded(self._round) if self._records_rounds else self._round
        while True:
            self._derive()
            trees = grow()
            if self.capacity.planned:
                trees = list(self._round_nodes.copy())
            yield trees, [[m.compute(t) for m in self.settings.metrics] for t in self.held_out]

    def fetch(self, base: np.ndarray, trees: list[Array]) -> Callable[[], Ensemble]:
        """Starts to bring the trees to the host, and returns what waits for them."""
        device, lengths = self.job.device, [len(tree) for tree in trees]
        words = device.xp.concatenate(trees)
        arrived = device.download(words) if self.runs_ahead else partial(to_host, words)

        def ensemble() -> Ensemble:
            found = arrived()
            self.job.collective.check()
            return _finite(Ensemble.from_grown(base, found, lengths, self._features))

        return ensemble


def _finite(ensemble: Ensemble) -> Ensemble:
    if not np.isfinite(ensemble.nodes["value"]).all():
        raise OverflowError(
            "Training diverged: a leaf's value is not finite. Lower learning_rate, raise "
            "reg_lambda, or rescale the target and the weights. A custom objective must give "
            "finite values."
        )
    return ensemble
