"""Linear models at their default tolerance on unscaled public data, against Newton solvers."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model

import tallywood as tw

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
NEWTON = {"solver": "newton-cholesky", "tol": 1e-13, "max_iter": 200}


def split(frame):
    X = frame.drop(columns=["target", "exposure"], errors="ignore")
    return X, frame.target.to_numpy(float), frame.get("exposure")


def one_hot(X, model):
    return pd.get_dummies(X, prefix_sep="=", dtype=float)[model.coef_names_].to_numpy(float)


def assert_matches(model, theirs, design, atol):
    """A coefficient of a column with large values must be the more exact."""
    sizes = np.maximum(design.std(axis=0), 1)
    np.testing.assert_allclose(model.coef_ * sizes, theirs.coef_ * sizes, rtol=0, atol=atol)
    np.testing.assert_allclose(model.intercept_, theirs.intercept_, rtol=0, atol=10 * atol)


def test_adult(device, real_data):
    X, y, _ = split(real_data("adult")[0])
    model = tw.LogisticRegression(device=device).fit(X, y)
    design = one_hot(X, model)
    assert_matches(model, linear_model.LogisticRegression(**NEWTON).fit(design, y), design, 1e-6)
    assert model.n_iter_[0] < 40


@pytest.mark.parametrize(
    ("name", "power"), [("bemtpl97_frequency", 1), ("aus_auto_claims", 1.5), ("aus_auto_claims", 2)]
)
def test_insurance(device, real_data, name, power):
    frame = real_data(name)[0]
    X, y, exposure = split(frame[frame.target > 0] if power == 2 else frame)
    model = tw.GLMRegressor(power=power, alpha=1e-4, device=device).fit(X, y / exposure, exposure)
    design = one_hot(X, model)
    theirs = linear_model.TweedieRegressor(power=power, alpha=1e-4, **NEWTON)
    assert_matches(model, theirs.fit(design, y / exposure, exposure), design, 1e-6)


@pytest.mark.parametrize(
    ("name", "family", "alpha", "bounded"),
    [
        ("adult", "binomial", 1e-3, False),
        ("bemtpl97_frequency", "poisson", 1e-3, True),
        ("aus_auto_claims", "tweedie", 0.1, True),
    ],
)
def test_elastic_net_and_bounds_match_glum(real_data, name, family, alpha, bounded):
    glum = pytest.importorskip("glum")
    X, y, exposure = split(real_data(name)[1])
    offset = None if exposure is None else np.log(exposure.to_numpy())
    common = {"l1_ratio": 0.5, "bounds": (0, 0.1) if bounded else None}
    if family == "binomial":
        model = tw.LogisticRegression(C=1 / (alpha * len(y)), **common)
    else:
        model = tw.GLMRegressor(family=family, alpha=alpha, **common)
    design = one_hot(X, model.fit(X, y, base_margin=offset))
    ends = np.zeros(design.shape[1]), np.full(design.shape[1], 0.1)
    theirs = glum.GeneralizedLinearRegressor(
        family=glum.TweedieDistribution(1.5) if family == "tweedie" else family,
        alpha=alpha,
        l1_ratio=0.5,
        gradient_tol=1e-10,
        **dict(zip(("lower_bounds", "upper_bounds"), ends if bounded else (), strict=False)),
    ).fit(design, y, offset=offset)
    theirs.coef_ = theirs.coef_.reshape(model.coef_.shape)
    assert_matches(model, theirs, design, 1e-6)
    assert (model.coef_ == 0).any()
    np.testing.assert_array_equal(model.coef_ == 0, theirs.coef_ == 0)
