"""Files as people have them: folders, URLs, and CSV in many spellings."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_model, cluster

import tallywood as tw
from tallywood.io import csv_rows
from tallywood.io.files import discover

ROWS = 120


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "price": np.round(rng.random(ROWS) * 5000, 2),
            "change": np.where(rng.random(ROWS) < 0.2, np.nan, np.round(rng.normal(size=ROWS), 3)),
            "units": rng.integers(0, 30000, ROWS),
            "city": rng.choice(["Zürich", "New York, NY", "Paris"], ROWS),
            "zip": rng.choice(["00501", "90210"], ROWS),
            "day": np.datetime64("2024-01-01", "s") + rng.integers(0, 300, ROWS) * 86400,
            "paid": rng.random(ROWS) < 0.5,
        }
    )
    signal = frame.price / 2000 + frame.change.fillna(1) + frame.units / 1e4 + frame.paid
    extra = (frame.city == "Zürich") * 2 + (frame.zip == "00501") + frame.day.dt.month / 4
    return frame.assign(y=np.round(signal + extra, 4))


def fit(source, target="y", device="cpu", **options):
    model = tw.BoostingRegressor(n_estimators=4, device=device)
    return model.fit(tw.Dataset(source, target, **options))


@pytest.fixture(scope="module")
def clean(sales):
    return fit(sales)


def read(source, **options):
    parts = [piece for part in discover(source, **options) for piece in part.cut(100)]
    tables = [table for part in parts for table in part.read(part.names, 10**6, False)]
    return pa.concat_tables(tables).to_pydict()


@pytest.fixture
def saved(tmp_path):
    def save(text, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return save


def as_csv(frame, **options):
    return frame.to_csv(index=False, **{"lineterminator": "\n", **options})


def grouped(frame, marks):
    swap = str.maketrans(",.", marks)
    return frame.assign(
        price=[f"{value:,}".translate(swap) for value in frame.price],
        units=[f"{value:,}".translate(swap) for value in frame.units],
    )


SPELLINGS = {
    "plain": as_csv,
    "tabs": lambda f: as_csv(f, sep="\t"),
    "decimal commas": lambda f: as_csv(f, sep=";", decimal=","),
    "thousands commas": lambda f: as_csv(grouped(f, ",.")),
    "thousands points": lambda f: as_csv(grouped(f, ".,"), sep=";", decimal=","),
    "thousands spaces": lambda f: as_csv(grouped(f, "\u00a0,"), sep=";", decimal=","),
    "Windows": lambda f: "\ufeff" + as_csv(f, lineterminator="\r\n"),
    "old Mac": lambda f: as_csv(f, lineterminator="\r"),
    "mixed line ends": lambda f: as_csv(f).replace("\n", "\r\n", 7).rstrip(),
    "title": lambda f: "Sales, by day\n\n" + as_csv(f),
    "padded title": lambda f: "Sales;;;;;;;\n;;;;;;;\n" + as_csv(f, sep=";", decimal=","),
    "separator line": lambda f: "sep=;\n" + as_csv(f, sep=";"),
    "blank rows": lambda f: as_csv(f).replace("\n", "\n\n  \n", 3) + ",,,,,,,\n\n",
    "header": lambda f: as_csv(f.rename(columns=lambda name: f" {name.upper()} ")),
    "last separator": lambda f: as_csv(f, lineterminator=",\n"),
    "spaces": lambda f: as_csv(f, sep="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "index": lambda f: f.to_csv(),
    "NA": lambda f: as_csv(f, na_rep="NA"),
    "accents": lambda f: unicodedata.normalize("NFD", as_csv(f)),
    **{
        layout: lambda f, layout=layout: as_csv(f, date_format=layout)
        for layout in ("%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%Y/%m/%d", "%d %b %Y", "%Y-%m-%dT%H:%MZ")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_model_and_predictions_of_the_frame(sales, clean, saved, spelling):
    path = saved(SPELLINGS[spelling](sales))
    assert_same_model(fit(path), clean)
    np.testing.assert_array_equal(clean.predict(path).compute(), clean.predict(sales))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.csv.gz", gzip.compress),
        ("a.TSV.bz2", bz2.compress),
        ("a.csv.xz", lzma.compress),
        ("a.csv.zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_cut_and_truncation_is_noticed(sales, saved, monkeypatch, name, pack):
    text = as_csv(sales, sep="\t" if "TSV" in name else ",")
    expected = read(saved(text))
    monkeypatch.setattr(csv_rows, "RUN_BYTES", 1500)
    path = saved(pack(text.encode()), name)
    assert len(discover(path)[0].cut(100)) > 3
    assert read(path) == expected
    with pytest.raises(ValueError, match=f"{name} cannot be read as CSV"):
        read(saved(path.read_bytes()[:-40], name))


@pytest.mark.filterwarnings("ignore:.*count as different values")
@given(
    st.lists(st.text('ab,;"\n\r é', max_size=12), min_size=1, max_size=40),
    st.integers(24, 90),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_runs_never_end_inside_quotes(tmp_path_factory, texts, run_bytes, line_end):
    texts, file = [f"<{text}>" for text in texts], io.StringIO()
    writer = csv.writer(file, lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([("at", "text"), *enumerate(texts)])
    path = tmp_path_factory.mktemp("runs") / "a.csv"
    path.write_bytes(file.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "RUN_BYTES", run_bytes)
        assert read(path) == {"at": list(range(len(texts))), "text": texts}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("Report, May\na;b\n1,5;2,5\n3,5;4,5\n", {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("a,b\n1.234,9007199254740993\n", {"a": [1.234], "b": [2**53 + 1]}),
        ("a,b\n18446744073709551615,007\n", {"a": ["18446744073709551615"], "b": ["007"]}),
        ("a,b\nNA,NA\nDE,2\n,3\n", {"a": ["NA", "DE", None], "b": [None, 2, 3]}),
        ('a,b\n"say \\"hi\\", twice",1\n', {"a": ['say "hi", twice'], "b": [1]}),
        ('a,b\n5" nail,1\n6" nail,2\n', {"a": ['5" nail', '6" nail'], "b": [1, 2]}),
        ('a;b\n"Big" Joe;1\nAl;2\n', {"a": ["Big Joe", "Al"], "b": [1, 2]}),
        ("a\n1\n\n\u22122\n", {"a": [1.0, -2.0]}),
        ("0,1\n36 months,TRUE\n", {"0": ["36 months"], "1": [True]}),
        (f"a,b\n{'x' * 200_000},1\n", {"a": ["x" * 200_000], "b": [1]}),
    ],
    ids=range(11),
)
def test_values(saved, text, expected):
    assert read(saved(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\na,b\n1,2\n\n \n3,oops\n5,6\n", "row 7: column 'b' has 'oops', where numbers"),
        ("a,b\n2024-01-05,1\n2024-02-30,2\n", "row 3: column 'a' has '2024-02-30', where dates"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "row 2: .*'01/02/2024', .*day or the month first"),
        ("a,b\n31/01/24,1\n", "row 2: .*short year"),
        ("a;b\n7;1\n1.234;2\n", "row 3: .*'1.234', .*decimals or thousands"),
        ('a,b\n"1,234",1\n', "row 2: .*'1,234', .*decimals or thousands"),
        ("a,b\n" + "".join(f"${at}.50,1\n" for at in range(20)), r"row 2: .*'\$0.50', .*a unit"),
        ("a,b,c\n1,2,3\n4,5\n", "row 3: '4,5' has 2 field"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: '3,4,5' has 3 field"),
        ('a,b\n1,x\n2,"y\n3,z\n', "row 3 or later: a quote is never closed"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row 4: .*holds totals"),
        ("a,a\n1,2\n", "row 1: more than one column is named 'a'"),
        ("a,b\nx,1\nZürich,2\n".encode("latin-1"), "row 3: the text is not UTF-8"),
        ("1.5,2\n2.5,3\n", "row 1: it holds numbers, not column names"),
        ("", "is empty"),
        ("c," * 70_000, "more than 65,537 columns"),
    ],
    ids=range(16),
)
def test_doubt_gets_a_message_with_the_file_and_row(saved, text, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(saved(text))


def test_a_stray_word_far_into_a_later_file_is_found(saved, monkeypatch, tmp_path):
    monkeypatch.setattr(csv_rows, "RUN_BYTES", 4096)
    rows = [f"{at},{at % 7},{at / 2}\n" for at in range(3000)]
    saved("a,b,y\n" + "".join(rows), "1.csv")
    rows[2900] = "2900,unknown,1\n"
    saved("a,b,y\n" + "".join(rows), "2.csv")
    with pytest.raises(ValueError, match=r"2\.csv, row 2902: column 'b' has 'unknown'"):
        fit(tmp_path)
    assert fit(tmp_path, columns=["a"]).n_features_in_ == 1
    assert "unknown" in fit(tmp_path, column_types={"b": "text"}).model_.schema.categories[1]


def test_declared_types_settle_doubt(saved):
    path = saved("a;b;c;d\n01/02/2024;1.234;01/02/24;007\n")
    types = {"A": "day-first", "b": "decimal-comma", "c": "%m/%d/%y", "d": "number"}
    days = [pd.Timestamp("2024-02-01")], [pd.Timestamp("2024-01-02")]
    assert read(path, column_types=types) == {"a": days[0], "b": [1234], "c": days[1], "d": [7]}
    with pytest.raises(ValueError, match="must be text, number"):
        read(path, column_types={"a": "float"})
    with pytest.raises(ValueError, match="Did you mean 'a'"):
        read(path, column_types={"aa": "text"})


def test_files_explain_each_other(saved, tmp_path):
    saved("day,n\n01/02/2024,1\n", "day2.csv")
    saved("N,Day\n2.5,13/02/2024\n", "day10.csv")
    days = [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-02-13")]
    tables = [next(part.read(["day", "n"], 9, False)) for part in discover(tmp_path)]
    assert pa.concat_tables(tables).to_pydict() == {"day": days, "n": [1.0, 2.5]}


def test_a_model_says_which_columns_are_text(sales, clean, saved):
    rows = sales[sales.zip == "90210"]
    text = as_csv(rows.assign(units=rows.units.map("{:06}".format)))
    np.testing.assert_array_equal(clean.predict(saved(text)).compute(), clean.predict(rows))
    padded = sales.assign(city=" " + sales.city)
    model = fit(padded)
    np.testing.assert_array_equal(
        model.predict(saved(as_csv(padded))).compute(), model.predict(padded)
    )


def test_values_that_look_alike_get_a_warning(sales, clean, saved):
    path = saved(as_csv(sales).replace("Paris", "PARIS.", 1))
    for use in (fit, lambda path: clean.predict(path).compute()):
        with pytest.warns(UserWarning, match=r"Column 'city': .*'PARIS\.'"):
            use(path)


def test_a_file_that_changes_is_refused(sales, saved):
    data = tw.Dataset(saved(as_csv(sales)), "y")
    saved(as_csv(sales[:-5]))
    with pytest.raises(ValueError, match="has changed"):
        tw.BoostingRegressor().fit(data)


def write_hive(sales, root, ending):
    """Returns the table that the folders hold."""
    frame = sales.assign(year=2020 + sales.units % 3).sort_values(["year", "city"], kind="stable")
    for (year, city), rows in frame.groupby(["year", "city"]):
        folder = root / f"year={year}" / f"city={city.replace(' ', '%20')}"
        folder.mkdir(parents=True)
        rows = rows.drop(columns=["year", "city"])
        write = rows.to_parquet if ending == "parquet" else rows.to_csv
        write(folder / f"part.{ending}", index=False)
    (root / "_SUCCESS").touch()
    (root / "README.txt").write_text("Sales")
    return frame[[*rows.columns, "year", "city"]]


@pytest.mark.parametrize("ending", ["parquet", "csv.gz"])
def test_hive_folders_and_globs_on_either_device(sales, tmp_path, ending, device):
    frame = write_hive(sales, tmp_path, ending)
    expected = fit(frame)
    for source in (tmp_path, f"{tmp_path}/year=*", f"{tmp_path}/**/*.{ending}"):
        assert_same_model(fit(source, device=device), expected)
    lazy = fit(tmp_path, device=device).predict(tmp_path)
    np.testing.assert_array_equal(lazy.compute(), expected.predict(frame))


def test_folders_that_are_empty_or_mixed_are_refused(sales, tmp_path):
    with pytest.raises(FileNotFoundError, match="No Parquet or CSV files"):
        tw.Dataset(tmp_path)
    sales.to_csv(tmp_path / "a.csv")
    sales.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="both CSV and other files"):
        tw.Dataset(tmp_path)


@pytest.fixture(scope="module")
def s3():
    """Options for a server on loopback. With endpoint, keys and region, nothing is looked up."""
    s3fs = pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "12345",
        "secret": "dummy",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"proxies": {}},
    }
    store = s3fs.S3FileSystem(**options)
    store.call_s3("create_bucket", Bucket="shop")
    yield store, options
    server.stop()


@pytest.mark.parametrize("ending", ["parquet", "csv.gz"])
def test_s3(sales, tmp_path, s3, ending, capsys):
    from tallywood.cli import run

    store, options = s3
    expected = fit(write_hive(sales, tmp_path / "sales", ending))
    store.put(f"{tmp_path}/sales/", f"shop/{ending}/", recursive=True)
    assert_same_model(fit(f"s3://shop/{ending}", storage_options=options), expected)
    flags = [f"--storage-option={name}={value}" for name, value in options.items()]
    flags += ["--target=y", f"--out={tmp_path}/m.tw", "--set=n_estimators=4"]
    assert run(["train", f"s3://shop/{ending}/*/*/part.*", *flags]) == 0
    assert_same_model(tw.load(tmp_path / "m.tw"), expected)
    assert run(["train", "s3://shop/nothing", *flags]) == 1
    assert "files found at s3://shop/nothing" in capsys.readouterr().err


def test_workers_share_one_csv_file_on_s3(sales, clean, s3, monkeypatch):
    store, options = s3
    store.pipe("shop/sales.csv", as_csv(sales).encode())
    monkeypatch.setattr(csv_rows, "RUN_BYTES", 1500)
    data = tw.Dataset("s3://shop/sales.csv", "y", storage_options=options)
    assert len(data.source.parts(8)) > 3
    with cluster(2) as client, client.as_current():
        assert_same_model(tw.BoostingRegressor(n_estimators=4, device="cpu").fit(data), clean)
