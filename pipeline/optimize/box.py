"""Bounds, in any of the accepted forms, as two checked vectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import Bounds

from tallywood.kernels.records import Array
from tallywood.optimize.arrays import Space, as_array

_FORMS = "a tuple (lower, upper), a scipy.optimize.Bounds, or a list of (low, high) pairs"


@dataclass(frozen=True)
class Box:
    lower: Array  # one element, or one for each variable
    upper: Array
    has_bounds: bool
    is_closed: bool  # every variable has both


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and not any(map(np.ndim, item))


def _lists_pairs(bounds: Any, size: int) -> bool:
    """Two items may be two variables' pairs, or the two ends. Their types have to say which."""
    if len(bounds) != 2:
        return True
    if isinstance(bounds, tuple) and not any(isinstance(item, tuple) for item in bounds):
        return False
    pairs = all(map(_is_pair, bounds))
    if pairs and (isinstance(bounds, list) or any(None in pair for pair in bounds)):
        return True
    if size != 2 or any(np.shape(item) != (2,) for item in bounds):
        return False
    raise ValueError(
        "With two variables these bounds are ambiguous. Pass a list of pairs, [(low0, high0), "
        "(low1, high1)], or a tuple of two lists or arrays, ([low0, low1], [high0, high1])"
    )


def _ends(bounds: Any, size: int) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if isinstance(bounds, Bounds):
        return bounds.lb, bounds.ub
    if getattr(bounds, "ndim", 0):
        bounds = as_array(bounds)
    elif not isinstance(bounds, Iterable):
        raise TypeError(f"bounds must be {_FORMS}, not {bounds!r}")
    elif not isinstance(bounds, tuple):
        bounds = list(bounds)
    if not _lists_pairs(bounds, size):
        return bounds[0], bounds[1]
    if len(bounds) != size:
        raise ValueError(
            f"bounds has {len(bounds)} items for {size} variables; it must be {_FORMS}"
        )
    if getattr(bounds, "shape", None) == (size, 2):
        return bounds[:, 0], bounds[:, 1]
    for index, pair in enumerate(bounds):
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"bounds[{index}] is not a pair; bounds must be {_FORMS}")
    return [pair[0] for pair in bounds], [pair[1] for pair in bounds]


def _vector(end: Any, name: str, absent: float, space: Space) -> Array:
    array = as_array(end)
    if array.dtype == object:
        array = np.where(np.equal(array, np.array(None)), absent, array).astype(float)
    array = space.place(array, f"The {name} bounds")
    if array.size != 1 and array.shape != (space.size,):
        try:
            array = space.xp.broadcast_to(array, space.shape)
        except ValueError:
            raise ValueError(
                f"The {name} bounds have shape {array.shape}, but x0 has {space.shape}"
            ) from None
    return space.xp.ascontiguousarray(array).ravel()


def _narrow(lower: Array, upper: Array, space: Space) -> tuple[Array, Array]:
    """The bounds in x's precision, rounded inwards unless that leaves nothing between them."""
    xp, ends = space.xp, []
    for end, is_outside, inwards in (lower, xp.less, np.inf), (upper, xp.greater, -np.inf):
        with np.errstate(over="ignore"):
            rounded = end.astype(space.dtype, copy=False)
        if rounded is not end and (outside := is_outside(rounded, end)).any():
            rounded = xp.where(outside, xp.nextafter(rounded, space.dtype.type(inwards)), rounded)
            tiny = np.finfo(space.dtype).tiny  # a GPU reads anything smaller as zero
            rounded[(abs(end) < tiny) & is_outside(0, end)] = np.copysign(tiny, inwards)
        ends.append(rounded)
    if (crossed := ends[0] > ends[1]).any():
        ends = [xp.where(crossed, lower.astype(space.dtype), end) for end in ends]
    return ends[0], ends[1]


def read_box(bounds: Any, space: Space) -> Box:
    xp = space.xp
    lower, upper = _ends(bounds, space.size)
    lower, upper = _vector(lower, "lower", -np.inf, space), _vector(upper, "upper", np.inf, space)
    valid = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
    if not valid.all():
        at = int(xp.argmin(valid))
        low, high = float(lower[at % len(lower)]), float(upper[at % len(upper)])
        raise ValueError(
            f"The bounds at index {space.index(at)} admit no value: lower is {low}, upper is {high}"
        )
    below, above = xp.isfinite(lower), xp.isfinite(upper)
    has_bounds, is_closed = bool(below.any() | above.any()), bool(below.all() & above.all())
    return Box(*_narrow(lower, upper, space), has_bounds, is_closed)
