"""How often a source is read, and that the way it is read leaves no trace."""

import weakref
from collections import Counter
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_same_model, cut_at, mixed_table

import tallywood as tw
from tallywood.cluster.graphs import plan
from tallywood.cluster.team import current_team
from tallywood.cluster.worker import WorkerLost
from tallywood.data import bundles, passes, surveyor
from tallywood.data.binned import training_table


def regressor(**settings):
    return tw.BoostingRegressor(**{"n_estimators": 2, "max_depth": 3, "subsample": 0.7, **settings})


def fingerprint(source, device, *sides):
    data, team = tw.Dataset(source, sides[0], weight=sides[1]), current_team(device, None)
    settings = {"max_bin": 256, "missing": np.nan, "classes": False, "verify": True}
    return training_table(data, team, **settings)[1].fingerprint


def counted(parts):
    """A Dask frame of these partitions, and how often each has been computed."""
    reads = Counter()

    def read(number):
        reads[number] += 1
        return parts(number, reads[number])

    return dd.from_map(read, range(8), meta=parts(0, 0).iloc[:0]), reads


def wide_rows(number, _):
    rng = np.random.default_rng(number)
    frame = pd.DataFrame(rng.integers(0, 900, (400, 20)) / 8).add_prefix("x")
    return frame.assign(close=np.append(1e3 + rng.random(399) / 1e7, 1e-200), y=frame.x0)


def test_a_table_that_fits_is_read_once_even_for_a_closer_look(device):
    frame, reads = counted(wide_rows)
    model = regressor(device=device).fit(frame, "y")
    assert reads == dict.fromkeys(range(8), 1)
    assert model.model_.binning.bins[-1] == 256


def test_no_more_raw_rows_are_kept_than_training_takes(device, monkeypatch):
    expected = regressor(device="cpu").fit(counted(wide_rows)[0], "y")
    monkeypatch.setattr(surveyor, "_KEPT_ANYWAY", 0)
    frame, reads = counted(wide_rows)
    assert_same_model(regressor(device=device).fit(frame, "y"), expected)
    assert list(reads.values()).count(1) == 4  # a raw row has 176 bytes, and 91 are allowed


def test_rows_from_two_runs_of_a_graph_are_never_mixed(monkeypatch):
    monkeypatch.setattr(surveyor, "_KEPT_ANYWAY", 0)
    frame, reads = counted(lambda number, turn: wide_rows(number + 8 * turn, 0))
    model = regressor(device="cpu").fit(frame, "y")
    last = pd.concat([wide_rows(number + 8 * reads[number], 0) for number in range(8)])
    assert_same_model(model, regressor(device="cpu").fit(last, "y"))


def test_a_file_that_changes_between_readings_is_an_error(tmp_path, monkeypatch):
    def change_and_count(*arguments):
        wide_rows(9, 0).to_parquet(tmp_path / "0.parquet")
        return honest(*arguments)

    for number in range(2):
        wide_rows(number, 0).to_parquet(tmp_path / f"{number}.parquet")
    honest = surveyor.count_blocks
    monkeypatch.setattr(surveyor, "count_blocks", change_and_count)
    monkeypatch.setattr(surveyor, "_KEPT_ANYWAY", 0)
    with pytest.raises(RuntimeError, match="data changed while it was being read"):
        regressor(device="cpu").fit(tmp_path, "y")


