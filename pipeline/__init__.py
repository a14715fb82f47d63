"""Boosted trees, random forests and bounded linear models on tables of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tallywood.data.dataset import Dataset as Dataset
    from tallywood.estimators.boosting import BoostingClassifier as BoostingClassifier
    from tallywood.estimators.boosting import BoostingRanker as BoostingRanker
    from tallywood.estimators.boosting import BoostingRegressor as BoostingRegressor
    from tallywood.estimators.forest import ForestClassifier as ForestClassifier
    from tallywood.estimators.forest import ForestRegressor as ForestRegressor
    from tallywood.estimators.linear import GLMRegressor as GLMRegressor
    from tallywood.estimators.linear import LogisticRegression as LogisticRegression
    from tallywood.estimators.saving import load as load
    from tallywood.estimators.selection import cross_validate as cross_validate
    from tallywood.estimators.selection import grid_search as grid_search
    from tallywood.optimize.lbfgsb import minimize as minimize

# Names load on first use, so that a worker imports only what its tasks need.
_HOMES = {
    "BoostingClassifier": "estimators.boosting",
    "BoostingRanker": "estimators.boosting",
    "BoostingRegressor": "estimators.boosting",
    "Dataset": "data.dataset",
    "ForestClassifier": "estimators.forest",
    "ForestRegressor": "estimators.forest",
    "GLMRegressor": "estimators.linear",
    "LogisticRegression": "estimators.linear",
    "cross_validate": "estimators.selection",
    "grid_search": "estimators.selection",
    "load": "estimators.saving",
    "minimize": "optimize.lbfgsb",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tallywood")
    if name not in _HOMES:
        raise AttributeError(f"module 'tallywood' has no attribute {name!r}")
    return getattr(import_module(f"tallywood.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
