from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array, Trees

_THREADS = 256
_STAGED_ROW_BYTES = 128


def predict(codes: Array, trees: Trees, margins: Array) -> None:
    rows, width = codes.shape
    staged = int(width <= _STAGED_ROW_BYTES)
    function = kernel("predict", "predict", STAGED=staged, CATEGORIES=int(len(trees.masks) > 0))
    grid, shared = (ceil_div(rows, _THREADS), len(margins)), staged * width * _THREADS
    launch(function, grid, _THREADS, codes, width // 4, rows, *trees, margins, shared=shared)
