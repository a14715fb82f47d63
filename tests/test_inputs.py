"""Every kind of table gives the same model, and bad ones a clear error."""

import datetime
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_model, cut_at, mixed_table

import tallywood as tw


def regressor(**settings):
    return tw.BoostingRegressor(**{"n_estimators": 3, "max_depth": 4, **settings})


@pytest.fixture(scope="module")
def table():
    X, y, _ = mixed_table(900)
    return X, y, regressor(device="cpu").fit(X, y)


def as_polars(X, y):
    polars = pytest.importorskip("polars")
    return polars.from_pandas(X), polars.from_pandas(y)


FRAMES = {
    "arrow": lambda X, y: (pa.Table.from_pandas(X), pa.chunked_array([y[:5], y[5:]])),
    "polars": as_polars,
    "nullable": lambda X, y: (X.convert_dtypes(), y.convert_dtypes()),
    "arrow-backed": lambda X, y: (X.convert_dtypes(dtype_backend="pyarrow"), list(y)),
    "objects": lambda X, y: (X.astype(object), y.to_numpy(object)),
    "object array": lambda X, y: (X.to_numpy(), y),
    "dask": lambda X, y: (dd.from_pandas(X, 3), dd.from_pandas(y, 3)),
    "empty partitions": lambda X, y: (
        cut_at(X, [0, 1, 1, 700, 900]),
        cut_at(y, [0, 1, 1, 700, 900]),
    ),
    "y cut elsewhere": lambda X, y: (
        cut_at(X, [0, 400, 900]),
        cut_at(y, [100, 100, 450, 451, 899]),
    ),
    "y a dask array": lambda X, y: (dd.from_pandas(X, 3), da.from_array(y.to_numpy(), 170)),
    "y in memory": lambda X, y: (dd.from_pandas(X, 3), y.to_numpy()),
    "y lazy": lambda X, y: (X, dd.from_pandas(y, 3)),
    "y by name": lambda X, y: (dd.from_pandas(X.assign(y=y), 4), "y"),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_frames_give_one_model(table, device, kind):
    X, y, expected = table
    features, target = FRAMES[kind](X, y)
    model = regressor(device=device).fit(features, target)
    assert_same_model(model, expected)
    np.testing.assert_array_equal(dask.compute(model.predict(features))[0], expected.predict(X))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda X: X.astype(">f8"),
        lambda X: np.repeat(X, 2, axis=1)[::-1, ::2][::-1],
        lambda X: np.ma.masked_equal(np.nan_to_num(X, nan=-7), -7),
        lambda X: da.from_array(X, (250, 3)),
    ],
)
def test_arrays_give_one_model(table, device, convert):
    X, y = table[0].iloc[:, :4].to_numpy(), table[1].to_numpy()
    model, expected = regressor(device=device).fit(convert(X), y), regressor(device="cpu").fit(X, y)
    assert_same_model(model, expected)
    np.testing.assert_array_equal(np.asarray(model.predict(convert(X))), expected.predict(X))


def test_parquet_folders_globs_and_lists(table, device, tmp_path):
    X, y, expected = table
    frame = X.assign(y=y).set_index(np.arange(900) ** 2)
    for number, start in enumerate(range(0, 900, 75)):
        part = frame.iloc[start : start + 75]
        (part.iloc[:, ::-1] if number % 2 else part).to_parquet(
            tmp_path / f"part.{number}.parquet", row_group_size=40
        )
    frame.iloc[:0].to_parquet(tmp_path / "part.99.parquet")
    (tmp_path / "_SUCCESS").touch()
    files = [tmp_path / f"part.{number}.parquet" for number in range(12)]
    for source in (tmp_path, f"{tmp_path}/*.parquet", files):
        model = regressor(device=device).fit(tw.Dataset(source, target="y"))
        assert_same_model(model, expected)
    lazy = model.predict(tmp_path)
    assert dask.is_dask_collection(lazy)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected.predict(X))


