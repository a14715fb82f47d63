from tallywood.kernels.cuda.launch import ceil_div, kernel, launch, sweep
from tallywood.kernels.objective_records import Selection
from tallywood.kernels.records import Array

_THREADS = 512


def count_digits(
    leaf: Array, margin: Array, target: Array, weight: Array | None, unit: float, at: Selection
) -> None:
    rows = leaf, margin, target, weight, unit, len(leaf)
    tiles = ceil_div(len(leaf), 8 * _THREADS)
    sweep(kernel("quantiles", "count_digits"), tiles, _THREADS, *rows, *at, len(at.counts))


def choose_digits(at: Selection, alpha: float, factor: float, nodes: Array) -> None:
    launch(kernel("quantiles", "choose_digits"), len(at.counts), 256, *at, alpha, factor, nodes)


def add_by_leaf(leaf: Array, nodes: Array, margin: Array) -> None:
    tiles = ceil_div(len(leaf), _THREADS)
    sweep(kernel("quantiles", "add_by_leaf"), tiles, _THREADS, leaf, len(leaf), nodes, margin)
