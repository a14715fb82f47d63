from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array, Trees

_THREADS = 256
_STAGED_ROW_BYTES = 128


def predict(codes: Array, trees: Trees, margins: Array) -> None:
    rows, width = codes.shape
    staged = int(width <= _STAGED_ROW_BYTES)
    categories, values = int(len(trees.masks) > 0), trees.values.shape[1]
    function = kernel(
        "predict", "predict", STAGED=staged, CATEGORIES=categories, SHARES=int(values > 1)
    )
    grid, shared = (ceil_div(rows, _THREADS), len(trees.starts) - 1), staged * width * _THREADS
    arguments = codes, width // 4, rows, *trees, values, margins
    launch(function, grid, _THREADS, *arguments, shared=shared)
