"""SHAP values and leaf numbers of a tree model. `kernels.tours` describes the method."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tallywood.data.blocks import Block, Reading
from tallywood.device import Device
from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import Array
from tallywood.kernels.tours import CERTAIN, MAX_PATH_FEATURES, POINTS, Tours
from tallywood.trees.description import node_values
from tallywood.trees.model import TreeModel

_CELLS_AT_ONCE = 2**24  # of integer sums; at three or more a row, the rows fit one CUDA grid
_SUM_BITS = 57  # no step is worth more than 32 times its tree's largest leaf


@kernel
def _conditions(
    nodes: Array, mask_of: Array, masks: Array, bins: Array, tours: Tours, reach: Array
) -> int:
    """Fills the tours' conditions and steps, and each node's share of its root's cover.

    Returns the most features on any path.
    """
    allowed, shares, splits, steps = tours.allowed, tours.shares, tours.splits, tours.steps
    parent, distinct = np.empty(len(nodes), np.int32), np.zeros(len(nodes), np.int32)
    length, first = np.zeros(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for at in range(len(nodes) - 1, -1, -1):
        if splits[at, 0] >= 0:
            length[at] = 3 + length[splits[at, 1]] + length[splits[at, 1] + 1]
    most = 0
    for tree in range(len(tours.roots) - 1):
        root = tours.roots[tree]
        first[root] = tours.starts[tree]
        for at in range(root, tours.roots[tree + 1]):
            node, feature, left = nodes[at], splits[at, 0], splits[at, 1]
            if feature < 0:
                most = max(most, distinct[at])
                continue
            old = at  # the condition that the path has put on this feature so far
            while old != root and splits[parent[old], 0] != feature:
                old = parent[old]
            last = bins[feature] - 1
            for word in range(8):
                if mask_of[at] >= 0:
                    going = int(np.int64(masks[mask_of[at], word]))
                else:
                    going = (1 << min(max(node.bin + 1 - 32 * word, 0), 32)) - 1
                    going |= np.int64(node.missing_left and last >> 5 == word) << (last & 31)
                allowed[left, word] = allowed[old, word] & going
                allowed[left + 1, word] = allowed[old, word] & ~going
            cover, step = nodes[left].cover + nodes[left + 1].cover, first[at]
            for child in range(left, left + 2):
                share = max(nodes[child].cover / cover, 2.0**-63) if cover > 0 else 0.5
                shares[child], reach[child] = shares[old] * share, reach[at] * share
                parent[child], distinct[child] = at, distinct[at] + (old == root)
                steps[step, 0], steps[step, 2] = feature, child
                steps[step, 1] = old if child == left else left
                first[child], step = step + 1, step + 1 + length[child]
            steps[step, 0], steps[step, 1], steps[step, 2] = feature, left + 1, old
    return most


class _Plan(NamedTuple):
    tours: Tours
    unit: float  # of the kernels' integer sums
    bias: Array  # float64[outputs]
    path_features: int


def _quadrature(path_features: int) -> np.ndarray:
    """n points integrate the polynomials of 2n features exactly."""
    laps = max(1, math.ceil(min(path_features, MAX_PATH_FEATURES) / (2 * POINTS)))
    places, weights = np.polynomial.legendre.leggauss(laps * POINTS)
    return np.column_stack([places + 1, weights]).reshape(laps, POINTS, 2) / 2


def _make_plan(model: TreeModel, device: Device) -> _Plan:
    ensemble = model.ensemble
    nodes, roots = ensemble.nodes, ensemble.roots
    left = np.repeat(roots[:-1], ensemble.sizes) + nodes["left"]
    starts = np.concatenate([[0], np.cumsum(ensemble.sizes // 2 * 3)])
    values = np.where(nodes["feature"][:, None] < 0, node_values(ensemble), 0.0)
    largest = np.maximum.reduceat(abs(values).max(axis=1), roots[:-1]).sum()
    unit = math.ldexp(1.0, max(math.frexp(largest)[1] - _SUM_BITS, -1074))
    tours = Tours(
        allowed=np.full((len(nodes), 8), 0xFFFFFFFF, np.uint32),
        shares=np.ones(len(nodes)),
        splits=np.column_stack([nodes["feature"], left]).astype(np.int32),
        roots=roots,
        steps=np.empty((starts[-1], 3), np.int32),
        starts=starts,
        values=values / unit / CERTAIN,
        points=_quadrature(0),
    )
    reach = np.ones(len(nodes))
    most = _conditions(nodes, ensemble.mask_of, ensemble.masks, model.binning.bins, tours, reach)
    means = np.add.reduceat(values * reach[:, None], roots[:-1])
    bias = ensemble.base + means.reshape(-1, model.outputs).sum(axis=0)
    tours = Tours(*map(device.upload, tours._replace(points=_quadrature(most))))
    return _Plan(tours, unit, device.upload(bias), most)


_PLANS: WeakKeyDictionary[TreeModel, dict[str, _Plan]] = WeakKeyDictionary()


def _plan(model: TreeModel, device: Device) -> _Plan:
    plans = _PLANS.setdefault(model, {})
    if device.name not in plans:
        plans[device.name] = _make_plan(model, device)
    return plans[device.name]


def shap_values(model: TreeModel, block: Block, reading: Reading, device: Device) -> Array:
    """float64[rows, outputs, features + 1], the bias last."""
    plan, width, xp = _plan(model, device), model.schema.width, device.xp
    if plan.path_features > MAX_PATH_FEATURES:
        raise ValueError(
            f"A path in this model splits on {plan.path_features} different features; explain "
            f"takes at most {MAX_PATH_FEATURES}. Fit with max_depth={MAX_PATH_FEATURES} or less."
        )
    codes = model._binner.codes(block, reading, device)
    values = xp.empty((block.rows, model.outputs, width + 1))
    values[:, :, width] = plan.bias
    step = max(_CELLS_AT_ONCE // (model.outputs * (width + 2)), 1)
    for start in range(0, block.rows, step):
        columns = xp.ascontiguousarray(codes[start : start + step, :width].T)
        sums = device.primitives("shap").shap_sums(columns, plan.tours, model.outputs)
        values[start : start + step, :, :width] = sums.transpose(2, 0, 1) * plan.unit
    return values


def leaf_numbers(model: TreeModel, block: Block, reading: Reading, device: Device) -> Array:
    """int32[rows, trees]."""
    codes = model._binner.codes(block, reading, device)
    return device.primitives("shap").leaves(codes, _plan(model, device).tours)