def test_a_column_that_changes_type_between_files_is_one_column(device, tmp_path):
    columns = [pa.array([1, 2, 3, 4]), pa.array([0.5, 2.0, None, 7.5], pa.float32()), pa.nulls(4)]
    texts = [
        pa.array(list("abab")),
        pa.nulls(4, pa.float64()),
        pa.array(list("bcbc")).dictionary_encode(),
    ]
    y = np.arange(12.0) ** 2
    for at, (x, text) in enumerate(zip(columns, texts, strict=True)):
        pq.write_table(
            pa.table({"x": x, "t": text, "y": y[4 * at : 4 * at + 4]}), tmp_path / f"{at}.parquet"
        )
    clean = pd.DataFrame(
        {"x": [1, 2, 3, 4, 0.5, 2, None, 7.5, *[None] * 4], "t": [*"abab", *[None] * 4, *"bcbc"]}
    )
    assert_same_model(regressor(device=device).fit(tmp_path, "y"), regressor().fit(clean, y))


def test_categories_match_by_value_across_partitions_and_at_prediction(device):
    parts = [
        pd.DataFrame({"c": pd.Categorical(labels * 10), "y": values * 10})
        for labels, values in ((["a", "b", None], [1.0, 2.0, 9.0]), (["b", "c"], [2.0, 3.0]))
    ]
    frame = dd.from_delayed(
        [dask.delayed(part) for part in parts], parts[0].iloc[:0], verify_meta=False
    )
    model = regressor(learning_rate=1, reg_lambda=0, device=device).fit(frame, "y")
    assert model.model_.schema.categories == (("a", "b", "c"),)
    asked = pd.DataFrame({"c": pd.Categorical(["c", "a", "new", None], ["new", "c", "a"])})
    assert model.predict(asked) == pytest.approx([3, 1, 9, 9])
    assert model.predict(asked.astype(object)) == pytest.approx([3, 1, 9, 9])


def test_integer_categories_match_plain_integers():
    frame = pd.DataFrame({"zip": pd.Categorical([10, 20, 30] * 5)})
    model = regressor(learning_rate=1, reg_lambda=0).fit(frame, [1.0, 5.0, 2.0] * 5)
    assert model.predict(pd.DataFrame({"zip": [30, 20]})) == pytest.approx([2, 5])
    assert model.predict(np.array([[10.0]])) == pytest.approx([1])


def typed_columns():
    day = datetime.date(2020, 1, 1)
    times = pd.to_datetime(["2020-01-01", "2021-06-01", None])
    return {
        "Int8": pd.array([1, 2, None], "Int8"),
        "large Int64": pd.array([2**60, 2**60 + 1, None], "Int64"),
        "boolean": pd.array([False, True, None], "boolean"),
        "decimal": pd.array([Decimal("1.10"), Decimal("1.11"), None], object),
        "timestamp": times.as_unit("ms"),
        "zoned": times.tz_localize("Europe/Paris"),
        "duration": pd.to_timedelta([1, 2, None], "s"),
        "date": [day, day + datetime.timedelta(1), None],
        "text": ["é", "ü", None],
    }


@pytest.mark.parametrize("kind", typed_columns())
def test_typed_columns_split_with_nulls_as_missing(device, kind, tmp_path):
    frame = pd.concat([pd.DataFrame({"x": typed_columns()[kind], "y": [1.0, 4.0, 9.0]})] * 4)
    frame.to_parquet(tmp_path / "typed.parquet")
    for source in (frame, tmp_path):
        model = regressor(learning_rate=1, reg_lambda=0, device=device).fit(source, "y")
        assert model.predict(frame) == pytest.approx(frame.y)
        assert (model.model_.schema.categories[0] is None) == (kind != "text")


def test_timestamps_mean_the_same_in_any_unit():
    frame = pd.DataFrame({"t": pd.date_range("2020", periods=50, unit="s")})
    model = regressor().fit(frame, np.arange(50.0))
    np.testing.assert_array_equal(model.predict(frame), model.predict(frame.astype("M8[ns]")))


def test_prediction_matches_columns_by_name(table):
    X, _, model = table
    shuffled = X.iloc[:, ::-1].assign(extra=[[1]] * len(X))
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(X))
    with pytest.raises(ValueError, match=r"no column 'colour'.*'color'"):
        model.predict(X.rename(columns={"colour": "color"}))
    with pytest.raises(ValueError, match=r"'normal' must hold numbers.*'oops'"):
        model.predict(X.assign(normal="oops"))
    assert model.predict(X.iloc[:0]).shape == (0,)


