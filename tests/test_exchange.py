"""Every way of summing histograms over 2, 4 and 8 ranks gives the model of one process."""

from contextlib import contextmanager

import dask
import numpy as np
import pytest
from scipy import sparse
from support import assert_same_model, cluster, cut_at, mixed_table

import tallywood as tw
from tallywood.cluster import wire
from tallywood.data import packed_codes
from tallywood.trees import exchange, grower, picks

ROWS = 1500
SAMPLED = {"subsample": 0.7, "colsample_bylevel": 0.8, "colsample_bynode": 0.6}
CONSTRAINED = {
    "monotone_constraints": {"skewed": 1, "x9": -1},
    "interaction_constraints": [["normal", "colour", "x9"], ["skewed", "gappy", "x9", "x3"]],
    "min_child_samples": 9,
    "max_delta_step": 1.5,
}
LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0}
SETTINGS = {
    "plain": {"max_depth": 5},
    "everything": SAMPLED | CONSTRAINED | LEAF_WISE | {"colsample_bytree": 0.8},
    "most ranks have no feature": {"colsample_bytree": 0.1, "gamma": 3.0},
    "no split": {"min_child_weight": ROWS, "colsample_bytree": 0.3, "base_score": 0},
    "deep": {"max_depth": 14, "n_estimators": 1, "min_child_weight": 0, "reg_lambda": 0},
    "refitted": {"objective": "absolute_error", **CONSTRAINED},
}
TEAMS = [
    *((ranks, "cpu") for ranks in (2, 4, 8)),
    *(pytest.param((ranks, "cuda"), marks=pytest.mark.gpu) for ranks in (2, 4, 8)),
]


@pytest.fixture(scope="module", params=TEAMS, ids=lambda team: f"{team[1]}{team[0]}")
def team(request):
    ranks, device = request.param
    with cluster(ranks, processes=device == "cuda") as client:
        yield client, device, ranks


@contextmanager
def taking(client, expected, wide=True):
    """Checks which exchange the workers take. With `wide`, any table counts as wide."""

    def watch():
        honest, exchange.kept = grower.Grower.start, (exchange.WIDE_CELLS, grower.Grower.start)

        def start(self, *arguments):
            assert type(self.exchange) is expected
            honest(self, *arguments)

        grower.Grower.start = start
        exchange.WIDE_CELLS = 0 if wide else exchange.WIDE_CELLS

    def restore():
        exchange.WIDE_CELLS, grower.Grower.start = vars(exchange).pop("kept")

    # Workers that are threads of this process share its modules.
    workers = list(client.nthreads())[: None if client.cluster.processes else 1]
    client.run(watch, workers=workers)
    try:
        with client.as_current():
            yield
    finally:
        client.run(restore, workers=workers)


def table(rows=ROWS):
    """`twin` ties with `normal`, on another rank."""
    X, y, _ = mixed_table(rows)
    more = np.random.default_rng(1).normal(size=(10, rows))
    X = X.assign(**{f"x{at}": column for at, column in enumerate(more)}, twin=X.normal)
    return X.assign(y=y + X.normal + more[3] - np.sin(more[9]))


def fit(X, y, device, **settings):
    settings = {"n_estimators": 2, "max_depth": 4, "device": device, **settings}
    return tw.BoostingRegressor(**settings).fit(X, y)


@pytest.mark.parametrize("wide", [True, False], ids=["wide", "narrow"])
def test_ranks_give_the_model_of_one_process(team, wide):
    client, device, ranks = team
    frame = table()
    chosen = list(SETTINGS.values())[: 1 if not wide else 3 if ranks > 2 else None]
    narrow = exchange.Exchange if device == "cuda" else exchange.ExchangeByFeature
    expected = [fit(frame, "y", device, **settings) for settings in chosen]
    with (
        taking(client, exchange.OverlappedExchange if wide else narrow, wide),
        tw.Dataset(frame, target="y") as data,
    ):
        for settings, model in zip(chosen, expected, strict=True):
            assert_same_model(fit(data, None, device, **settings), model)


