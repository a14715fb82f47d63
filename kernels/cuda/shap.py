import cupy as cp

from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array
from tallywood.kernels.tours import CERTAIN, POINTS, Tours

_THREADS = 256


def shap_sums(codes: Array, tours: Tours, outputs: int) -> Array:
    sums = cp.zeros((outputs, *codes.shape), cp.int64)
    trees, laps, columns = len(tours.starts) - 1, len(tours.points), tours.values.shape[1]
    # Blocks that run together share their rows, whose sums then stay in the L2 cache.
    grid = trees * columns * laps, ceil_div(codes.shape[1], _THREADS)
    tables = tours.allowed, tours.shares, tours.steps, tours.starts, tours.values, tours.points
    arguments = codes, *codes.shape, *tables, laps, columns, outputs, CERTAIN, sums
    launch(kernel("shap", "shap_sums", POINTS=POINTS), grid, _THREADS, *arguments)
    return sums
