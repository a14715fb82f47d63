"""Gradient-boosted trees, with the parameters of XGBoost's scikit-learn classes."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from tallywood import losses
from tallywood.cluster.team import current_team
from tallywood.data.binned import training_table, validation_table
from tallywood.data.dataset import Dataset
from tallywood.data.schema import Schema
from tallywood.estimators.base import Classifier, Regressor
from tallywood.estimators.trees import TreeEstimator
from tallywood.io.model_file import Contents
from tallywood.kernels.records import Penalties
from tallywood.metrics import metric_names
from tallywood.progress import Update, progress_bar
from tallywood.trees.boosting import BoostingSettings, best_round
from tallywood.trees.grower import TreeSettings
from tallywood.trees.growth import UNLIMITED
from tallywood.trees.model import TreeModel
from tallywood.trees.training import Training

_SOFTMAX = ("softmax", "multi:softprob", "multi:softmax")


@dataclass(kw_only=True, repr=False, eq=False)
class _Boosting(TreeEstimator):
    _objectives: ClassVar[tuple[str, ...]]

    n_estimators: int = 100
    max_depth: int = 6
    max_leaves: int = 0
    grow_policy: str = "depthwise"
    learning_rate: float = 0.1
    max_bin: int = 256
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float = 1.0
    min_child_samples: int = 0
    max_delta_step: float | None = None
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float = 1.0
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    objective: Any = None
    base_score: float | None = None
    eval_metric: Any = None
    early_stopping_rounds: int | None = None
    missing: float = np.nan
    enable_categorical: bool = True
    tree_method: str = "hist"
    random_state: int | None = 0
    device: str | None = "auto"
    n_jobs: int | None = None
    verbosity: int | None = None

    def _loss(self, classes: int) -> losses.Loss:
        raise NotImplementedError

    def _checked(self, classes: int) -> BoostingSettings:
        if self.tree_method not in (None, "auto", "hist"):
            raise ValueError(f"tree_method must be 'hist', not {self.tree_method!r}")
        if self.objective is not None and self.objective not in self._objectives:
            raise ValueError(
                f"objective must be one of {', '.join(self._objectives)}, not {self.objective!r}"
            )
        if self.missing is not None and not isinstance(self.missing, Real):
            raise ValueError(f"missing must be a number, not {self.missing!r}")
        self._number("random_state", 0, 0, whole=True)
        penalties = Penalties(
            reg_lambda=self._number("reg_lambda", 1.0, 0),
            reg_alpha=self._number("reg_alpha", 0.0, 0),
            gamma=self._number("gamma", 0.0, 0),
            min_child_weight=self._number("min_child_weight", 1.0, 0),
            learning_rate=self._number("learning_rate", 0.1, 0),
        )
        depth = min(self._number("max_depth", 6, 0, whole=True) or UNLIMITED, UNLIMITED)
        loss = self._loss(classes)
        scores = (1e-15, 1 - 1e-15) if self.is_classifier else (-1e150, 1e150)
        return BoostingSettings(
            loss=loss,
            tree=TreeSettings(depth, penalties),
            rounds=self._number("n_estimators", 100, 1, whole=True),
            base_score=self._number("base_score", None, *scores),
            metrics=metric_names(self.eval_metric, loss.default_metric, classes=self.is_classifier),
            patience=self._number("early_stopping_rounds", None, 0, whole=True),
        )

    def _validation_sets(self, eval_set: Any, weights: Any) -> list[Dataset]:
        single = isinstance(eval_set, Dataset) or (
            isinstance(eval_set, tuple)
            and eval_set
            and not isinstance(eval_set[0], tuple | Dataset)
        )
        entries = [eval_set] if single else list(eval_set or ())
        weights = [None] * len(entries) if weights is None else list(weights)
        pairs = [(entry, None) if isinstance(entry, Dataset) else entry for entry in entries]
        if any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in pairs):
            raise ValueError("eval_set must be a list of (X, y) pairs or Datasets")
        if len(weights) != len(pairs):
            raise ValueError("sample_weight_eval_set needs one entry for each entry of eval_set")
        if self.early_stopping_rounds and not pairs:
            raise ValueError("early_stopping_rounds needs an eval_set")
        return [self._dataset(X, y, w) for (X, y), w in zip(pairs, weights, strict=True)]

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        sample_weight_eval_set: Any = None,
        verbose: bool | int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Trains on the current Dask client's workers if there is one, or else in this process.

        `X` is a Dataset or anything that one takes; `y` and `sample_weight` may name its columns.
        `verbose=n` prints the metrics of every n-th round; False hides the progress bar too.
        `checkpoint` is a folder to save progress in, and to resume from.
        """
        self._checked(classes=2)  # before any data is read
        max_bin, name = self._number("max_bin", 256, 2, 256, whole=True), type(self).__name__
        data = self._dataset(X, y, sample_weight)
        held_out = self._validation_sets(eval_set, sample_weight_eval_set)
        saver = self._checkpoint(checkpoint)
        team, verify = current_team(self.device, self._threads()), saver is not None
        missing = math.nan if self.missing is None else float(self.missing)
        binning, table = training_table(
            data, team, max_bin=max_bin, missing=missing, classes=self.is_classifier, verify=verify
        )
        self._refuse_categories(binning.schema)
        tables = [
            table,
            *(validation_table(v, team, binning, name, verify=verify) for v in held_out),
        ]
        settings = self._checked(len(binning.schema.classes or ()))
        show = verbose is None and self.verbosity != 0
        with progress_bar("Boosting", settings.rounds, show=show) as update:
            watch = _watcher(settings.metrics, int(verbose or 0), update)
            ensemble, history = Training(settings, binning, tables, team, saver, watch).trees()
        if settings.patience:
            ensemble = ensemble.first_rounds(best_round(history, settings) + 1)
        self._adopt(TreeModel(binning, ensemble))
        self._metrics, self._history = settings.metrics, history
        self._stopped_early = bool(settings.patience)
        return self

    def _refuse_categories(self, schema: Schema) -> None:
        found = [at for at, labels in enumerate(schema.categories) if labels is not None]
        if found and self.enable_categorical is False:
            column = found[0] if schema.names is None else schema.names[found[0]]
            raise ValueError(f"Column {column!r} is categorical, but enable_categorical is False")

    def evals_result(self) -> dict[str, dict[str, list[float]]]:
        """Each validation set's metrics after every round that was trained."""
        check_is_fitted(self)
        return {
            f"validation_{at}": dict(zip(self._metrics, scores.tolist(), strict=True))
            for at, scores in enumerate(self._history.transpose(1, 2, 0))
        }

    @property
    def evals_result_(self) -> dict[str, dict[str, list[float]]]:
        return self.evals_result()

    @property
    def best_iteration(self) -> int:
        """The best round, counted from 0. The model ends with it."""
        check_is_fitted(self)
        if not self._stopped_early:
            raise AttributeError("best_iteration is only defined with early_stopping_rounds")
        return self.model_.ensemble.rounds - 1

    @property
    def best_score(self) -> float:
        best = self.best_iteration
        return float(self._history[best, -1, -1])

    def _to_contents(self) -> Contents:
        header, arrays = super()._to_contents()
        training = {"metrics": self._metrics, "stopped_early": self._stopped_early}
        return Contents({**header, **training}, {**arrays, "history": self._history})

    def _restore(self, contents: Contents) -> None:
        self._metrics, self._history = tuple(contents.header["metrics"]), contents.arrays["history"]
        self._stopped_early = contents.header["stopped_early"]
        super()._restore(contents)


def _watcher(
    metrics: Sequence[str], every: int, update: Update
) -> Callable[[int, np.ndarray], None]:
    def watch(done: int, history: np.ndarray) -> None:
        update(done, f"{metrics[-1]} {history[-1, -1, -1]:.5g}" if history.size else "")
        for number, scores in enumerate(
            history if every and history.size else (), done - len(history)
        ):
            if number % every == 0:
                named = (
                    f"validation_{at}-{metrics[m]}:{v:.5f}" for (at, m), v in np.ndenumerate(scores)
                )
                print(f"[{number}]", *named, sep="\t")

    return watch


class BoostingClassifier(Classifier, _Boosting):
    """Boosted trees for two or more classes, with labels of any type."""

    _objectives = ("logistic", "log_loss", "binary:logistic", *_SOFTMAX)

    def _loss(self, classes: int) -> losses.Loss:
        several = classes > 2 or self.objective in _SOFTMAX
        return losses.softmax(classes) if several else losses.LOGISTIC


class BoostingRegressor(Regressor, _Boosting):
    """Boosted trees for a numeric target, by squared error."""

    _objectives = ("squared_error", "reg:squarederror")

    def _loss(self, classes: int) -> losses.Loss:
        return losses.SQUARED_ERROR
