"""Boosting beyond memory on one GPU, and recovery from a killed worker.

python benchmarks/out_of_core.py [external] [cliff] [disk] [billion] [recovery]
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import cupy as cp
import dask
import dask.array as da
import numpy as np
import xgboost as xgb
from boosting_gpu import PEER, ours, peak_card_memory, timed
from distributed import Client, LocalCluster
from shapes import log_loss, make

import tallywood as tw
from tallywood.data import tiers
from tallywood.device.gpu import POOL

FREE = 10 * 10**9
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def generated(rows, features, chunk):
    """A Dataset whose partitions Dask tasks make on the GPU."""
    parts = [
        dask.delayed(make, nout=2)(cp, chunk, features, seed)
        for seed in range(2, 2 + rows // chunk)
    ]
    meta = cp.empty(0, "f4")
    X = da.concatenate([da.from_delayed(X, (chunk, features), meta=meta) for X, _ in parts])
    return tw.Dataset(
        X, da.concatenate([da.from_delayed(y, (chunk,), meta=meta) for _, y in parts])
    )


class Clock(logging.Handler):
    """Notes when each memory plan is logged, which is when training starts."""

    def __init__(self):
        super().__init__()
        self.plans = []
        logging.getLogger("tallywood").addHandler(self)
        logging.getLogger("tallywood").setLevel(logging.INFO)

    def emit(self, record):
        if record.levelno == logging.INFO:
            self.plans.append((time.perf_counter(), record.getMessage()))


def tree_seconds(data, trees, **settings):
    """The time a tree once the pages are in place, the model, and the plan."""
    model = ours(trees).set_params(**settings).fit(data)
    began, plan = CLOCK.plans[-1]
    return (time.perf_counter() - began) / trees, model, plan


def leave_free(size):
    """Takes all but that much of the card, until the result is dropped."""
    cp.get_default_memory_pool().free_all_blocks()
    return cp.cuda.Memory(cp.cuda.runtime.memGetInfo()[0] - size)


def peer_external(ratio, rows, features, chunk, trees):
    """XGBoost's seconds a tree and its loss. It gets a new process, as it may run out of memory."""

    class Batches(xgb.DataIter):
        def reset(self):
            self.seeds = iter(range(2, 2 + rows // chunk))

        def next(self, input_data):
            if (seed := next(self.seeds, None)) is not None:
                X, y = make(cp, chunk, features, seed)
                input_data(data=X, label=y)
            return seed is not None

    _ballast = leave_free(FREE)
    # Its default page is a sixteenth of the card, so here it is a sixteenth of what is free.
    batches = Batches(cache_prefix="cache", on_host=True, min_cache_page_bytes=FREE // 16)
    batches.reset()
    cp.cuda.set_allocator(cp.cuda.malloc_async)  # one pool for both, as XGBoost advises
    with xgb.config_context(use_cuda_async_pool=True):
        matrix = xgb.ExtMemQuantileDMatrix(batches, cache_host_ratio=ratio)
        booster = xgb.train(PEER, matrix, 1)
        took, _ = timed(lambda: [booster.update(matrix, at) for at in range(1, trees)])
        X, y = make(cp, 200_000, features, seed=1)
        margin = booster.inplace_predict(X, predict_type="margin")
    return took / (trees - 1), log_loss(cp, margin, y)


def external(rows=50_000_000, features=256, chunk=500_000, trees=4):
    ballast = leave_free(FREE)
    with generated(rows, features, chunk) as data:
        own, model, plan = tree_seconds(data, trees)
    del ballast
    X, y = make(cp, 200_000, features, seed=1)
    loss = log_loss(cp, model.predict(X, output_margin=True), y)
    print(f"external tallywood {own * 1e3:.0f} ms a tree, loss {loss:.5f}. {plan}", flush=True)
    for ratio in (0.6, 0.7, 0.85, 1.0):  # the lowest that runs is the fastest
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(peer_external, ratio, rows, features, chunk, trees)
            if job.exception():
                print(f"external xgboost fails at {ratio}: {job.exception()!s:.200}", flush=True)
                continue
        peer, loss = job.result()
        print(
            f"external xgboost {peer * 1e3:.0f} ms a tree at cache_host_ratio={ratio}, "
            f"loss {loss:.5f}: {peer / own:.2f}x"
        )
        return


def cliff(rows=20_000_000, features=256):
    budget = int(rows * features / 1.1)
    with dask.config.set({"tallywood.memory.device": budget}):
        data = generated(rows, features, 500_000)
        outside, _, plan = tree_seconds(data, 5)
    print(f"cliff    {outside * 1e3:.0f} ms a tree at 1.1 times the budget. {plan}", flush=True)
    data.close()
    inside, _, _ = tree_seconds(data, 10)
    pinned, target = cp.cuda.alloc_pinned_memory(2**28), cp.empty(2**28, "u1")
    bus = 2**28 / timed(lambda: target.set(np.frombuffer(pinned, "u1", 2**28)), 3)[0]
    print(f"cliff    {inside * 1e3:.0f} ms a tree in memory; the bus moves {bus / 1e9:.0f} GB/s")


def disk(rows=12_000_000, features=256):
    """Each extent leaves the system's cache once it is used, as on a table far beyond memory."""
    moved, read, write = Counter(), tiers.SpillFile.read, tiers.SpillFile.write

    def forget(file, offset, size):
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def cold_read(self, offset, checksum, out):
        read(self, offset, checksum, out)
        forget(self._file, offset, out.nbytes)
        moved["bytes"] += out.nbytes

    def cold_write(self, offset, data):
        checksum = write(self, offset, data)
        os.fsync(self._file.fileno())
        forget(self._file, offset, data.nbytes)
        return checksum

    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        block = bytearray(os.urandom(2**25))
        for _ in range(64):
            file.write(block)
        os.fsync(file.fileno())
        forget(file, 0, 0)
        file.seek(0)
        rate = 2**31 / timed(lambda: [file.readinto(block) for _ in range(64)])[0]
    limits = {
        "tallywood.memory.device": "1GB",
        "tallywood.memory.host": "400MB",
        "tallywood.spill-dir": ".",
    }
    tiers.SpillFile.read, tiers.SpillFile.write = cold_read, cold_write
    with dask.config.set(limits), generated(rows, features, 100_000) as data:
        ours(1).set_params(max_depth=1).fit(data)
        moved.clear()
        took, _ = timed(lambda: ours(1).set_params(max_depth=3).fit(data))
    tiers.SpillFile.read, tiers.SpillFile.write = read, write
    own = moved["bytes"] / took
    print(
        f"disk     {own / 1e9:.2f} GB/s through a fit; the disk reads {rate / 1e9:.2f}: "
        f"{own / rate:.0%}. {CLOCK.plans[-1][1]}"
    )


def billion(rows=1_000_000_000, features=28, trees=20):
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(**LOOPBACK) as cluster,
        Client(cluster) as client,
        peak_card_memory() as peak,
    ):
        data = generated(rows, features, 10_000_000)
        took, (each, model, plan) = timed(lambda: tree_seconds(data, trees))
        (host,) = client.run(lambda: __import__("resource").getrusage(0).ru_maxrss * 1024).values()
    X, y = make(cp, 1_000_000, features, seed=1)
    print(
        f"billion  {took:.1f} s for {trees} trees ({each * 1e3:.0f} ms each), loss "
        f"{log_loss(cp, model.predict(X, output_margin=True), y):.5f}; "
        f"peak {peak[0] / 1e9:.1f} GB on "
        f"the card and {host / 1e9:.1f} GB on the host. {plan}"
    )


def recovery():
    """Two NCCL ranks on one card, each posing as a machine of its own."""
    pose = "import os; os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_IB_DISABLE='1')"
    X, y = (array.get() for array in make(cp, 1_000_000, 28))
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, preload=[pose], **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        data, killed = tw.Dataset(X, y), []
        ours(1).fit(data)
        victim = min(client.run(os.getpid).values())

        def kill():
            killed.append(time.perf_counter())
            os.kill(victim, signal.SIGKILL)

        threading.Timer(1.0, kill).start()
        ours(300).fit(data)
    print(
        f"recovery {CLOCK.plans[-1][0] - killed[0]:.1f} s from the kill to training again, "
        f"with the lost rows read again"
    )


CLOCK = Clock()

if __name__ == "__main__":
    print(f"{cp.cuda.runtime.getDeviceProperties(0)['name'].decode()}, XGBoost {xgb.__version__}")
    jobs = {job.__name__: job for job in (cliff, disk, billion, recovery, external)}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
        POOL.free_all_blocks()
        cp.get_default_memory_pool().free_all_blocks()
