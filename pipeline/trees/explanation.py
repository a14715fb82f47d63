"""SHAP values and leaf numbers of a tree model. `kernels.tours` describes the method."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tallywood.data.blocks import Block, Reading, require_margins
from tallywood.data.sparse_codes import dense_codes, predict_codes
from tallywood.device import Device
from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import Array
from tallywood.kernels.tours import CERTAIN, MAX_PATH_FEATURES, POINTS, Tours
from tallywood.trees.description import addends
from tallywood.trees.model import TreeModel

_CELLS_AT_ONCE = 2**24  # of integer sums; at three or more a row, the rows fit one CUDA grid
_TREES_AT_ONCE = 16  # whose leaf numbers are held as float64
_SUM_BITS = 57  # no step is worth more than 32 times its tree's largest leaf


@kernel
def _conditions(
    trees: tuple[Array, Array, Array, Array], bins: Array, tours: Tours, reach: Array
) -> int:
    """Fills the tours' conditions and steps, and each node's share of its root's cover.

    Returns the most features on any path.
    """
    nodes, roots, mask_of, masks = trees
    allowed, shares, steps = tours.allowed, tours.shares, tours.steps
    parent, distinct = np.empty(len(nodes), np.int32), np.zeros(len(nodes), np.int32)
    length, first = np.zeros(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    most = 0
    for tree in range(len(roots) - 1):
        root = roots[tree]
        for at in range(roots[tree + 1] - 1, root, -1):
            if nodes[at].feature >= 0:
                left = root + nodes[at].left
                length[at] = 3 + length[left] + length[left + 1]
        first[root] = tours.starts[tree]
        for at in range(root, roots[tree + 1]):
            node = nodes[at]
            feature, left = node.feature, root + node.left
            if feature < 0:
                most = max(most, distinct[at])
                continue
            old = at  # the condition that the path has put on this feature so far
            while old != root and nodes[parent[old]].feature != feature:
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
    starts = np.concatenate([[0], np.cumsum(ensemble.sizes // 2 * 3)])
    values = np.where(nodes["feature"][:, None] < 0, addends(ensemble), 0.0)
    largest = np.maximum.reduceat(abs(values).max(axis=1), roots[:-1]).sum()
    unit = math.ldexp(1.0, max(math.frexp(largest)[1] - _SUM_BITS, -1074))
    tours = Tours(
        allowed=np.full((len(nodes), 8), 0xFFFFFFFF, np.uint32),
        shares=np.ones(len(nodes)),
        steps=np.empty((starts[-1], 3), np.int32),
        starts=starts,
        values=values / unit / CERTAIN,
        points=_quadrature(0),
    )
    reach = np.ones(len(nodes))
    trees = nodes, roots, ensemble.mask_of, ensemble.masks
    most = _conditions(trees, model.binning.bins, tours, reach)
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
    codes = model.codes(block, reading, device)
    values = xp.empty((block.rows, model.outputs, width + 1))
    values[:, :, width] = plan.bias
    if block.base_margin is not None:
        require_margins(block.base_margin, model.outputs)
        values[:, :, width] += block.base_margin
    step = max(_CELLS_AT_ONCE // (model.outputs * (width + 2)), 1)
    for start in range(0, block.rows, step):
        rows = dense_codes(codes, slice(start, start + step), device)
        columns = xp.ascontiguousarray(rows[:, :width].T)
        sums = device.primitives("shap").shap_sums(columns, plan.tours, model.outputs)
        values[start : start + step, :, :width] = sums.transpose(2, 0, 1) * plan.unit
    return values


def leaf_numbers(model: TreeModel, block: Block, reading: Reading, device: Device) -> Array:
    """int32[rows, trees]: the prediction of each tree alone, with numbers in place of values."""
    xp, packed, codes = device.xp, model.packed(device), model.codes(block, reading, device)
    numbered = packed._replace(values=xp.arange(len(packed.values), dtype=np.float64)[:, None])
    roots = packed.roots[xp.argsort(packed.roots[:, 0])]
    found = xp.empty((block.rows, len(roots)), np.int32)
    for first in range(0, len(roots), _TREES_AT_ONCE):
        own = roots[first : first + _TREES_AT_ONCE]
        trees = numbered._replace(roots=own, starts=xp.arange(len(own) + 1, dtype=np.int32))
        reached = xp.zeros((len(own), block.rows))
        predict_codes(codes, trees, reached, device)
        found[:, first : first + len(own)] = (reached - own[:, :1]).T
    return found
