"""One forest on any number of worker processes, and after losing one."""

import os

import numpy as np
import pytest
from support import assert_same_model, cluster, cut_at, mixed_table

import tallywood as tw


@pytest.fixture(
    scope="module", params=[(3, "cpu"), pytest.param((2, "cuda"), marks=pytest.mark.gpu)], ids=str
)
def team(request):
    workers, device = request.param
    with cluster(workers) as client:
        yield client, device


@pytest.mark.parametrize(
    "model",
    [
        tw.ForestClassifier(3, criterion="entropy", class_weight="balanced", oob_score=True),
        tw.ForestRegressor(3, max_leaf_nodes=200, max_features=2, oob_score=True),
    ],
    ids=["classes", "numbers"],
)
def test_any_layout_of_a_sorted_table_gives_one_forest(team, model):
    client, device = team
    X, y, label = mixed_table(16_000)
    frame = X.assign(
        y=label if model.is_classifier else y, w=np.random.default_rng(0).random(len(X))
    )
    frame = frame.sort_values("y", ignore_index=True)
    reference = type(model)(**{**model.get_params(), "device": "cpu"}).fit(frame, "y", "w")
    for source in (frame, cut_at(frame, [0, 1, 1, 9000, 15_990]), cut_at(frame, [])):
        with client.as_current():
            model.set_params(device=device).fit(source, "y", "w")
        assert_same_model(model, reference)
        assert model.oob_score_ == reference.oob_score_


def test_more_workers_than_rows(team):
    client, device = team
    with client.as_current():
        model = tw.ForestRegressor(2, bootstrap=False, device=device).fit([[0], [1]], [3, 5])
    assert model.predict([[0], [1]]).tolist() == [3, 5]


def test_a_lost_worker_changes_nothing(team):
    def die_in_the_second_batch():
        from tallywood.trees.forest_grower import ForestGrower

        grow = ForestGrower.grow

        def fatal(self, sampling, trees, *limits):
            return os._exit(1) if trees.start else grow(self, sampling, trees, *limits)

        ForestGrower.grow = fatal

    client, device = team
    X, _, label = mixed_table(600)
    doomed = sorted(client.nthreads())[-1]
    client.run(die_in_the_second_batch, workers=[doomed])
    with client.as_current():
        model = tw.ForestClassifier(130, max_depth=5, device=device)
        model.fit(cut_at(X, [200, 400]), cut_at(label, [200, 400]))
    assert doomed not in client.nthreads()
    assert_same_model(model, tw.ForestClassifier(130, max_depth=5, device="cpu").fit(X, label))
