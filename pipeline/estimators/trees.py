"""What boosting and forests share as estimators."""

import os
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from tallywood.checkpoint import Checkpoint
from tallywood.cluster.team import current_team
from tallywood.estimators.base import MACHINE_SETTINGS
from tallywood.estimators.serving import TreeServing
from tallywood.io.model_file import Contents
from tallywood.metrics import metric_names
from tallywood.trees.evaluation import evaluate
from tallywood.trees.model import TreeModel


class TreeEstimator(TreeServing):
    _metrics: tuple[str, ...]  # what `evaluate` measures by default

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checkpoint(self, folder: str | os.PathLike[str] | None) -> Checkpoint | None:
        if folder is None:
            return None
        shaping = {k: v for k, v in self._settings().items() if k not in MACHINE_SETTINGS}
        return Checkpoint(folder, {"estimator": type(self).__name__, **shaping})

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, metrics: Any = None
    ) -> dict[str, float]:
        check_is_fitted(self)
        names = metric_names(metrics or self._metrics, "", classes=self.is_classifier)
        data, team = self._dataset(X, y, sample_weight), current_team(self.device, self._threads())
        return evaluate(self.model_, data, names, team, type(self).__name__)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the total gain."""
        check_is_fitted(self)
        return self.model_.importances()

    def _restore(self, contents: Contents) -> None:
        self._adopt(TreeModel.from_contents(contents))
