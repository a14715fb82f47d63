import io
import pickle
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import assert_same_model, cut_at, mixed_table

import tallywood as tw
from tallywood import progress
from tallywood.device import gpu_count


@parametrize_with_checks(
    [tw.BoostingClassifier(n_estimators=20), tw.BoostingRegressor(n_estimators=20)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.array([7, -3, 2**62]),
        np.array([3, 1], "u1"),
        np.array([1.0, 5.0], "f4"),
        np.array(["pear", "apple", "fig"], object),
        np.array(["2021-01-01", "2020-01-01"], "M8[ns]"),
        np.array(["2021-01-01", "2020-01-01"], "M8[D]"),
        np.array([b"yes", "né".encode()]),
    ],
    ids=str,
)
def test_labels_of_any_type_come_back_as_they_went_in(device, labels, tmp_path):
    X = np.tile(np.arange(len(labels)), 20)[:, None]
    y = labels[X[:, 0]]
    tw.BoostingClassifier(n_estimators=5, device=device).fit(X, y).save(tmp_path / "m.tw")
    model = tw.load(tmp_path / "m.tw")
    np.testing.assert_array_equal(model.classes_, np.sort(labels), strict=True)
    np.testing.assert_array_equal(model.predict(X), y, strict=True)


@pytest.mark.parametrize("kind", [object, "category"])
def test_date_objects_as_labels_come_back_as_dates(kind):
    X, y = np.arange(40)[:, None] % 2, [date(2020, 1, 1), date(2021, 5, 5)] * 20
    model = tw.BoostingClassifier(n_estimators=3).fit(X, pd.Series(y, dtype=kind))
    assert model.predict(X).tolist() == y


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_classification_metrics_match_scikit_learn(device, classes, weighted):
    X, _, label = mixed_table(1200)
    y = label.clip(upper=classes - 1)
    w = np.random.default_rng(0).uniform(0, 2, 400) if weighted else None
    model = tw.BoostingClassifier(
        n_estimators=2, max_depth=3, eval_metric=["logloss", "error", "auc"], device=device
    )
    held = cut_at(X[800:], [3, 390]), cut_at(y[800:], [3, 390])
    model.fit(X[:800], y[:800], eval_set=[held], sample_weight_eval_set=[w])
    p, y = model.predict_proba(X[800:]), y[800:]
    scores = p[:, 1] if classes == 2 else p
    expected = {
        "logloss": metrics.log_loss(y, p, sample_weight=w),
        "error": 1 - metrics.accuracy_score(y, p.argmax(axis=1), sample_weight=w),
        "auc": metrics.roc_auc_score(
            y, scores, sample_weight=w, multi_class="ovr", average="weighted"
        ),
    }
    last = {name: values[-1] for name, values in model.evals_result()["validation_0"].items()}
    assert last == pytest.approx(expected, rel=1e-12)
    assert model.evaluate(*held, w) == last


def test_regression_metrics_match_scikit_learn(device):
    X, y, _ = mixed_table(500)
    model = tw.BoostingRegressor(n_estimators=4, eval_metric=["rmse", "mae"], device=device)
    found = model.fit(X, y, eval_set=[(X, y)]).evals_result()["validation_0"]
    assert found["rmse"][-1] == pytest.approx(metrics.root_mean_squared_error(y, model.predict(X)))
    assert found["mae"][-1] == pytest.approx(metrics.mean_absolute_error(y, model.predict(X)))
    assert model.score(cut_at(X, [7]), cut_at(y, [7])) == pytest.approx(model.score(X, y))


@pytest.mark.parametrize(("metric", "best"), [("logloss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_keeps_the_best_round(device, metric, best):
    X, y, _ = mixed_table(600)
    y, settings = y > 1.5, {"learning_rate": 0.6, "device": device}
    model = tw.BoostingClassifier(
        n_estimators=500, early_stopping_rounds=3, eval_metric=metric, **settings
    )
    model.fit(X[:300], y[:300], eval_set=[(X[:300], y[:300]), (X[300:], y[300:])])
    curve = model.evals_result()["validation_1"][metric]
    assert model.best_iteration == best(curve) == len(curve) - 4
    assert model.best_score == curve[model.best_iteration]
    short = tw.BoostingClassifier(n_estimators=model.best_iteration + 1, **settings)
    assert_same_model(model, short.fit(X[:300], y[:300]))


def test_an_xgboost_script_runs(capsys):
    X, _, label = mixed_table(300)
    model = tw.BoostingClassifier(
        n_estimators=3, n_jobs=-1, tree_method="hist", enable_categorical=True, max_depth=None,
        objective="multi:softprob", eval_metric="mlogloss", random_state=42, verbosity=0,
    )  # fmt: skip
    model.fit(X, label, eval_set=[(X, label)], verbose=2)
    assert [line[:25] for line in capsys.readouterr().out.splitlines()] == [
        "[0]\tvalidation_0-mlogloss",
        "[2]\tvalidation_0-mlogloss",
    ]
    assert model.feature_importances_.sum() == pytest.approx(1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "setting",
    [
        {"max_bin": 1}, {"max_bin": 257}, {"n_estimators": 0}, {"max_depth": 2.5}, {"gamma": -1},
        {"learning_rate": np.nan}, {"tree_method": "exact"}, {"objective": "rank:ndcg"},
        {"eval_metric": "rmse"}, {"device": "tpu"}, {"early_stopping_rounds": 2}, {"base_score": 1},
        {"enable_categorical": False}, {"missing": "NA"},
    ],
    ids=str,
)  # fmt: skip
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        tw.BoostingClassifier(**setting).fit(pd.DataFrame({"c": ["a", "b"]}), [0, 1])


def test_bad_validation_sets_are_refused():
    X, model = (
        np.arange(4.0)[:, None],
        tw.BoostingClassifier(eval_metric="auc", early_stopping_rounds=2),
    )
    with pytest.raises(ValueError, match="label 5, which is not among the training classes"):
        model.fit(X, [0, 1, 0, 1], eval_set=[(X, [0, 1, 5, 1])])
    with pytest.raises(ValueError, match="one class"):
        model.fit(X, [0, 1, 0, 1], eval_set=[(X, [1, 1, 1, 1])])


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(RuntimeError, match="usable CUDA GPUs"):
        tw.BoostingRegressor(device=f"cuda:{gpu_count()}").fit([[1.0]], [1.0])


@pytest.mark.parametrize("terminal", [False, True])
def test_long_fits_show_a_bar_only_on_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TERM"):
        monkeypatch.delenv(name, raising=False)
    X, y, _ = mixed_table(200)
    tw.BoostingRegressor(n_estimators=30).fit(X, y, eval_set=[(X, y)])
    assert (
        ("30/30" in screen.getvalue() and "rmse" in screen.getvalue())
        if terminal
        else not screen.getvalue()
    )
