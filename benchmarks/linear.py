"""Logistic regression to the same objective value: beside cuML on a GPU, scikit-learn on the CPU.

python benchmarks/linear.py {cuda,cpu} [--rows N] [--features N] [--data FOLDER]
"""

import argparse
import statistics
import time
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pandas as pd
from shapes import make
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import tallywood as tw
from tallywood.device import resolve_device, to_host
from tallywood.optimize import linear_descent

TOLERANCES = [10.0**-power for power in range(2, 10)]


def timed(work, device, repeats=3):
    """The result, and the best time after a warm-up."""
    times = []
    for _ in range(repeats + 1):
        device.synchronize()
        began = time.perf_counter()
        result = work()
        device.synchronize()
        times.append(time.perf_counter() - began)
    return result, min(times[1:])


def objective(xp, model, X, y):
    """For C = 1, a row, in float64, by none of the contenders' code."""
    slopes, intercept = (
        xp.asarray(part, float).ravel() for part in (model.coef_, model.intercept_)
    )
    total = (slopes @ slopes) / 2
    for first in range(0, len(X), 2**18):
        margins = X[first : first + 2**18].astype(float) @ slopes + intercept
        total += (xp.logaddexp(0, margins) - y[first : first + 2**18] * margins).sum()
    return float(total) / len(X)


def race(device, peers, ours, theirs, y):
    """Each of the peer's settings, beside the loosest tolerance here that does at least as well."""
    xp, results = device.xp, []
    for tol in TOLERANCES:
        model = tw.LogisticRegression(tol=tol, device=device.name)
        _, took = timed(partial(model.fit, ours, y), device, repeats=2)
        results.append((took, objective(xp, model, theirs, y), tol, int(model.n_iter_[0])))
    default, best, _, iterations = results[-1]
    print(f"  tallywood, defaults: {default:.3f} s, {iterations} iterations, objective {best:.12f}")
    for name, peer in peers.items():
        _, took = timed(partial(peer.fit, theirs, y), device, repeats=1)
        reached = objective(xp, peer, theirs, y)
        seconds, _, tol, steps = next(r for r in results if r[1] <= max(reached, best) + 1e-14)
        print(
            f"  {name}: {took:.3f} s, {int(to_host(peer.n_iter_).max())} iterations, "
            f"{reached - best:.1e} above; tallywood at tol={tol:g}: {seconds:.3f} s, {steps} "
            f"iterations -> {took / seconds:.1f}x ({took / default:.1f}x at its defaults)",
            flush=True,
        )


def evaluation(device, X, y):
    """The optimiser's calls for value and gradient in a real fit, beside a plain read of X."""
    minimize, calls = linear_descent.minimize, []

    def timing(fun, *arguments, **options):
        def timed_fun(x):
            device.synchronize()
            began = time.perf_counter()
            answer = fun(x)
            device.synchronize()
            calls.append((began, time.perf_counter() - began))
            return answer

        return minimize(timed_fun, *arguments, **options)

    with mock.patch.object(linear_descent, "minimize", timing):
        tw.LogisticRegression(device=device.name).fit(X, y)
    starts, durations = zip(*calls[1:], strict=True)  # the first call's answer is known already
    each, step = statistics.median(durations), statistics.median(b - a for a, b in pairwise(starts))
    one_pass = timed(X.sum, device, repeats=5)[1]
    print(
        f"  one pass (X.sum): {one_pass * 1e3:.2f} ms, {X.nbytes / one_pass / 1e9:.0f} GB/s; an "
        f"evaluation: {each * 1e3:.2f} ms -> {each / one_pass:.2f} passes; with the optimiser's "
        f"step: {step * 1e3:.2f} ms"
    )


def cuml_peers():
    import cuml
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, cuML {cuml.__version__}")
    return {
        f"cuML, tol={tol:g}": cuml.LogisticRegression(tol=tol, max_iter=200)
        for tol in (1e-3, 1e-4, 1e-6)
    }


def scikit_learn_peers(iterations):
    return {
        f"scikit-learn {solver}, tol={tol:g}": linear_model.LogisticRegression(
            solver=solver, tol=tol, max_iter=iterations
        )
        for solver in ("lbfgs", "newton-cholesky")
        for tol in (1e-4, 1e-7)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--rows", type=int, help="20 million on a GPU, 1 million on the CPU")
    parser.add_argument("--features", type=int, default=100)
    parser.add_argument("--data", type=Path, help="a folder with adult.parquet (CPU only)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    device = resolve_device(arguments.device, 1)
    peers = cuml_peers() if device.is_gpu else scikit_learn_peers(1000)
    X, y = make(
        device.xp, arguments.rows or (20 if device.is_gpu else 1) * 10**6, arguments.features
    )
    print(f"{len(X):,} x {X.shape[1]}, float32")
    evaluation(device, X, y)
    race(device, peers, X, X, y)
    if arguments.data and not device.is_gpu:
        frame = pd.read_parquet(arguments.data / "adult.parquet")
        y = frame.pop("target").to_numpy()
        names = tw.LogisticRegression().fit(frame, y).coef_names_
        print("adult, unscaled; scikit-learn gets it one-hot already")
        one_hot = pd.get_dummies(frame, prefix_sep="=")[names].to_numpy(float)
        race(device, scikit_learn_peers(1000), frame, one_hot, y)
