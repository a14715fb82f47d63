"""`minimize` against SciPy, against the algorithm with dense matrices, and on known minima."""

import runpy
import tracemalloc
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize

import tallywood as tw
from tallywood.device import Device, to_host

COMBUSTION = runpy.run_path(str(Path(__file__).parents[1] / "examples/combustion.py"))


@pytest.fixture
def xp(device):
    return import_module("cupy") if device == "cuda" else np


def solve(xp, fun, x0, bounds=None, **options):
    """Minimises a host function on a device. Adds the `iterates`, and the `trials` before each."""
    iterates, trials = [], [[]]

    def watched(x):
        assert isinstance(x, xp.ndarray)
        trials[-1].append(to_host(x))
        value, gradient = fun(to_host(x))
        return value, xp.asarray(gradient)

    def record(x):
        iterates.append(to_host(x))
        trials.append([])

    with np.errstate(all="ignore"):
        result = tw.minimize(watched, xp.asarray(x0), bounds, callback=record, **options)
    assert isinstance(result.x, xp.ndarray)
    assert result.nfev == sum(map(len, trials))
    result.update(x=to_host(result.x), iterates=iterates, trials=trials)
    return result


def solve_with_scipy(fun, x0, bounds=None, **options):
    iterates = []
    result = scipy.optimize.minimize(
        fun,
        x0,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds and scipy.optimize.Bounds(*bounds),
        callback=lambda x: iterates.append(x.copy()),
        options=options,
    )
    result.iterates = iterates
    return result


def rosenbrock(x):
    return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)


def bowl(centre):
    return lambda x: (((x - centre) ** 2).sum(), 2 * (x - centre))


def squares(residuals):
    """A sum of squares, differentiated by complex steps."""

    def fun(x):
        def total(z):
            return np.sum(np.square(residuals(*z)))

        return total(x), np.array([total(x + 1e-30j * e).imag / 1e-30 for e in np.eye(len(x))])

    return fun


@squares
def beale(a, b):
    return [1.5 - a * (1 - b), 2.25 - a * (1 - b**2), 2.625 - a * (1 - b**3)]


@squares
def powell(a, b, c, d):
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@squares
def wood(a, b, c, d):
    valleys = [10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c]
    return [*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


@squares
def box_3d(a, b, c):
    t = np.arange(1, 11) / 10
    return np.exp(-t * a) - np.exp(-t * b) - c * (np.exp(-t) - np.exp(-10 * t))


@squares
def trigonometric(*x):
    return len(x) - np.cos(x).sum() + np.arange(1, len(x) + 1) * (1 - np.cos(x)) - np.sin(x)


CLASSICS = [
    (rosenbrock, [-1.2, 1], None),
    (rosenbrock, [-1.2, 1], ([-2, 1.5], [2, 3])),
    (rosenbrock, [3] * 25, (np.resize([1, -100], 25), 100)),
    (beale, [1, 1], None),
    (beale, [1, 1], ([0.6, 0.5], [10, 100])),
    (powell, [3, -1, 0, 1], None),
    (powell, [3, -1, 0, 1], ([0.1, -20, -1, -1], [100, 20, 1, 50])),
    (wood, [-3, -1, -3, -1], None),
    (wood, [-3, -1, -3, -1], (-100, [0, 10, 100, 100])),
    (box_3d, [0, 10, 20], ([0, 5, 0], [2, 9.5, 20])),
    (trigonometric, [0.1] * 10, None),
]


def random_problem(seed, size=None):
    """A convex chain of springs, with variables free, bounded on either side or both, or fixed."""
    rng = np.random.default_rng(seed)
    size = size or rng.choice([2, 3, 7, 30, 100])
    stiffness, centre = np.exp(1.5 * rng.normal(size=size)), 4 * rng.normal(size=size)

    def fun(x):
        stretch = np.diff(x)
        gradient = stiffness * (x - centre) + 0.04 * x**3
        gradient -= 3 * np.diff(stretch, prepend=0, append=0)
        own = stiffness * (x - centre) ** 2 / 2 + x**4 / 100
        return own.sum() + 1.5 * (stretch**2).sum(), gradient

    lower = rng.normal(size=size) - 2
    upper = lower + 4 * rng.exponential(size=size) * (rng.random(size) > 0.05)
    lower[rng.random(size) < 0.4], upper[rng.random(size) < 0.4] = -np.inf, np.inf
    return fun, 2 * rng.normal(size=size), (lower, upper)


def test_same_first_iterates_optimum_and_evaluations_as_scipy(xp):
    problems = [(fun, np.array(x0, float), bounds, 10) for fun, x0, bounds in CLASSICS]
    problems += [(*random_problem(seed), (1, 3, 8, 20)[seed % 4]) for seed in range(40)]
    evaluations = np.zeros(2)
    for fun, x0, bounds, maxcor in problems:
        options = {"maxcor": maxcor, "ftol": 1e-13, "gtol": 1e-6}
        ours = solve(xp, fun, x0, bounds, **options)
        theirs = solve_with_scipy(fun, x0, bounds, **options)
        for own, expected in zip(ours.iterates[:5], theirs.iterates, strict=False):
            np.testing.assert_allclose(own, expected, rtol=1e-7, atol=1e-9)
        assert ours.success
        assert ours.fun == pytest.approx(theirs.fun, rel=1e-9, abs=1e-8)
        evaluations += ours.nfev, theirs.nfev
    assert evaluations[0] <= 1.1 * evaluations[1]


@pytest.mark.parametrize(("size", "maxcor"), [(1025, 17), (20_000, 5)])
def test_thousands_of_breakpoints_in_one_step(xp, size, maxcor):
    problem = random_problem(1, size)
    ours = solve(xp, *problem, maxcor=maxcor, maxiter=20)
    theirs = solve_with_scipy(*problem, maxcor=maxcor, maxiter=20)
    np.testing.assert_allclose(ours.iterates, theirs.iterates, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-3, 0.1, 10, 1e3])
