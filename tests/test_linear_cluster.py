"""Linear models agree between worker counts and memory tiers, and outlive a lost worker."""

import os
import time

import dask
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from support import cluster, cut_at, mixed_table

import tallywood as tw
from tallywood.optimize import linear_solver
from tallywood.optimize.linear_training import LinearTraining

REAL = {
    "adult": tw.LogisticRegression(),
    "bemtpl97_frequency": tw.GLMRegressor(family="poisson", alpha=1e-4, l1_ratio=0.5),
    "aus_auto_claims": tw.GLMRegressor(family="tweedie", alpha=0.01, bounds=(-0.2, None)),
}


@pytest.fixture(scope="module")
def client():
    with cluster(3) as client:
        yield client


def assert_agree(model, other):
    np.testing.assert_allclose(model.coef_, other.coef_, rtol=0, atol=1e-6)
    np.testing.assert_allclose(model.intercept_, other.intercept_, rtol=0, atol=1e-6)


def labelled(rows=3000):
    X, _, label = mixed_table(rows)
    return X.drop(columns="gappy").assign(target=label).sort_values("target", ignore_index=True)


@pytest.mark.parametrize("name", REAL)
def test_one_worker_three_workers_and_all_tiers_agree(device, client, real_data, name):
    frame, model = (
        real_data(name)[0][: 50_000 if "aus" in name else 25_000],
        clone(REAL[name]).set_params(device=device),
    )
    margin = "exposure" if "exposure" in frame else None
    frame = frame.assign(exposure=np.log(frame.exposure)) if margin else frame
    alone = clone(model).fit(frame, "target", base_margin=margin)
    with client.as_current():
        assert_agree(
            model.fit(cut_at(frame, [7, 9000, 30_000]), "target", base_margin=margin), alone
        )
    data = tw.Dataset(frame, "target", base_margin=margin)
    with dask.config.set({"tallywood.memory.host": "1MB", "tallywood.memory.device": "700kB"}):
        assert_agree(model.fit(data), alone)
    assert "on disk" in repr(data)


def test_empty_workers_and_classes_on_one_worker(device, client):
    frame, model = labelled(), tw.LogisticRegression(l1_ratio=0.5, device=device)
    alone = clone(model).fit(frame, "target")
    with client.as_current():
        for cuts in ([], [0, 500, 500, 2900]):
            assert_agree(model.fit(cut_at(frame, cuts), "target"), alone)
        scores = model.evaluate(cut_at(frame, [900]), "target", metrics=["mlogloss", "auc"])
    assert scores == pytest.approx(alone.evaluate(frame, "target", metrics=["mlogloss", "auc"]))


def test_a_sparse_matrix_is_spread_over_the_workers(client):
    X = sparse.random_array((900, 50), density=0.1, rng=np.random.default_rng(0))
    y, model = X @ np.arange(50.0), tw.GLMRegressor(alpha=0.01, device="cpu")
    with client.as_current():
        model.fit(X, y)
    assert_agree(model, clone(model).fit(X, y))


def test_one_workers_error_stops_all(client):
    frame, model = (
        labelled().assign(y=np.arange(3000.0) - 1),
        tw.GLMRegressor(power=1, device="cpu"),
    )
    with client.as_current():
        with pytest.raises(ValueError, match=r"targets that are zero or more.*such as -1"):
            model.fit(cut_at(frame, [1000, 2000]), "y")
        assert model.fit(cut_at(frame, [1000, 2000]), "target").converged_


def test_a_fit_goes_on_from_where_a_worker_was_lost(client, monkeypatch, tmp_path):
    def die_once_while_iterating(marker):
        descend = linear_solver._Solver._descend

        def dying(solver, *arguments):
            if solver.iterations and not marker.exists():
                marker.touch()
                while not marker.with_name("heard").exists():
                    time.sleep(0.02)
                os._exit(1)
            return descend(solver, *arguments)

        linear_solver._Solver._descend = dying

    starts, marker = [], tmp_path / "lost"
    keep, long_task = LinearTraining.keep, LinearTraining.long_task

    def keep_and_let_die(training, update):
        keep(training, update)
        (tmp_path / "heard").touch()

    def note_the_start(training, shares):
        starts.append(training.progress())
        return long_task(training, shares)

    frame, model = labelled(), tw.LogisticRegression(device="cpu")
    alone = clone(model).fit(frame, "target")
    monkeypatch.setattr(LinearTraining, "keep", keep_and_let_die)
    monkeypatch.setattr(LinearTraining, "long_task", note_the_start)
    client.run(die_once_while_iterating, marker)
    with client.as_current():
        model.fit(cut_at(frame, [1000, 2000]), "target")
    assert marker.exists()
    assert starts[0] == 0 < starts[-1]
    assert_agree(model, alone)