def test_sparse_and_packed_pages_are_shared_out_too(team, monkeypatch):
    client, device, ranks = team
    if ranks > 2:
        pytest.skip("two ranks take every path")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 45)) * (rng.random((600, 45)) < np.linspace(0.02, 0.5, 45))
    y = X @ rng.normal(size=45)
    settings = {"colsample_bytree": 0.5, "min_child_samples": 4}
    cases = [(sparse.csr_array(X), {}), (sparse.csr_array(X), settings)]
    cases += [(X, {"max_bin": 16}), (X, settings | {"max_bin": 16})]
    expected = [fit(rows, y, device, **settings) for rows, settings in cases]
    monkeypatch.setattr(packed_codes, "LEAST_ROWS", 0)
    with taking(client, exchange.OverlappedExchange):
        for (rows, settings), model in zip(cases, expected, strict=True):
            assert_same_model(fit(rows, y, device, **settings), model)
        with dask.config.set({"tallywood.debug": True}):
            assert_same_model(fit(X, y, device, max_bin=16), expected[2])


def test_only_one_rank_tallies_the_features_that_are_left_out(team):
    """As when the others alone have room for a copy of the sampled ones."""
    client, device, ranks = team
    if ranks > 2 or device == "cpu":
        pytest.skip("two GPU ranks take this path")
    X = np.random.default_rng(0).normal(size=(600, 30))
    settings = {"colsample_bytree": 0.5, "n_estimators": 5}
    expected, one = fit(X, X.sum(axis=1), device, **settings), list(client.nthreads())[:1]

    def limit(share):
        picks._MOST_COPIED = share

    client.run(limit, 0, workers=one)
    try:
        with client.as_current():
            assert_same_model(fit(X, X.sum(axis=1), device, **settings), expected)
    finally:
        client.run(limit, picks._MOST_COPIED, workers=one)


def test_a_rank_with_pages_on_disk_keeps_all_from_overlapping(team):
    client, device, ranks = team
    if ranks > 2:
        pytest.skip("two ranks take every path")
    frame = table(30_000)
    expected = fit(frame, "y", device, max_bin=40)
    limits = {"tallywood.memory.device": "800kB", "tallywood.memory.host": "800kB"}
    with taking(client, exchange.ExchangeByFeature), dask.config.set(limits):
        assert_same_model(fit(cut_at(frame, [100]), "y", device, max_bin=40), expected)


def test_an_error_beside_the_tallies_stops_all_ranks(team, monkeypatch):
    client, device, ranks = team
    if device == "cuda" or ranks > 4:
        pytest.skip("only CPU workers search in a thread, and four show it")
    honest = exchange.ExchangeByFeature._search

    def search(self, fresh, step, *rest):
        if self._collective.rank == ranks - 1 and step.first_child > 3:
            raise ZeroDivisionError("planted")
        honest(self, fresh, step, *rest)

    frame = table(300)
    expected = fit(frame, "y", device)
    with taking(client, exchange.OverlappedExchange), tw.Dataset(frame, target="y") as data:
        monkeypatch.setattr(exchange.ExchangeByFeature, "_search", search)
        with pytest.raises(ZeroDivisionError, match="planted"):
            fit(data, None, device)
        monkeypatch.undo()
        assert_same_model(fit(data, None, device), expected)


def test_shortened_sums_come_back_whole():
    rng = np.random.default_rng(0)
    edges = [0, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, 2**63 - 1, -(2**63)]
    rows = np.zeros((3 + len(edges), 205), np.int64)
    rows[1], rows[2] = rng.integers(-(2**31), 2**31, 205), rng.integers(-(2**63), 2**63, 205)
    rows[3:, 77] = edges
    for chosen, most in ((rows[:1], 7), (rows[1:2], 207), (rows[2:3], 407), (rows, 1300)):
        room, sums = np.empty(wire.longest(len(chosen), 200), np.int32), chosen[:, :200] | 1
        expected = sums + chosen[:, 5:]
        used = wire.shorten(chosen, 5, 205, room, False)
        wire.add_shortened(room[:used], sums)
        np.testing.assert_array_equal(sums, expected)
        assert used <= min(most, len(room))