def test_the_line_search_tries_the_steps_that_scipy_tries(scale):
    curves = [
        lambda t: -t / (t * t + 2),
        lambda t: (t + 0.004) ** 5 - 2 * (t + 0.004) ** 4,
        lambda t: np.sqrt((t - 1) ** 2 + 1e-4) + 0.016 * np.sin(61 * t),
        lambda t: 0.999 * np.sqrt((1 - t) ** 2 + 1e-4) + 0.99 * np.sqrt(t * t + 1e-6),
    ]
    for curve in curves:
        tried = []

        def fun(x, curve=curve, tried=tried):
            tried.append(x[0])
            value = curve(scale * (x[0] + 1e-30j))
            return value.real, [value.imag / 1e-30]

        tw.minimize(fun, [0.0], maxiter=1, gtol=0)
        ours = len(tried)
        solve_with_scipy(fun, [0.0], maxiter=1, gtol=0)
        np.testing.assert_allclose(tried[:ours], tried[ours:], rtol=1e-6)


def dense_target(x, g, lower, upper, pairs):
    """One iteration's end point, straight from the definitions. Also, whether it backed off."""
    hessian = np.eye(len(x)) * (pairs[-1][1] @ pairs[-1][1]) / (pairs[-1][0] @ pairs[-1][1])
    for s, y in pairs:
        bent = hessian @ s
        hessian += np.outer(y, y) / (s @ y) - np.outer(bent, bent) / (s @ bent)
    hits = (x - np.where(g > 0, lower, upper)) / g
    for time, end in pairwise(np.unique([0, *hits, np.inf])):
        cauchy, moving = np.clip(x - time * g, lower, upper), -g * (hits > time)
        slope, curvature = (g + hessian @ (cauchy - x)) @ moving, moving @ hessian @ moving
        if slope >= 0 or -slope / curvature < end - time:
            cauchy += moving * (-slope / curvature if slope < 0 else 0)
            break
    free, step = hits > time, np.zeros(len(x))
    step[free] = -np.linalg.solve(hessian[free][:, free], (g + hessian @ (cauchy - x))[free])
    projected = np.clip(cauchy + step, lower, upper)
    if (projected - x) @ g <= 0:
        return projected, False
    fraction = ((np.where(step > 0, upper, lower) - cauchy)[free] / step[free]).min()
    return cauchy + fraction * step, True


