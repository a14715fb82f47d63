"""Where arrays live and kernels run. The rest of the pipeline sees only `Device`."""

import re
from functools import cache

from tallywood.device.cpu import Device, is_on_gpu, to_host

__all__ = ["Device", "gpu_count", "is_on_gpu", "parse_device", "resolve_device", "to_host"]


@cache
def gpu_count() -> int:
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return 0


def parse_device(name: object) -> tuple[str, int | None]:
    found = re.fullmatch(r"(auto|cpu)|(?:cuda|gpu)(?::(\d+))?", str(name or "auto"))
    if not found:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    return found[1] or "cuda", None if found[2] is None else int(found[2])


def resolve_device(name: str | None, threads: int) -> Device:
    """The named device of this process."""
    kind, card = parse_device(name)
    if kind == "cpu" or (kind == "auto" and not gpu_count()):
        return Device(threads)
    if (card or 0) >= gpu_count():
        raise RuntimeError(
            f"device={name!r}, but {gpu_count() or 'no'} usable CUDA GPUs were found. Check the "
            "driver and the cuda13 (or cuda12) extra, or pass device='cpu'."
        )
    from tallywood.device.gpu import Gpu

    return Gpu(threads, card)
