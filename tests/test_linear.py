"""Linear models in one process: the optimum, inputs, errors and files."""

import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import d2_tweedie_score, log_loss, mean_tweedie_deviance, roc_auc_score
from sklearn.utils.estimator_checks import check_estimator
from support import cut_at, mixed_table

import tallywood as tw
from tallywood.data import discovery
from tallywood.optimize import linear_solver

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
NEWTON = {"solver": "newton-cholesky", "tol": 1e-13, "max_iter": 200}


@pytest.fixture(scope="module")
def table():
    X, y, label = mixed_table(1500)
    return X.drop(columns="gappy").assign(city=X.city.astype(str).str[0]), y, label


def one_hot(X, model):
    return pd.get_dummies(X, prefix_sep="=", dtype=float)[model.coef_names_].to_numpy(float)


def assert_same(model, other, atol=1e-7):
    np.testing.assert_allclose(model.coef_, other.coef_, rtol=0, atol=atol)
    np.testing.assert_allclose(model.intercept_, other.intercept_, rtol=0, atol=atol)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_matches_newton(device, table, classes, fit_intercept):
    X, y = table[0], np.array(["a", "b", "c"])[np.minimum(table[2], classes - 1)]
    weight = np.random.default_rng(0).integers(0, 4, len(y)) / 2
    settings = {"C": 0.5, "fit_intercept": fit_intercept}
    model = tw.LogisticRegression(device=device, **settings).fit(X, y, weight)
    design = one_hot(X, model)
    theirs = linear_model.LogisticRegression(**settings, **NEWTON).fit(design, y, weight)
    assert_same(model, theirs, 1e-6)
    np.testing.assert_allclose(model.predict_proba(X), theirs.predict_proba(design), atol=1e-6)
    assert (model.predict(X) == theirs.predict(design)).all()
    loss = log_loss(y, theirs.predict_proba(design))
    assert model.evaluate(X, y, metrics="logloss")["logloss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("settings", "power"),
    [
        ({}, 0),
        ({"family": "poisson"}, 1),
        ({"family": "tweedie"}, 1.5),
        ({"family": "gamma"}, 2),
        ({"power": 3}, 3),
    ],
)
def test_each_family_matches_newton(device, table, settings, power):
    X, y = table[0], np.exp(table[1] / 3)
    y = np.floor(y) if power < 2 else y
    model = tw.GLMRegressor(alpha=0.01, device=device, **settings).fit(X, y)
    design = one_hot(X, model)
    theirs = linear_model.TweedieRegressor(power=power, alpha=0.01, **NEWTON).fit(design, y)
    assert_same(model, theirs, 1e-6)
    means = model.predict(X)
    np.testing.assert_allclose(means, theirs.predict(design), rtol=1e-5, atol=1e-6)
    assert model.score(X, y) == pytest.approx(d2_tweedie_score(y, means, power=power))
    assert model.evaluate(X, y, metrics=["rmse", "deviance"]) == pytest.approx(
        {
            "rmse": np.sqrt(np.mean((y - means) ** 2)),
            "deviance": mean_tweedie_deviance(y, means, power=power),
        }
    )