def coupled_problem(seed):
    """Strong coupling in a tight box, where a projected step can point uphill."""
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(5, 5)) * np.logspace(0, 2, 5)[:, None], rng.normal(size=5)

    def fun(x):
        residual = matrix @ (x - target)
        return residual @ residual / 2, matrix.T @ residual

    return fun, rng.uniform(-1, 1, 5), (-np.ones(5), np.ones(5))


def test_every_step_is_that_of_the_dense_algorithm(xp):
    backed_off = 0
    for seed in range(24):
        fun, x0, bounds = (coupled_problem if seed % 2 else random_problem)(seed)
        result = solve(xp, fun, x0, bounds, maxcor=4, maxiter=25)
        points = [np.clip(x0, *bounds), *result.iterates]
        gradients = [fun(x)[1] for x in points]
        pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))
        for at in range(1, result.nit):
            kept = pairs[max(0, at - 4) : at]
            expected, uphill = dense_target(points[at], gradients[at], *bounds, kept)
            np.testing.assert_allclose(result.trials[at][0], expected, atol=1e-6)
            backed_off += uphill
    assert backed_off


@pytest.mark.parametrize(
    ("side", "reaction", "minimum"),
    [
        (32, 1, -1.0184333613),
        (256, 1, -1.0184861508),
        (50, 5, -5.6108478898),
        (100, 5, -5.6113260570),
        (200, 5, -5.6114485119),
    ],
)
def test_combustion(xp, side, reaction, minimum):
    v0 = COMBUSTION["start"](xp, side, side, reaction)
    result = tw.minimize(COMBUSTION["energy"], v0, args=(reaction,), ftol=1e-14, gtol=0)
    assert result.success
    assert result.fun == pytest.approx(minimum, abs=2e-10)
    assert result.x.shape == result.jac.shape == (side, side)


@pytest.mark.gpu
def test_the_fused_combustion_kernel_equals_the_array_code():
    v = COMBUSTION["start"](import_module("cupy"), 37, 300, 5)
    fused = COMBUSTION["fused_energy"](v, 5)
    for _ in range(2):
        for own, expected in zip(fused(v), COMBUSTION["energy"](to_host(v), 5), strict=True):
            np.testing.assert_allclose(to_host(own), expected, atol=1e-12)


def test_a_start_at_the_optimum_takes_no_iteration(xp):
    result = solve(xp, bowl(-1), [0.0], (0, 1))
    assert (result.success, result.reason, result.nit, result.nfev) == (True, "gtol", 0, 1)
    assert result.x == 0


def test_a_linear_function_ends_at_its_bound(xp):
    result = solve(xp, lambda x: (-x[0], [-1, 0]), [0.5, 0.5], (0, 1))
    assert result.success
    assert result.x.tolist() == [1, 0.5]


def test_equal_bounds_tied_breakpoints_and_more_corrections_than_variables(xp):
    fixed = solve(xp, rosenbrock, [0.0, 0.0], [(2, 2), (None, None)], maxcor=200)
    np.testing.assert_allclose(fixed.x, [2, 4])
    assert solve(xp, rosenbrock, [0.0, 0.0], (3, 3)).x.tolist() == [3, 3]
    few = solve(xp, rosenbrock, [-1.2, 1.0], maxcor=60, gtol=1e-9, ftol=0)
    np.testing.assert_allclose(few.x, 1, atol=1e-8)
    weights, centre = np.repeat([1, 7, 50, 0.3], 700), np.repeat([5, -4, 0.5, 9], 700)

    def in_step(x):
        return weights @ (x - centre) ** 2 / 1e3, weights * (x - centre) / 500

    tied = solve(xp, in_step, np.zeros(2800), (-2, 2), gtol=1e-10, ftol=0)
    np.testing.assert_allclose(tied.x, np.clip(centre, -2, 2), atol=1e-7)


