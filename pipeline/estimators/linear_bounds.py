"""Reads the ways in which users bound a linear model's coefficients."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from tallywood.data.raw import Design
from tallywood.device import to_host

_FORMS = (
    "bounds must be (lower, upper), each a number, None, an array by position or a dict by column "
    "name; or a list or dict with a tuple (low, high) for each column"
)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray) and np.iterable(value) and len(value) == 2


def _floats(values: Any, open_end: float) -> np.ndarray:
    """None stands for no bound."""
    try:
        given = to_host(values)
        if given.dtype.kind not in "iufO":
            raise TypeError
        floats = np.where(np.equal(given, np.array(None)), open_end, given).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_FORMS}; not {values!r}") from error
    if np.isnan(floats).any():
        raise ValueError("bounds contains NaN. Use None or infinity for no bound.")
    return floats


def _side(given: Any, open_end: float) -> np.ndarray | dict[str, np.ndarray]:
    if isinstance(given, Mapping | pd.Series):
        return {str(name): _floats(value, open_end) for name, value in given.items()}
    return _floats(given, open_end)


def bound_sides(bounds: Any) -> list[np.ndarray | dict[str, np.ndarray]]:
    """The lower and the upper bounds, as far as they can be checked without the data."""
    if bounds is None:
        bounds = None, None
    elif isinstance(bounds, Mapping) and all(map(_is_pair, bounds.values())):
        bounds = [{name: pair[end] for name, pair in bounds.items()} for end in (0, 1)]
    elif isinstance(bounds, list) and all(isinstance(p, tuple) and _is_pair(p) for p in bounds):
        bounds = [[pair[end] for pair in bounds] for end in (0, 1)]
    elif hasattr(bounds, "lb"):  # SciPy's Bounds
        bounds = np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    if not _is_pair(bounds):
        raise ValueError(f"{_FORMS}; not {bounds!r}")
    return [_side(bounds[0], -np.inf), _side(bounds[1], np.inf)]


def _by_name(given: Mapping[str, np.ndarray], design: Design, out: np.ndarray) -> None:
    """A categorical column's name bounds all its levels, and `column=level` overrides that."""
    columns = {name: at for at, name in enumerate(design.column_names())}
    positions = {str(at): at for at in columns.values()}
    levels = dict(zip(design.shown_names(), design.shown.tolist(), strict=True))
    columns = positions | columns
    for name in sorted(given, key=lambda name: name not in columns):
        if name not in columns and name not in levels:
            near = get_close_matches(name, [*design.column_names(), *levels][:10_000], 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"bounds names {name!r}, which is not a column of the data.{hint}")
        if given[name].shape not in ((), (len(out),)):
            raise ValueError(f"The bound on {name!r} must be one number, or one for each class")
        places = design.feature_of == columns[name] if name in columns else [levels[name]]
        out[:, places] = given[name].reshape(-1, 1)


def _by_position(given: np.ndarray, design: Design, out: np.ndarray) -> None:
    fitting = {design.schema.width, design.width}
    if given.ndim == 0:
        out[:] = given
    elif given.shape[-1] not in fitting or given.shape[:-1] not in ((), (1,), (len(out),)):
        raise ValueError(
            f"bounds has shape {given.shape}, but the data has {design.schema.width} columns, and "
            f"the coefficients have shape {out.shape}"
        )
    elif given.shape[-1] == design.schema.width:
        out[:] = given[..., design.feature_of]
    else:
        out[:, design.shown] = given


def coefficient_bounds(bounds: Any, design: Design, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Each is float64[outputs, design.width]."""
    lower, upper = (np.full((outputs, design.width), end) for end in (-np.inf, np.inf))
    for given, out in zip(bound_sides(bounds), (lower, upper), strict=True):
        if isinstance(given, dict):
            _by_name(given, design, out)
        else:
            _by_position(given, design, out)
    empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
    if empty.any():
        index, output = np.argwhere(empty[:, design.shown].T)[0]
        at = output, design.shown[index]
        raise ValueError(
            f"bounds leaves no value for coefficient {index} ({design.shown_names()[index]!r}): "
            f"its lower bound is {lower[at]:g} and its upper bound {upper[at]:g}"
        )
    return lower, upper