def test_lazy_predictions_keep_the_index_and_the_partitions():
    X, _, label = mixed_table(300)
    X.index = X.index * 3
    model = tw.BoostingClassifier(n_estimators=2).fit(X, np.array(["x", "y", "z"])[label])
    frame = dd.from_pandas(X, 4)
    scores, labels = model.predict_proba(frame), model.predict(frame)
    assert scores.divisions == frame.divisions
    expected = pd.DataFrame(model.predict_proba(X), X.index, ["x", "y", "z"])
    pd.testing.assert_frame_equal(scores.compute(), expected, check_column_type=False)
    assert labels.compute().tolist() == model.predict(X).tolist()
    numbers = X.iloc[:, :3].to_numpy()
    model.fit(numbers, label)
    lazy = model.predict_proba(da.from_array(numbers, 70))
    assert lazy.shape == (300, 3)
    np.testing.assert_array_equal(lazy.compute(), model.predict_proba(numbers))


def test_the_missing_parameter(table, device):
    X, y, expected = table
    marked = X.fillna({"gappy": -999.9})
    model = regressor(missing=-999.9, device=device).fit(marked, y)
    assert_same_model(model, expected)
    np.testing.assert_array_equal(model.predict(marked), expected.predict(X))
    assert marked.gappy.notna().all()


def test_constant_empty_and_tiny_tables_fit(device):
    frame = pd.DataFrame({"same": [1.0] * 4, "none": [None] * 4, "word": ["a"] * 4})
    assert regressor(device=device).fit(frame, [1, 2, 3, 6]).predict(frame) == pytest.approx(
        [3] * 4
    )
    assert regressor(device=device).fit([[5.0]], [2.5]).predict([[0.0]]) == pytest.approx([2.5])


def test_a_source_that_changes_between_readings_is_read_once_more_and_kept():
    def draw(_):
        x = np.random.default_rng().normal(size=300) + np.random.default_rng().integers(0, 50)
        return pd.DataFrame({"x": x, "y": x})

    frame = dd.from_map(draw, range(3), meta=draw(0).iloc[:0])
    model = regressor(n_estimators=1, max_depth=8, learning_rate=1, reg_lambda=0).fit(
        frame[["x"]], frame.y
    )
    thresholds = model.model_.binning.thresholds(0)
    assert np.median(abs(model.predict(thresholds[:, None]) - thresholds)) < 0.1


def test_a_dataset_is_read_once_until_it_is_closed(tmp_path):
    X, y, _ = mixed_table(200)
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    with tw.Dataset(tmp_path, target="y", columns=["normal", "colour"]) as data:
        assert "not read yet" in repr(data)
        first = regressor().fit(data)
        (tmp_path / "rows.parquet").unlink()
        assert_same_model(first, regressor().fit(data))
        assert "200 rows, 2 features" in repr(data)
    with pytest.raises(FileNotFoundError, match=r"rows\.parquet has vanished"):
        regressor().fit(data)


BAD = {
    "NaN target": (lambda f: f.assign(y=[1, np.nan, 0, 1]), "target 'y' contains NaN"),
    "null target": (
        lambda f: f.assign(y=pd.array([1, None, 0, 1], "Int64")),
        "target 'y' contains NaN",
    ),
    "infinite target": (lambda f: f.assign(y=[1, np.inf, 0, 1]), "target 'y' contains infinity"),
    "negative weight": (lambda f: f.assign(w=[1, -2, 1, 1]), "weight 'w' has negative values"),
    "NaN weight": (lambda f: f.assign(w=[1, np.nan, 1, 1]), "weight 'w' contains NaN"),
    "zero weights": (lambda f: f.assign(w=0), "every weight is zero"),
    "no rows": (lambda f: f.iloc[:0], "no rows"),
    "no target": (lambda f: f.rename(columns={"y": "Y"}), "no column 'y'.*'Y'"),
    "twin columns": (lambda f: pd.concat([f, f.x], axis=1), "more than one column named 'x'"),
    "mixed column": (lambda f: f.assign(x=[1, "two", 3, 4]), "'x' holds int and str"),
    "nested column": (lambda f: f.assign(x=[[1], [2], [3], [4]]), "'x' has type list"),
    "text after numbers": (
        lambda f: dd.from_delayed(
            [dask.delayed(f), dask.delayed(f.assign(x="a"))], f, verify_meta=False
        ),
        "'x' holds text or categories in some partitions",
    ),
}