@pytest.mark.parametrize("kind", ["frame", "files", "array", "short of memory"])
def test_tiny_partitions_are_joined_and_leave_no_trace(device, kind, tmp_path, monkeypatch):
    X, y, _ = mixed_table(1500)
    X["colour"] = X.colour.astype("string")
    rng = np.random.default_rng(0)
    weight = np.where(np.arange(1500) // 100 == 3, 0, rng.integers(0, 3, 1500))
    cuts, sides = sorted(rng.integers(0, 1500, 70) // 5 * 5), ("y", "w")
    whole = X.assign(y=y, w=weight)
    source = cut_at(whole, cuts)
    if kind == "files":
        for number, rows in enumerate(np.split(np.arange(1500), cuts)):
            whole.iloc[rows].to_parquet(tmp_path / f"{number}.parquet")
        source = tmp_path
    if kind == "array":
        whole, sides = X.iloc[:, :4].to_numpy(), (y.to_numpy(), weight)
        source, sides = da.from_array(whole, (21, 4)), (da.from_array(sides[0], 37), weight)
    expected = regressor(device="cpu").fit(whole, *sides), fingerprint(whole, "cpu", *sides)

    sizes, honest = [], bundles.Bundle.read
    monkeypatch.setattr(
        bundles.Bundle,
        "read",
        lambda own, *rest: sizes.append(len(own.members)) or honest(own, *rest),
    )
    tight = {f"tallywood.memory.{'host' if device == 'cpu' else 'device'}": "500kB"}
    with dask.config.set(tight if kind == "short of memory" else {}):
        assert_same_model(regressor(device=device).fit(source, *sides), expected[0])
        assert fingerprint(source, device, *sides) == expected[1]
    if kind == "array":  # its sizes are known, so the graph joins its blocks
        assert sizes == [1, 1]
    else:
        assert max(sizes) > (5 if kind == "short of memory" else 50)


@pytest.mark.gpu
def test_tiny_cudf_partitions_keep_every_kind_of_column():
    cudf = pytest.importorskip("cudf")
    rng, rows = np.random.default_rng(0), 2000
    X, y, _ = mixed_table(rows)
    X["day"] = pd.to_datetime(rng.integers(0, 900, rows), unit="D", utc=True).tz_convert(
        "Asia/Tokyo"
    )
    X["count"] = pd.array(rng.choice([1, 2, 7, None], rows), "Int32")
    X["size"] = pd.Categorical(rng.choice(["s", "m", "l", None], rows), ["s", "m", "l"])
    X["flag"], X["wait"] = rng.random(rows) < 0.3, pd.to_timedelta(rng.integers(0, 9, rows), "h")
    y = y + 3 * (X["size"] == "s") + X["count"].fillna(4).astype(float) + X.day.dt.month / 4
    whole = X.assign(y=y)
    spans = pairwise([0, 0, *range(40, 1600, 40), 1600, 1600, 1600, 1601, rows])
    pieces = [cudf.from_pandas(whole.iloc[start:stop]) for start, stop in spans]
    for piece in (*pieces[20:30], pieces[35], pieces[41]):  # the same labels under other codes
        piece["size"] = piece["size"].cat.reorder_categories(["l", "s", "m"])
    source = dd.from_map(
        pieces.__getitem__, range(len(pieces)), meta=pieces[1][:0], enforce_metadata=False
    )
    expected = regressor(device="cpu").fit(whole, "y")
    assert_same_model(regressor(device="cuda").fit(source, "y"), expected)
    assert fingerprint(source, "cuda", "y", None) == fingerprint(whole, "cpu", "y", None)


def test_tiny_partitions_of_x_and_y_are_never_paired_wrongly():
    X, y, _ = mixed_table(400)
    cuts = list(range(10, 400, 10))
    with pytest.raises(ValueError, match="cut at different rows"):
        regressor().fit(cut_at(X.iloc[:, :4], cuts), cut_at(y, [11, *cuts[1:]]))


def test_huge_weights_do_not_overflow_the_counts_of_labels():
    X, y, _ = mixed_table(600)
    frame = X.assign(y=y, w=1e15)
    assert_same_model(*(regressor().fit(f, "y", "w") for f in (frame, cut_at(frame, range(1, 9)))))


def test_dask_settings_stay_as_they_are_while_x_and_y_are_paired(tmp_path, monkeypatch):
    X, y, _ = mixed_table(600)
    dd.from_pandas(X.iloc[:, :4].assign(y=y), 6).to_parquet(
        tmp_path, compute_kwargs={"scheduler": "sync"}
    )
    frame, changes, honest = dd.read_parquet(tmp_path), [], dask.config.set.__init__
    monkeypatch.setattr(
        dask.config.set,
        "__init__",
        lambda *given, **more: changes.append(given[1:]) or honest(*given, **more),
    )
    model = regressor().fit(frame.drop(columns="y"), frame["y"])
    assert not changes
    assert_same_model(model, regressor().fit(X.iloc[:, :4], y))


@pytest.mark.parametrize("partitions", [20, 40])
def test_views_of_large_partitions_do_not_keep_them_alive(partitions):
    def few_rows(number):
        alive.append(sum(parent() is not None for parent in parents))
        values = np.random.default_rng(number).random((5000, 3))
        parents.append(weakref.ref(values))
        return pd.DataFrame(values, columns=["a", "b", "y"], copy=False).iloc[:10]

    parents, alive = [], []
    meta = pd.DataFrame(columns=["a", "b", "y"], dtype=float)
    regressor(device="cpu").fit(dd.from_map(few_rows, range(partitions), meta=meta), "y")
    assert len(alive) == partitions
    assert max(alive) <= 1


def test_runs_of_a_frames_columns_keep_their_order_and_names(device):
    rng = np.random.default_rng(0)
    kinds = [*"ffffddddd", "M8[s]", *"bbbb????l", "str", *"ffff"]
    columns = {f"x{at}": rng.integers(0, 9, 300).astype(kind) for at, kind in enumerate(kinds)}
    frame, y = pd.DataFrame(columns), rng.random(300)
    model = regressor(device=device, missing=3).fit(frame, y)
    assert_same_model(model, regressor(device="cpu", missing=3).fit(pa.table(frame), y))
    assert model.model_.schema.times == (9,)
    np.testing.assert_array_equal(model.predict(frame.iloc[:, ::-1]), model.predict(frame))
    twice = tw.Dataset(frame, y, columns=["x0", "x1", "x2", "x3", "x0"])
    plain = frame.iloc[:, [0, 1, 2, 3, 0]].to_numpy()
    assert_same_model(regressor(device=device).fit(twice), regressor(device="cpu").fit(plain, y))
    with pytest.raises(TypeError, match="'x18' has type list"):
        regressor(device=device).fit(frame.assign(x18=[[1]] * 300), y)


def test_kept_rows_are_not_trusted_after_a_loss(monkeypatch):
    def lose_once(*arguments):
        monkeypatch.undo()
        raise WorkerLost("planted")

    monkeypatch.setattr(passes, "take_stock", lose_once)
    frame, reads = counted(lambda *place: wide_rows(*place).drop(columns="close"))
    regressor(device="cpu").fit(frame, "y")
    assert reads == dict.fromkeys(range(8), 2)


@pytest.mark.parametrize(("shared", "sizes"), [(False, [6, 7, 7] * 2), (True, [1] * 40)])
def test_independent_tasks_run_in_turn_evenly_over_the_threads(shared, sizes):
    zero = dask.delayed(int, pure=False)
    zeros = [zero()] * 40 if shared else [zero() for _ in range(40)]
    graph, keys = plan([own + number for number, own in enumerate(zeros)], threads=3)
    results = dask.get(graph, keys)
    assert list(map(len, results)) == sizes
    assert [number for run in results for number in run] == list(range(40))


def test_an_array_joined_from_many_pieces_gives_tasks_of_bounded_size():
    pieces = [da.from_delayed(dask.delayed(np.ones)((2, 3)), (2, 3), float) for _ in range(30)]
    X = da.concatenate(pieces)
    tasks = tw.Dataset(X, X[:, 0]).source.partitions(None, 1)
    assert len(tasks) == len(pieces)
    assert max(len(task.dask.layers) for task in tasks) < 10
