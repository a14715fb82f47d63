"""Prediction for pages whose codes must first be expanded to a byte each."""

from collections.abc import Callable

from tallywood.device import Device
from tallywood.kernels.records import Array, Trees


def predict_expanded(
    expand: Callable[[slice], Array], step: int, trees: Trees, margins: Array, device: Device
) -> None:
    """The `predict` primitive, on the dense codes of `step` rows at a time."""
    for start in range(0, margins.shape[1], step):
        span = slice(start, start + step)
        part = device.xp.ascontiguousarray(margins[:, span])
        device.kernels.predict(expand(span), trees, part)
        margins[:, span] = part