@pytest.mark.parametrize("kind", [tw.BoostingRegressor, tw.BoostingClassifier])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_names_the_column_and_the_cause(device, kind, case):
    spoil, message = BAD[case]
    frame = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [0, 1, 0, 1], "w": 1.0})
    with pytest.raises((ValueError, TypeError), match=message):
        kind(device=device).fit(spoil(frame), "y", "w")


def test_x_and_y_cut_at_different_rows_are_never_paired_wrongly(table):
    X, y, _ = table
    with pytest.raises(ValueError, match="cut at different rows"):
        regressor().fit(cut_at(X, [300]), cut_at(y, [400]))
    with pytest.raises(ValueError, match="900 rows, but y or sample_weight has 899"):
        regressor().fit(cut_at(X, [300]), y[1:])


def test_limits_are_refused():
    with pytest.raises(ValueError, match="limit is 65,535"):
        regressor().fit(np.zeros((1, 70_000)), [0])
    with pytest.raises(ValueError, match="more than 4,096 classes"):
        tw.BoostingClassifier().fit(np.zeros((5000, 1)), np.arange(5000))
    with pytest.raises(ValueError, match="only one class, 'a'"):
        tw.BoostingClassifier().fit(np.zeros((2, 1)), ["a", "a"])


@pytest.mark.gpu
def test_gpu_frames_and_arrays_stay_on_the_gpu(table, tmp_path):
    cudf, cupy, dask_cudf = map(pytest.importorskip, ("cudf", "cupy", "dask_cudf"))
    X, y, expected = table
    frame, target = cudf.from_pandas(X), cudf.from_pandas(y)
    for device in ("cuda", "cpu"):
        model = regressor(device=device).fit(frame, target)
        assert_same_model(model, expected)
        answer = model.predict(frame)
        assert isinstance(answer, cupy.ndarray)
        np.testing.assert_array_equal(answer.get(), expected.predict(X))
    lazy = dask_cudf.from_cudf(frame.assign(y=target, label=frame.normal > 0), 3)
    model = regressor().fit(lazy[list(X)], lazy["y"])
    assert_same_model(model, expected)
    np.testing.assert_array_equal(model.predict(lazy).compute().to_numpy(), expected.predict(X))
    classifier = tw.BoostingClassifier(n_estimators=3).fit(lazy[list(X)], lazy["label"])
    assert isinstance(classifier.predict_proba(lazy).compute(), cudf.DataFrame)
    assert (classifier.predict(lazy).compute().to_numpy() == (X.normal > 0)).mean() > 0.98
    assert classifier.score(lazy, lazy["label"]) > 0.98
    numbers = X.iloc[:, :4].to_numpy()
    blocks = da.from_array(cupy.asarray(numbers), (400, 4), asarray=False)
    model = regressor().fit(blocks, cupy.asarray(y))
    assert_same_model(model, regressor(device="cpu").fit(numbers, y))
    np.testing.assert_array_equal(model.predict(blocks).compute().get(), model.predict(numbers))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda X: X[:, ::2]])
def test_large_host_arrays_arrive_whole(layout):
    from tallywood.device import resolve_device

    X = layout(np.random.default_rng(0).random((1_300_000, 10)))
    device = resolve_device("cuda", 4)
    with device.active():
        np.testing.assert_array_equal(device.upload(X).get(), X)


@pytest.mark.skipif("not config.getoption('--large')", reason="takes 7 GB; run with --large")
def test_more_than_two_billion_cells_on_one_worker(device):
    rows, width = 2**25 + 4096, 64
    X = np.zeros((rows, width), np.uint8)
    X[-1000:, -1] = 1  # only beyond the 2^31st cell
    X[::2, 0] = 1
    y = X[:, -1] * 1000.0 + X[:, 0]
    model = regressor(n_estimators=1, learning_rate=1, reg_lambda=0, device=device)
    with dask.config.set({"tallywood.memory.host": "200GB"}):  # one page
        model.fit(X, y)
    np.testing.assert_allclose(model.predict(X[-2000:]), y[-2000:], atol=1e-4)
