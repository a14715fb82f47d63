from collections.abc import Sequence

import cupy as cp

from tallywood.kernels.cuda.launch import ceil_div, describe_columns, kernel, launch
from tallywood.kernels.records import Array, Edges, row_bytes


def bin_columns(groups: Sequence[Array], edges: Edges) -> Array:
    rows, features = len(groups[0]), len(edges.whole)
    codes = cp.empty((rows, row_bytes(features)), cp.uint8)
    words = codes.shape[1] // 8
    arguments = describe_columns(groups), features, rows, words, *edges, codes
    launch(kernel("binning", "bin_columns"), ceil_div(rows, 256) * words, 256, *arguments)
    return codes


def transpose_codes(codes: Array, columns: Array) -> None:
    rows, words = len(codes), codes.shape[1] // 8
    arguments = codes, len(columns), rows, words, columns
    launch(kernel("binning", "transpose_codes"), ceil_div(rows, 256) * words, 256, *arguments)
