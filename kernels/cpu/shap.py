"""Exact TreeSHAP values of binned rows. `kernels.tours` describes the method."""

import numpy as np

from tallywood.kernels.cpu.threads import kernel, spread
from tallywood.kernels.records import Array
from tallywood.kernels.tours import CERTAIN, POINTS, Tours

_TILE = 256  # rows that tour a tree abreast


@kernel
def _meets(allowed: Array, node: int, code: int) -> bool:
    return bool((allowed[node, np.uint64(code >> 5)] >> (code & 31)) & 1)


@kernel
def _lap(
    tours: Tours, tree: int, column: int, points: Array, codes: Array, first: int, sums: Array
) -> None:
    """`sums` is int64[features, rows], for the rows of `codes` from `first` on."""
    rows, allowed = sums.shape[1], tours.allowed
    chance, total = np.full((POINTS, _TILE), CERTAIN), np.zeros((POINTS, _TILE))
    was_in, is_in, credit = np.empty(_TILE, np.bool_), np.empty(_TILE, np.bool_), np.zeros(_TILE)
    for step in range(tours.starts[tree], tours.starts[tree + 1]):
        feature, old, new = tours.steps[step, 0], tours.steps[step, 1], tours.steps[step, 2]
        old_share, new_share, value = (
            tours.shares[old],
            tours.shares[new],
            tours.values[new, column],
        )
        for row in range(rows):
            code = codes[np.uint64(feature), np.uint64(first + row)]
            was_in[row], is_in[row] = _meets(allowed, old, code), _meets(allowed, new, code)
        for point in range(POINTS):
            t, weight = points[point, 0], points[point, 1]
            old_out, new_out = old_share * (1.0 - t), new_share * (1.0 - t)
            undo_in, undo_out, new_in = 1.0 / (old_out + t), 1.0 / old_out, new_out + t
            old_slope = weight * (1.0 - old_share) * undo_in
            new_slope = weight * (1.0 - new_share) * (1.0 / new_in)
            out_slope = -weight / (1.0 - t)
            for row in range(rows):
                before, after = was_in[row], is_in[row]
                slope = (old_slope if before else out_slope) - (new_slope if after else out_slope)
                credit[row] += slope * total[point, row]
                ratio = (undo_in if before else undo_out) * (new_in if after else new_out)
                chance[point, row] *= ratio
                total[point, row] += value * chance[point, row]
        for row in range(rows):
            sums[np.uint64(feature), row] += np.int64(credit[row])
            credit[row] = 0.0


@kernel
def _shap(start: int, stop: int, codes: Array, tours: Tours, sums: Array) -> None:
    outputs, columns = len(sums), tours.values.shape[1]
    for tile in range(start, stop, _TILE):
        rows = min(_TILE, stop - tile)
        own = np.zeros((outputs, len(codes), rows), np.int64)
        for tree in range(len(tours.starts) - 1):
            for column in range(columns):
                output = (tree * columns + column) % outputs
                for lap in range(len(tours.points)):
                    _lap(tours, tree, column, tours.points[lap], codes, tile, own[output])
        for output in range(outputs):
            for feature in range(len(codes)):
                for row in range(rows):
                    sums[output, feature, tile + row] = own[output, feature, row]


def shap_sums(codes: Array, tours: Tours, outputs: int) -> Array:
    """From uint8[features, rows], the SHAP values as int64[outputs, features, rows]."""
    sums = np.empty((outputs, *codes.shape), np.int64)
    cost = 4 * len(tours.steps) * len(tours.points) * tours.values.shape[1]
    spread(_shap, codes.shape[1], cost, codes, tours, sums)
    return sums
