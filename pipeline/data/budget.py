"""How much memory a worker may use."""

from dataclasses import dataclass
from functools import cache

import psutil
from dask.utils import format_bytes

from tallywood.cluster.worker import Placement, dask_worker
from tallywood.data.tiers import Tier, held_bytes
from tallywood.device import Device

MAX_PAGE_ROWS = 2**27
_MIN_PAGE_ROWS = 64


@cache
def _process_limit() -> int:
    from distributed.system import MEMORY_LIMIT  # the machine's, or the cgroup's

    return int(MEMORY_LIMIT)


def _free_host_bytes(neighbours: int, held: int) -> int:
    others = psutil.Process().memory_info().rss - held
    free = min(
        0.8 * psutil.virtual_memory().available, 0.8 * _process_limit() - others * neighbours
    )
    free = min(free / neighbours + held, 0.8 * _process_limit() / neighbours)
    worker = dask_worker()
    if limit := worker and worker.memory_manager.memory_limit:
        # Dask spills a worker's own data at 70% of its limit, and pauses it at 80%.
        free = min(free, max(0.65 * limit - others, 0.05 * limit))
    return int(max(free, 0))


@dataclass(frozen=True)
class Budget:
    """The bytes for each memory tier, counting those that Tallywood already holds there."""

    limits: dict[Tier, int]

    @classmethod
    def measure(cls, placement: Placement, device: Device) -> "Budget":
        resources = placement.resources.on_worker()
        held = held_bytes(device)
        free = _free_host_bytes(placement.neighbours, held[Tier.HOST])
        limits = {Tier.HOST: resources.host_bytes or free}
        if device.is_gpu:
            free = device.free_bytes() + held[Tier.DEVICE]
            free -= min(max(free // 32, 2**28), free // 2)  # for kernels, graphs and NCCL
            limits = {Tier.DEVICE: min(resources.device_bytes or free, free), **limits}
        return cls(limits)

    @property
    def near(self) -> Tier:
        """The tier in which kernels work."""
        return min(self.limits)

    @property
    def block_bytes(self) -> int:
        """The size of a raw block. Decoding one takes a few times as much."""
        return min(self.limits[self.near] // 16, 2**32 if self.near is Tier.DEVICE else 2**29)

    def page_rows(self, row_bytes: int) -> int:
        # A few pages are in transit at once: through the host from disk, and to the device.
        shares = {
            tier: limit // (32 if tier is self.near else 8) for tier, limit in self.limits.items()
        }
        tightest = min(shares, key=lambda tier: shares[tier])
        if shares[tightest] < _MIN_PAGE_ROWS * row_bytes:
            needed = _MIN_PAGE_ROWS * row_bytes * (32 if tightest is self.near else 8)
            raise self.too_small(tightest, needed, "one page of rows")
        return min(shares[tightest] // row_bytes, MAX_PAGE_ROWS)

    def too_small(self, tier: Tier, needed: int, purpose: str) -> MemoryError:
        return MemoryError(
            f"The {tier.label} memory budget of {format_bytes(self.limits[tier])} is too small for "
            f"{purpose}. Raise tallywood.memory.{tier.label} to at least {format_bytes(needed)}, "
            "or free memory, such as that of Datasets you no longer use."
        )


class Room:
    """What is left of a budget while arrays are being placed."""

    def __init__(self, left: dict[Tier, int]) -> None:
        self.left = left

    def take(self, size: int, best: Tier = Tier.DEVICE) -> Tier:
        """The fastest tier, from `best` down, in which that many bytes fit."""
        for tier in sorted(self.left):
            if tier >= best and self.left[tier] >= size:
                self.left[tier] -= size
                return tier
        return Tier.DISK