@pytest.mark.parametrize("hessian", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_random_bounds_and_penalties_meet_the_optimality_conditions(
    device, monkeypatch, seed, hessian
):
    monkeypatch.setattr(linear_solver, "_MAX_HESSIAN", 2048 * hessian)
    rng, classes, l1_ratio = np.random.default_rng(seed), 2 + seed % 2, (0, 0.5, 1, 1)[seed // 2]
    X = rng.normal(size=(300, 12)) @ (np.eye(12) + rng.normal(size=(12, 12)) / 4) + 5
    y = ((X - 5) @ rng.normal(size=(12, classes)) + 3 * rng.gumbel(size=(300, classes))).argmax(1)
    shape = 1 if classes == 2 else classes, 12
    lower = rng.choice([-np.inf, -np.inf, -0.2, 0, 0.1], shape)
    upper = np.maximum(rng.choice([np.inf, np.inf, 0.2, 0, -0.1], shape), lower)
    model = tw.LogisticRegression(C=0.2, l1_ratio=l1_ratio, bounds=(lower, upper), device=device)
    w = model.fit(X, y).coef_

    margins = X @ w.T + model.intercept_
    errors = expit(margins) - y[:, None] if classes == 2 else softmax(margins, 1) - np.eye(3)[y]
    moved = w - (0.2 * errors.T @ X + (1 - l1_ratio) * w)
    fixed_point = np.clip(np.sign(moved) * np.maximum(abs(moved) - l1_ratio, 0), lower, upper)
    np.testing.assert_allclose(w, fixed_point, atol=1e-5)
    np.testing.assert_allclose(errors.sum(axis=0), 0, atol=1e-5)
    exact = (fixed_point == 0) | (fixed_point == lower) | (fixed_point == upper)
    assert exact.any()
    assert (w[exact] == fixed_point[exact]).all()


def test_the_intercept_is_not_penalised(device):
    X, y = np.random.default_rng(0).normal(5, size=(1000, 3)), np.arange(1000) % 10 > 0
    for l1_ratio in (0, 1):
        model = tw.LogisticRegression(C=1e-14, l1_ratio=l1_ratio, device=device).fit(X, y)
        assert model.intercept_[0] == pytest.approx(np.log(9), abs=1e-9)


@pytest.mark.parametrize("hessian", [True, False])
def test_columns_of_any_scale_and_offset_reach_the_optimum(device, monkeypatch, hessian):
    monkeypatch.setattr(linear_solver, "_MAX_HESSIAN", 2048 * hessian)
    rng, scales = np.random.default_rng(1), 10.0 ** np.arange(-3, 7)
    Z = rng.normal(size=(2000, 10))
    y = Z @ rng.normal(size=10) + 2 * rng.logistic(size=2000) > 0
    X = np.column_stack([(Z + np.eye(10)[4] * 1e8) * scales, np.full(2000, 0.1)])
    model = tw.LogisticRegression(C=np.inf, device=device).fit(X, y)
    theirs = linear_model.LogisticRegression(C=np.inf, **NEWTON).fit(Z, y)
    np.testing.assert_allclose(model.coef_[0] * [*scales, 1], [*theirs.coef_[0], 0], atol=1e-7)
    np.testing.assert_allclose(model.predict_proba(X), theirs.predict_proba(Z), atol=1e-7)


@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_the_size_of_targets_and_weights_does_not_matter(table, size):
    X, y, weight = table[0], np.exp(table[1] / 3), table[2] + 1.0
    for family in ("gaussian", "poisson"):
        model = tw.GLMRegressor(family=family, alpha=0)
        wanted = model.fit(X, y, weight).predict(X)
        scaled = model.fit(X, y * size, weight * size).predict(X) / size
        np.testing.assert_allclose(scaled, wanted, rtol=1e-6, atol=1e-7)


def test_perfect_and_tiny_fits_converge():
    X = np.random.default_rng(0).normal(size=(50, 3))
    exact = tw.GLMRegressor(alpha=0).fit(X, X @ [1, 2, 3] + 4)
    np.testing.assert_allclose([*exact.coef_, exact.intercept_], [1, 2, 3, 4], atol=1e-11)
    for family in ("gaussian", "poisson", "gamma"):
        for rows in (1, 50):
            model = tw.GLMRegressor(family=family).fit(X[:rows], np.full(rows, 5.1))
            np.testing.assert_allclose(model.predict(X), 5.1)


@pytest.mark.parametrize("settings", [{"C": np.inf}, {"l1_ratio": 1}])
def test_equally_good_models_are_settled_alike(table, settings):
    X, y = table[0].assign(side=np.where(table[0].normal > 0, "l", "r")), table[1] > 1.5
    model = tw.LogisticRegression(**settings)
    assert_same(model.fit(X, y), tw.LogisticRegression(**settings).fit(X[::-1], y[::-1]), 1e-6)


def test_a_fit_that_has_not_converged_says_why(table):
    X, _, label = table
    with pytest.warns(ConvergenceWarning, match="reached max_iter=2"):
        model = tw.LogisticRegression(max_iter=2).fit(X, label)
    assert (model.converged_, model.n_iter_[0]) == (False, 2)
    with pytest.warns(ConvergenceWarning, match="classes are separable"):
        tw.LogisticRegression(C=np.inf).fit(X, X.normal > 0)
    with pytest.warns(ConvergenceWarning, match="within rounding"):
        tw.GLMRegressor(tol=0).fit(X, label)


def test_exposure_as_a_base_margin_equals_a_weighted_rate(device, table, tmp_path):
    rng, X = np.random.default_rng(0), table[0]
    exposure = rng.uniform(0.1, 2, len(X))
    claims = rng.poisson(exposure * np.exp(X.normal / 2))
    frame = X.assign(claims=claims, offset=np.log(exposure))
    frame.to_parquet(tmp_path / "policies.parquet")
    rate = tw.GLMRegressor(family="poisson", alpha=0).fit(X, claims / exposure, exposure)
    model, wanted = tw.GLMRegressor(family="poisson", alpha=0, device=device), rate.predict(X)
    assert_same(model.fit(X, claims, base_margin=frame.offset), rate)
    np.testing.assert_allclose(model.predict(X), wanted, rtol=1e-5)
    lazy = cut_at(frame, [10, 10, 900])
    for source, margin in [
        (frame, "offset"),
        (lazy, "offset"),
        (lazy[list(X)], lazy.offset),
        (tmp_path / "policies.parquet", "offset"),
    ]:
        (means,) = dask.compute(model.predict(source, base_margin=margin), scheduler="sync")
        np.testing.assert_allclose(means, wanted * exposure, rtol=1e-5)
    data = tw.Dataset(tmp_path / "policies.parquet", "claims", base_margin="offset")
    assert_same(model.fit(data), rate)
    deviance = mean_tweedie_deviance(claims, wanted * exposure, power=1)
    assert model.evaluate(data) == pytest.approx({"deviance": deviance})


def test_a_base_margin_for_each_class(table):
    X, label = table[0][["normal", "count"]].to_numpy(), table[2].to_numpy()
    slopes, weight = np.array([[1.0, 0], [0, -0.5], [-1, 0.5]]), np.arange(len(X)) % 3
    plain = tw.LogisticRegression(C=np.inf).fit(X, label, weight)
    model, margins = tw.LogisticRegression(C=np.inf), X @ slopes.T
    model.fit(da.from_array(X, 400), label, weight, base_margin=margins)
    np.testing.assert_allclose(model.coef_ + slopes, plain.coef_, atol=1e-7)
    lazy = model.predict_proba(da.from_array(X, 400), base_margin=margins)
    np.testing.assert_allclose(lazy.compute(), plain.predict_proba(X), atol=1e-7)
    with pytest.raises(ValueError, match=r"base_margin has 1 column.*3 margin"):
        model.fit(X, label, base_margin=X[:, 0])
    with pytest.raises(ValueError, match="base_margin contains NaN"):
        model.fit(X, label, base_margin=margins * np.nan)


def test_categories_match_by_value_and_unknown_ones_add_nothing(table):
    X, y, _ = table
    model = tw.GLMRegressor(alpha=0.1).fit(X, y)
    assert list(model.coef_names_[2:8]) == [
        "count",
        *(f"colour={name}" for name in ("blue", "green", "grey", "red")),
        "city=0",
    ]
    new = X[X.columns[::-1]][:3].assign(colour=pd.Categorical(["red", "pink", None]))
    design = one_hot(pd.concat([new, X]), model)[:3]
    np.testing.assert_allclose(model.predict(new), design @ model.coef_ + model.intercept_)


def test_many_levels_each_get_a_coefficient_without_expansion(device, monkeypatch):
    X = pd.DataFrame({"user": np.arange(40_000) % 20_000}).astype(str)
    y = np.arange(40_000) % 20_000 % 7 - 3.0
    model = tw.GLMRegressor(alpha=1 / 20_000, fit_intercept=False, device=device).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y / 2, atol=1e-7)
    monkeypatch.setattr(discovery, "MAX_LEVELS", 100)
    with pytest.raises(ValueError, match="'user' has more than 100 categories"):
        model.fit(X, y)


def test_each_form_of_bounds_means_the_same(table):
    X, y, _ = table
    names = tw.GLMRegressor().fit(X, y).coef_names_
    forms = [
        {"normal": (None, 0.1), "colour": (0, None)},
        [(None, 0.1), (None, None), (None, None), (0, None), (None, None)],
        ({"colour": 0}, pd.Series({0: 0.1})),
        ([None, None, None, 0, None], [0.1, *[np.inf] * 4]),
        (np.where(["colour" in name for name in names], 0, -np.inf), {"normal": 0.1}),
    ]
    first, *others = (tw.GLMRegressor(alpha=0.01, bounds=form).fit(X, y) for form in forms)
    assert (first.coef_[0], first.coef_[3:7].min()) == (0.1, 0)
    for other in others:
        assert_same(first, other, 1e-12)
    pinned = tw.GLMRegressor(bounds={"colour=red": (2, 2), "colour": (0, 0)}).fit(X, y)
    assert list(pinned.coef_[3:7]) == [0, 0, 0, 2]


def sparse_table(rows, width, density):
    rng = np.random.default_rng(0)
    X = sparse.random_array((rows, width), density=density, rng=rng, format="csr")
    return X, X @ rng.normal(size=width) + rng.normal(size=rows) > 0, rng.integers(0, 3, rows)


def test_sparse_matrices_give_the_dense_model(device):
    X, y, weight = sparse_table(2000, 30, 0.1)
    dense = tw.LogisticRegression().fit(X.toarray(), y, weight)
    model = tw.LogisticRegression(device=device)
    lazy = da.from_array(sparse.csr_matrix(X), (700, 30), asarray=False)
    for form in (X.tocsc(), sparse.coo_matrix(X), lazy):
        assert_same(model.fit(form, y, weight), dense)
        (margins,) = dask.compute(model.decision_function(form), scheduler="sync")
        np.testing.assert_allclose(margins, dense.decision_function(X.toarray()), atol=1e-7)
    with dask.config.set({"tallywood.memory.host": "400kB", "tallywood.memory.device": "400kB"}):
        assert_same(model.fit(X, y, weight), dense)
    assert model.evaluate(X, y, metrics="auc")["auc"] == pytest.approx(roc_auc_score(y, margins))


def test_a_wide_sparse_matrix_stays_sparse():
    X, y, _ = sparse_table(20_000, 100_000, 1e-4)
    tw.LogisticRegression().fit(X[:100], y[:100])  # compiles
    tracemalloc.start()
    model = tw.LogisticRegression().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # dense, it would take 16 GB
    errors = expit(model.decision_function(X)) - y
    np.testing.assert_allclose(X.T @ errors, -model.coef_[0], atol=1e-6)


@pytest.mark.gpu
def test_cupy_in_gives_cupy_out():
    import cupy
    import cupyx.scipy.sparse

    X, y, weight = sparse_table(2000, 30, 0.1)
    wanted = tw.LogisticRegression(device="cpu").fit(X, y, weight)
    for form in (cupy.asarray(X.toarray()), cupyx.scipy.sparse.csc_matrix(X.tocsc())):
        model = tw.LogisticRegression().fit(form, cupy.asarray(y), cupy.asarray(weight))
        assert_same(model, wanted)
        np.testing.assert_allclose(model.predict_proba(form).get(), wanted.predict_proba(X), 1e-6)


def test_a_missing_or_infinite_number_names_its_column(device, table):
    X, y, _ = table
    model, gap = tw.GLMRegressor(device=device).fit(X, y), X.index != 700
    for broken, cause in [
        (X.assign(count=X["count"].astype("Int64").where(gap)), "'count' contains NaN or missing"),
        (X.assign(skewed=X.skewed.where(gap, np.inf)), "'skewed' contains infinity"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.predict(broken)
        with pytest.raises(ValueError, match=cause):
            model.fit(broken, y)
    with pytest.raises(ValueError, match="Column 2 contains NaN"):
        model.fit(sparse.csr_array([[0, 1, 0], [1, 0, np.nan]]), [0, 1])
    with pytest.raises(ValueError, match="indices outside its shape"):
        model.fit(sparse.csr_array(([1.0, 1.0], [0, 9], [0, 1, 2]), (2, 3)), [0, 1])
    with pytest.raises(OverflowError, match="'normal' has values too large"):
        model.fit(X.assign(normal=X.normal * 1e200), y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (tw.LogisticRegression(C=0), "C must be"),
        (tw.LogisticRegression(l1_ratio=2), "l1_ratio must be"),
        (tw.GLMRegressor(family="binomial"), "family must be"),
        (tw.GLMRegressor(family="poisson", power=1.5), "has power 1, not 1.5"),
        (tw.GLMRegressor(power=0.5), "power must be 0, or at least 1"),
        (tw.GLMRegressor(power=1, link="identity"), "link must be"),
        (tw.GLMRegressor(family="gamma"), "targets that are above zero.*such as 0"),
        (tw.GLMRegressor(bounds=(0, {"count": -1})), r"coefficient 2 \('count'\)"),
        (tw.GLMRegressor(bounds={"color": (0, 1)}), "Did you mean 'colour'"),
        (tw.GLMRegressor(bounds=([0, 0], None)), "has 5 columns"),
        (tw.GLMRegressor(bounds=(np.nan, 1)), "contains NaN"),
        (tw.GLMRegressor(bounds="positive"), "bounds must be"),
    ],
)
def test_bad_settings_are_refused(table, model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(table[0], table[2])


def test_saved_and_pickled_models_predict_the_same(table, tmp_path):
    X, _, label = table
    bounds = {"normal": (np.float32(0), None)}
    for model in (tw.LogisticRegression(bounds=bounds), tw.GLMRegressor(power=1.2, l1_ratio=1)):
        model.fit(X, label).save(tmp_path / "model.tw")
        for copy in (tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(copy.predict(X), model.predict(X))
            assert (copy.n_iter_, copy.converged_) == (model.n_iter_, True)
            assert_same(copy.fit(X, label), model)


def test_a_checkpoint_resumes_and_belongs_to_its_fit(table, tmp_path):
    X, _, label = table
    whole = tw.LogisticRegression().fit(X, label)
    with pytest.warns(ConvergenceWarning):
        stopped = tw.LogisticRegression(max_iter=9).fit(X, label, checkpoint=tmp_path)
    with pytest.warns(ConvergenceWarning):
        again = tw.LogisticRegression(max_iter=0).fit(X, label, checkpoint=tmp_path)
    assert_same(again, stopped, 1e-12)
    assert_same(tw.LogisticRegression().fit(X, label, checkpoint=tmp_path), whole, 1e-6)
    with pytest.raises(ValueError, match=r"C=1\.0, not 2"):
        tw.LogisticRegression(C=2).fit(X, label, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="other training data"):
        tw.LogisticRegression().fit(X, label, base_margin=np.eye(3)[label], checkpoint=tmp_path)


def test_a_dataset_is_read_once_for_all_linear_fits(table, tmp_path):
    path = tmp_path / "rows.parquet"
    table[0].assign(y=table[2]).to_parquet(path)
    data = tw.Dataset(path, "y")
    tw.GLMRegressor().fit(data)
    path.unlink()
    model = tw.GLMRegressor(family="poisson", l1_ratio=0.5, alpha=0.01)
    assert_same(model.fit(data), tw.GLMRegressor(**model.get_params()).fit(table[0], table[2]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model",
    [tw.LogisticRegression(), tw.GLMRegressor(), tw.GLMRegressor(family="poisson")],
    ids=str,
)
def test_estimator_checks(model):
    results = check_estimator(model, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