def test_fun_may_reuse_its_gradient_overwrite_x_or_round_to_float32(xp):
    out, x0 = xp.empty(2), xp.asarray([-1.2, 1.0])

    def reusing(x):
        value, gradient = rosenbrock(to_host(x))
        out[:], x[:] = xp.asarray(gradient), np.nan
        return value, out

    result = tw.minimize(reusing, x0)
    np.testing.assert_array_equal(to_host(result.x), solve(xp, rosenbrock, x0).x)
    assert x0.tolist() == [-1.2, 1.0]
    rounded = solve(xp, lambda x: (rosenbrock(x)[0], rosenbrock(x)[1].astype("f4")), x0)
    np.testing.assert_allclose(rounded.x, 1, atol=1e-4)
    assert abs(tw.minimize(lambda x: ((x * x).sum() / 2, x), x0).x).max() < 1e-8


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fun_is_only_called_inside_the_box(xp, dtype):
    for seed in range(12):
        fun, x0, (lower, upper) = random_problem(seed)
        upper = upper + 1e-3  # float32 has no number between equal float64 bounds
        result = solve(xp, fun, (10 * x0).astype(dtype), (lower, upper))
        trials = np.array([x for group in result.trials for x in group])
        assert trials.dtype == result.x.dtype == result.jac.dtype == dtype
        assert ((lower <= trials) & (trials <= upper)).all()
        assert result.success
        assert result.fun == pytest.approx(solve_with_scipy(fun, x0, (lower, upper)).fun, rel=1e-5)


def test_float32_keeps_bounds_that_it_cannot_hold(xp):
    lower, upper = np.array([1e-300, -1e300, 0.7, 0.1]), np.array([1, -1e-300, 1e300, 0.1])
    result = solve(xp, bowl(np.array([-1, 1, 0, 0])), np.full(4, 0.5, "f4"), (lower, upper))
    assert ((lower <= result.x) & (result.x <= upper))[:3].all()
    np.testing.assert_allclose(result.x, [0, 0, 0.7, 0.1], atol=1e-7)


def test_float32_values_converge_to_their_precision(xp):
    result = solve(xp, rosenbrock, np.full(10, 0.5, "f4"), (-2, 0.9))
    expected = solve_with_scipy(rosenbrock, np.full(10, 0.5), (-2, 0.9))
    assert result.success
    np.testing.assert_allclose(result.x, expected.x, atol=2e-3)
    v0 = COMBUSTION["start"](xp, 32, 32, 1).astype("f4")
    result = tw.minimize(COMBUSTION["energy"], v0, args=(1,))
    assert result.success
    assert result.fun == pytest.approx(-1.0184333613, abs=1e-5)


@pytest.mark.parametrize(
    "returned", [(np.nan, [0, 0]), (-np.inf, [0, 0]), (1, [0, np.nan]), (1, [np.inf, 0])]
)
def test_nan_at_the_start_fails(xp, returned):
    result = solve(xp, lambda x: returned, [0.0, 0.0], (0, 1))
    assert (result.success, result.reason, result.nfev) == (False, "non_finite", 1)
    assert "NaN" in result.message


@pytest.mark.parametrize("spoil", [(np.nan, 1), (np.inf, 1), (-np.inf, 1), (0, np.nan)])
def test_nan_on_a_trial_shortens_the_step(xp, spoil):
    def fun(x):
        value, gradient = bowl(0.1)(x)
        return (value + spoil[0], gradient * spoil[1]) if x[0] > 0.11 else (value, gradient)

    result = solve(xp, fun, [0.0])
    assert result.trials[0][1] > 0.11
    assert result.success
    assert result.x == pytest.approx(0.1)


def test_a_barrier_and_an_overflow_are_survived(xp):
    barrier = solve(xp, lambda x: ((50 * x - np.log(x)).sum(), 50 - 1 / x), [0.5, 3.0, 9.0])
    np.testing.assert_allclose(barrier.x, 0.02, rtol=1e-3)
    steep = solve(xp, lambda x: ((np.exp(x) - 1e5 * x).sum(), np.exp(x) - 1e5), [0.0], (-1e6, 1e6))
    assert steep.x == pytest.approx(np.log(1e5))


def test_a_wall_of_nan_is_not_convergence(xp):
    result = solve(xp, lambda x: bowl(2)(x) if x[0] < 1 else (np.nan, x), [0.3])
    assert (result.success, result.reason) == (False, "non_finite")
    assert result.x == pytest.approx(1, abs=1e-4)
    assert result.fun == bowl(2)(result.x)[0]


