"""Peak memory and time on the CPU, for tables of 10 and 100 times a 32 MB budget.

python benchmarks/memory_growth.py
"""

import tempfile
import threading
import time

import dask
import dask.array as da
import numpy as np
import psutil

import tallywood as tw

BUDGET, FEATURES, CHUNK = 32 * 10**6, 28, 50_000


def fit(rows):
    """Wall seconds, processor seconds, and the most resident bytes."""
    rng = da.random.default_rng(0)
    X = rng.standard_normal((rows, FEATURES), chunks=(CHUNK, FEATURES), dtype="f4")
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def sample():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter(), time.process_time()
    model = tw.BoostingClassifier(n_estimators=2, max_depth=4, device="cpu", verbosity=0)
    model.fit(X, np.abs(X[:, 0]) > X[:, 1])
    done.set()
    return time.perf_counter() - began[0], time.process_time() - began[1], peak[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        dask.config.set({"tallywood.memory.host": BUDGET, "tallywood.spill-dir": folder})
        *_, base = fit(1000)
        print(f"A fit of 1,000 rows, libraries included: {base / 1e6:.0f} MB")
        for times in (10, 100):
            rows = times * BUDGET // (4 * FEATURES)
            wall, processor, peak = fit(rows)
            print(
                f"{rows:>11,} rows ({times} times the budget as float32): {wall:.1f} s, "
                f"{processor:.1f} s of processor time, {(peak - base) / 1e6:.0f} MB above that",
                flush=True,
            )
