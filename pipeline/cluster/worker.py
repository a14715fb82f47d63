"""What a task can learn about the process that runs it."""

import sys
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from dask.system import CPU_COUNT

from tallywood.config import Resources
from tallywood.device import Device, resolve_device

HERE = "this process"
_RESIDENTS: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()


class WorkerLost(RuntimeError):
    """A worker went away, with its share of the table. The caller may try again."""


def silence(whom: str, seconds: float) -> TimeoutError:
    return TimeoutError(
        f"No answer from {whom} for {seconds:g} s. Restart what is frozen or paused for memory, "
        "or raise tallywood.timeout if it is only slow."
    )


def dask_worker() -> Any:
    """The Dask worker whose task is running, or None."""
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None


def address() -> str:
    worker = dask_worker()
    return HERE if worker is None else str(worker.address)


def settle(token: str, resident: object) -> None:
    """Lets later tasks on this worker find an object, for as long as its owner keeps it."""
    _RESIDENTS[token, address()] = resident


def resident(token: str) -> Any:
    return _RESIDENTS.get((token, address()))


@dataclass(frozen=True)
class Placement:
    """The caller's choice of device, threads and resources, which each worker resolves."""

    device_name: str | None
    n_jobs: int | None
    resources: Resources
    neighbours: int = 1  # the most workers that share one machine's memory

    def device(self, *, alone: bool) -> Device:
        """`alone`: no other task of this job shares the worker, so all its threads are free."""
        worker = dask_worker()
        threads = CPU_COUNT if worker is None else worker.state.nthreads if alone else 1
        if self.n_jobs and self.n_jobs < 0:
            threads = max(1, threads + 1 + self.n_jobs)
        elif self.n_jobs and (alone or worker is None):
            threads = min(self.n_jobs, CPU_COUNT)
        return resolve_device(self.device_name, threads)