def test_a_wrong_gradient_fails_at_the_best_point(xp):
    result = solve(xp, lambda x: (bowl(0)(x)[0], -2 * x), [1.0, 2.0])
    assert (result.success, result.reason) == (False, "line_search")
    assert result.x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("reason", "limit", "success"),
    [
        ("gtol", 1e-2, True),
        ("ftol", 1e-4, True),
        ("xtol", 1e-3, True),
        ("maxiter", 7, False),
        ("maxiter", 0, False),
        ("maxfun", 9, False),
    ],
)
def test_each_limit_stops_and_is_named(xp, reason, limit, success):
    result = solve(xp, rosenbrock, [-1.2, 1.0], **{"ftol": 0, "gtol": 0, reason: limit})
    assert (result.reason, result.success) == (reason, success)
    assert reason in result.message
    assert result.fun == rosenbrock(result.x)[0]
    np.testing.assert_array_equal(to_host(result.jac), rosenbrock(result.x)[1])
    points = [np.array([-1.2, 1.0]), *result.iterates]
    measures = {
        "gtol": [abs(rosenbrock(x)[1]).max() for x in points],
        "ftol": -np.diff([rosenbrock(x)[0] for x in points]),
        "xtol": abs(np.diff(points, axis=0)).max(axis=1),
    }
    if success:
        assert measures[reason][-1] <= limit < min(measures[reason][:-1])
    else:
        assert {"maxiter": result.nit, "maxfun": result.nfev}[reason] == limit


def test_maxfun_holds_inside_a_line_search():
    for limit in range(1, 30):
        result = solve(np, rosenbrock, [-1.2, 1.0], maxfun=limit)
        assert (result.nfev, result.reason) == (limit, "maxfun")
        assert result.fun == rosenbrock(result.x)[0]


def test_the_callback_sees_each_iterate_and_can_stop():
    seen = []

    def raising(intermediate_result):
        seen.append(intermediate_result)
        if intermediate_result.nit == 3:
            raise StopIteration

    result = tw.minimize(rosenbrock, [-1.2, 1], callback=raising)
    assert (result.reason, result.success, result.nit) == ("callback", False, 3)
    assert [state.fun for state in seen] == [rosenbrock(state.x)[0] for state in seen]
    assert tw.minimize(rosenbrock, [-1.2, 1], callback=lambda x: x[0] > 0).reason == "callback"


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 1), (2, 3)],
        [[0, 1], [2, 3]],
        ([0, 2], [1, 3]),
        (np.array([0, 2]), np.array([1, 3])),
        scipy.optimize.Bounds([0, 2], [1, 3]),
        ((None, 1), (2, None)),
        [(-np.inf, 1), (2, None)],
        ([-np.inf, 2], [1, np.inf]),
        ([None, 2], [1, None]),
    ],
)
def test_the_forms_of_bounds_are_not_confused_with_two_variables(xp, bounds):
    assert solve(xp, bowl(np.array([9, -9])), [0.5, 2.5], bounds).x.tolist() == [1, 2]


@pytest.mark.parametrize(
    "bounds", [((0, 1), (2, 3)), np.array([[0, 1], [2, 3]]), [np.zeros(2), np.ones(2)]]
)
def test_ambiguous_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="ambiguous"):
        tw.minimize(bowl(0), [0.5, 2.5], bounds)


