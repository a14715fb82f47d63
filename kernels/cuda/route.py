from typing import Any

from tallywood.kernels.cuda.launch import C_TYPES, attribute, ceil_div, kernel, sweep
from tallywood.kernels.records import Array, Lists, Step

_THREADS = 512
_RULE_BYTES = 44
_STAGED_BYTES = 32 * 1024
_BLOCKS = 3  # on one processor; a fourth leaves too few registers


def _kernel(name: str, at: Array | None) -> Any:
    blocks = min(_BLOCKS, attribute("MaxThreadsPerMultiProcessor") // _THREADS)
    node_id = C_TYPES["B" if at is None else at.dtype.char]
    return kernel("route", name, ID=node_id, ROUTE_BLOCKS=blocks)


def route(
    columns: Array, low: Array, nodes: Array, step: Step, at: Array, spans: Array, lists: Lists
) -> None:
    rows, pairs = len(at), len(step.pairs)
    sweep(
        _kernel("route", at),
        ceil_div(rows, 8 * _THREADS),
        _THREADS,
        *(columns, *columns.strides, rows, low, nodes, step.first_parent, step.pair_of),
        *(len(step.pair_of), step.pairs, pairs, step.first_child, at, spans, *lists),
        shared=pairs * _RULE_BYTES,
    )


def add_leaves(columns: Array, nodes: Array, at: Array | None, margin: Array) -> None:
    rows, staged = len(margin), nodes.nbytes <= _STAGED_BYTES
    arguments = columns, *columns.strides, rows, nodes, len(nodes) * staged, at, margin
    tiles = ceil_div(rows, 4 * _THREADS)
    sweep(_kernel("add_leaves", at), tiles, _THREADS, *arguments, shared=nodes.nbytes * staged)
