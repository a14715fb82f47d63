"""Boosted trees, random forests and bounded linear models on tables of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tallywood.data.dataset import Dataset as Dataset
    from tallywood.estimators.boosting import BoostingClassifier as BoostingClassifier
    from tallywood.estimators.boosting import BoostingRegressor as BoostingRegressor
    from tallywood.estimators.saving import load as load

# Names load on first use, so that a worker imports only what its tasks need.
_HOMES = {
    "BoostingClassifier": "estimators.boosting",
    "BoostingRegressor": "estimators.boosting",
    "Dataset": "data.dataset",
    "load": "estimators.saving",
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