def test_any_shape_layout_and_broadcast_bounds(xp):
    centre = np.arange(24.0).reshape(2, 3, 4)
    x0, ceiling = xp.zeros((4, 3, 2), int).T, np.array([3.0, 9, 12, 30])
    flat = np.resize(ceiling, 24)
    pairs = np.column_stack([np.ones(24), flat])
    for bounds in (
        (1, xp.asarray(ceiling)),
        (1, flat),
        xp.asarray(pairs),
        zip(*pairs.T, strict=True),
    ):
        result = solve(xp, lambda x: (bowl(centre)(x)[0], 2 * (x.T - centre.T).T), x0, bounds)
        np.testing.assert_allclose(result.x, np.clip(centre, 1, ceiling), atol=1e-6)
    scalar = solve(xp, bowl(3), 0.0, [(None, 2)])
    assert (scalar.x.shape, scalar.x) == ((), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": ([0, 0, 5], [1, 1, 4])}, "index 2 .* lower is 5.0, upper is 4.0"),
        ({"bounds": (np.eye(3)[1:], 0.5), "x0": np.ones((2, 3))}, r"index \(0, 1\)"),
        ({"bounds": (0, [1, np.nan, 1])}, "index 1"),
        ({"bounds": (np.inf, None)}, "index 0"),
        ({"bounds": [(0, 1), (0, 1)]}, "2 items for 3 variables"),
        ({"bounds": [0, 1, 2]}, r"bounds\[0\] is not a pair"),
        ({"bounds": (np.zeros(4), 1)}, r"lower bounds have shape \(4,\)"),
        ({"bounds": ("a", 1)}, "real numbers"),
        ({"bounds": 1}, "bounds must be a tuple"),
        ({"x0": [0, np.nan, 0]}, "x0 is NaN or infinite at index 1"),
        ({"x0": []}, "empty"),
        ({"x0": [1j]}, "real numbers"),
        ({"maxcor": 0}, "maxcor"),
        ({"maxiter": 1.5}, "maxiter"),
        ({"ftol": np.nan}, "ftol"),
        ({"jac": True}, "jac"),
        ({"fun": lambda x: 1.0}, r"\(value, gradient\)"),
        ({"fun": lambda x: (x, x)}, "one real number"),
        ({"fun": lambda x: (1.0, None)}, "gradient must hold real numbers"),
        ({"fun": lambda x: (1.0, x[:2])}, r"gradient has shape \(2,\)"),
    ],
)
def test_bad_input_names_its_cause(xp, change, message):
    arguments = {"fun": bowl(0), "x0": np.ones(3), **change}
    with pytest.raises((TypeError, ValueError), match=message):
        tw.minimize(**{**arguments, "x0": xp.asarray(arguments["x0"])})


def test_results_repeat_bit_for_bit_with_any_thread_count(xp):
    problem, results = random_problem(2, 150_000), []
    for threads in 1, 3:
        with Device(threads).active():
            results.append(solve(xp, *problem, maxiter=6).x)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_memory_stays_within_2m_plus_10_vectors(dtype):
    rng = np.random.default_rng(0)
    weights, centre = rng.uniform(0.01, 1, 100_000).astype(dtype), rng.normal(size=100_000)
    x0, gradient = np.zeros_like(weights), np.empty_like(weights)

    def fun(x):
        x -= centre
        return np.multiply(weights, x, out=gradient) @ x / 2, gradient

    tw.minimize(fun, x0, (-0.25, 0.25), maxiter=3)  # compiles
    tracemalloc.start()
    result = tw.minimize(fun, x0, (-0.25, 0.25), maxcor=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nit > 5
    assert peak <= (2 * 4 + 10) * x0.nbytes


class Foreign:
    """An array of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(array)


def test_dlpack_arrays_come_in_and_go_out():
    def fun(x):
        value, gradient = bowl(2)(x.array)
        return value, Foreign(gradient)

    result = tw.minimize(fun, Foreign(np.zeros(3)), (None, Foreign(np.array([1.0, 5, 5]))))
    np.testing.assert_allclose(result.x.array, [1, 2, 2])


@pytest.mark.parametrize("name", ["torch", "jax.numpy"])
def test_pytorch_and_jax(device, name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    library = pytest.importorskip(name)
    place = device if name == "torch" else import_module("jax").devices(device)[0]
    x0, centre = (library.asarray(v, device=place) for v in ([[0.0, 0, 0]], [[3.0, -4, 0.5]]))
    result = tw.minimize(bowl(centre), x0, (-1, x0 + 1))
    assert (type(result.x), result.x.device, result.x.dtype) == (type(x0), x0.device, x0.dtype)
    np.testing.assert_allclose(result.x.tolist(), [[1, -1, 0.5]], atol=1e-5)


@pytest.mark.gpu
def test_everything_runs_on_the_callers_stream():
    cp = import_module("cupy")
    v0 = COMBUSTION["start"](cp, 700, 700, 1)
    options = {"bounds": (None, 0.2), "maxiter": 30, "gtol": 0}
    expected = to_host(tw.minimize(COMBUSTION["energy"], v0, args=(1,), **options).x)

    def fun(v):
        assert cp.cuda.get_current_stream().ptr == stream.ptr
        return COMBUSTION["energy"](v, 1)

    with cp.cuda.Stream(non_blocking=True) as stream:
        np.testing.assert_array_equal(to_host(tw.minimize(fun, v0, **options).x), expected)
