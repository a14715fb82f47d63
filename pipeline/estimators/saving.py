"""Opens model files."""

import os
from typing import Any

import tallywood
from tallywood.device import gpu_count, parse_device
from tallywood.estimators.base import Estimator
from tallywood.io import model_file


def load(path: str | os.PathLike[str]) -> Any:
    """The fitted estimator that `save` wrote. No code in the file is run."""
    contents = model_file.read(path)
    if "checkpoint" in contents.header:
        raise ValueError(f"{path} is a checkpoint: pass its folder to fit(..., checkpoint=)")
    try:
        name = contents.header["estimator"]
        kind = getattr(tallywood, name) if name in tallywood.__all__ else None
        if not (isinstance(kind, type) and issubclass(kind, Estimator)):
            raise ValueError(f"it holds a {name}, which this release does not know")
        estimator = kind(**contents.header["settings"])
        device, card = parse_device(estimator.device)
        if device == "cuda" and (card or 0) >= gpu_count():  # it was trained on another machine
            estimator.device = "auto"
        estimator._restore(contents)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise model_file.damaged(path, error) from error
    return estimator
