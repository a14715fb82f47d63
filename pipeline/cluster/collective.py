"""How the long tasks of one job add up their arrays."""

import numpy as np

from tallywood.device import Device, to_host
from tallywood.kernels.records import Array


class Collective:
    """A team of one, and the interface of larger ones. All ranks make the same calls in order."""

    rank = 0
    size = 1

    def __init__(self, device: Device) -> None:
        self.device = device

    def sum(self, array: Array) -> None:
        """Replaces a contiguous int64 or float64 array on the device by its sum over all ranks."""

    def check(self) -> None:
        """Raises if the job has been stopped. Sums since the last check may then be wrong."""

    def close(self, *, failed: bool) -> None:
        """Ends this rank's part in the job."""

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Every rank's host array of one shape, stacked."""
        stacked = np.zeros((self.size, *values.shape), values.dtype)
        stacked[self.rank] = values
        if self.size == 1:
            return stacked
        on_device = self.device.upload(stacked)
        self.sum(on_device)
        stacked = to_host(on_device)
        self.check()
        return stacked
