"""L-BFGS-B on the combustion problem, with 8 corrections: time an iteration, and memory.

python benchmarks/minimize.py {cpu,cuda} [--grids 256 1024 4096] [--dtype float32]

Times are those of a whole `minimize` call, objective and set-up included, over its iterations.
"""

import argparse
import runpy
import statistics
import time
import tracemalloc
from importlib import import_module
from pathlib import Path

import numba
import numpy as np
import scipy.optimize
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import tallywood as tw

COMBUSTION = runpy.run_path(str(Path(__file__).parents[1] / "examples/combustion.py"))
REACTION = 1.0
SETTINGS = {"maxcor": 8, "ftol": 0, "gtol": 0}


@numba.njit(fastmath=True)
def _compiled_energy(v, gradient):
    side, total = len(v), 0.0
    source = REACTION / (side + 1) ** 2
    for i in range(side):
        for j in range(side):
            here = v[i, j]
            left, right = (
                here - (v[i, j - 1] if j else 0),
                here - (v[i, j + 1] if j + 1 < side else 0),
            )
            up, down = here - (v[i - 1, j] if i else 0), here - (v[i + 1, j] if i + 1 < side else 0)
            heat = source * np.exp(here)
            gradient[i, j] = left + right + up + down - heat
            total += (left**2 + up**2 + here**2 * ((i + 1 == side) + (j + 1 == side))) / 2 - heat
    return total - source * (2 * side + 1)


def cpu_energy(like):
    """A compiled objective, which SciPy gets too."""
    gradient = np.empty_like(like)
    return lambda v: (_compiled_energy(v.reshape(like.shape), gradient), gradient.reshape(v.shape))


def share_at_bounds(fun, v0, bounds, iterations):
    """The share of the variables that are at a bound, averaged over the iterations."""
    shares = []

    def record(v):
        shares.append(float(((v == bounds[0]) | (v == bounds[1])).mean()))

    tw.minimize(fun, v0, bounds, maxiter=iterations, callback=record, **SETTINGS)
    return statistics.mean(shares)


def holding_a_third(fun, v0, iterations, bounds_at):
    """Bisects for the tightness, from 0 to 1, that keeps a third of the variables at a bound."""
    low, high = 0.0, 1.0
    for _ in range(8):
        middle = (low + high) / 2
        bounds = bounds_at(middle)
        share = share_at_bounds(fun, v0, bounds, iterations)
        if abs(share - 1 / 3) < 0.02:
            break
        low, high = (middle, high) if share < 1 / 3 else (low, middle)
    return bounds, share


def boxes(xp, fun, v0, iterations):
    """No bounds; one ceiling, which the middle of the slab meets; floors at random points."""
    yield "no bounds", (-np.inf, np.inf), 0.0
    top, lots = float(v0.max()), xp.asarray(np.random.default_rng(0).random(v0.shape))
    kinds = {
        "ceiling": lambda tight: (-np.inf, float(v0.dtype.type(top * (1 - tight) ** 2))),
        "scattered": lambda tight: (xp.where(lots < tight, v0, -np.inf), np.inf),
    }
    for name, bounds_at in kinds.items():
        yield name, *holding_a_third(fun, v0, iterations, bounds_at)


def milliseconds_an_iteration(solve, *arguments, **options):
    times = []
    for _ in range(3):
        began = time.perf_counter()
        result = solve(*arguments, **options)
        times.append((time.perf_counter() - began) / result.nit * 1e3)
    return statistics.median(times), result


def peak_vectors(xp, fun, v0, bounds):
    """The most memory that a run holds, in vectors. The objective allocates none."""
    if xp is np:
        tracemalloc.start()
        tw.minimize(fun, v0, bounds, maxiter=20, **SETTINGS)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / v0.nbytes
    pool, peak = xp.cuda.MemoryPool(), 0

    def allocate(size):
        nonlocal peak
        memory = pool.malloc(size)
        peak = max(peak, pool.used_bytes())
        return memory

    with xp.cuda.using_allocator(allocate):
        tw.minimize(fun, v0, bounds, maxiter=20, **SETTINGS)
    return peak / v0.nbytes


def scipy_time(fun, v0, bounds, iterations):
    """At SciPy's best thread count, and without its set-up, which loops over the bounds."""
    box = scipy.optimize.Bounds(*(np.broadcast_to(end, v0.shape).ravel() for end in bounds))
    options, times = {"maxiter": iterations, **SETTINGS}, []

    def clocked(v):
        stamps.append(time.perf_counter())
        return fun(v)

    for threads in {1, CPU_COUNT}:
        stamps = []
        with threadpool_limits(threads):
            result = scipy.optimize.minimize(
                clocked, v0.ravel(), jac=True, method="L-BFGS-B", bounds=box, options=options
            )
        times.append((stamps[-1] - stamps[1]) / (result.nit - 1) * 1e3)
    return min(times), result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--grids", type=int, nargs="+")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    xp, iterations = (import_module("cupy"), 200) if on_gpu else (np, 40)
    print(
        xp.cuda.runtime.getDeviceProperties(0)["name"].decode() if on_gpu else f"{CPU_COUNT} cores"
    )
    for side in options.grids or ([256, 1024, 4096] if on_gpu else [1000]):
        v0 = COMBUSTION["start"](xp, side, side, REACTION).astype(options.dtype)
        fun = COMBUSTION["fused_energy"](v0, REACTION) if on_gpu else cpu_energy(v0)
        tw.minimize(fun, v0, maxiter=3, **SETTINGS)  # compiles
        for name, bounds, share in boxes(xp, fun, v0, iterations):
            own, result = milliseconds_an_iteration(
                tw.minimize, fun, v0, bounds, maxiter=iterations, **SETTINGS
            )
            line = (
                f"{side}^2 {name:9} {share:4.0%} at a bound: {own:7.3f} ms an iteration "
                f"({result.nit} in {result.nfev} evaluations, to {result.fun:.8f}), "
                f"2m + {peak_vectors(xp, fun, v0, bounds) - 2 * SETTINGS['maxcor']:.1f} vectors"
            )
            if not on_gpu:
                peer, result = scipy_time(cpu_energy(v0.astype(float)), v0, bounds, iterations)
                line += f"; SciPy {peer:.1f} ms (to {result.fun:.8f}): {peer / own:.1f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
