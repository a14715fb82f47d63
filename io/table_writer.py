"""Streams tables into one Parquet, CSV or TSV file, which appears whole or not at all."""

import gzip
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tallywood.io.atomic import replacing

_ENDINGS = ".parquet", ".pq", ".csv", ".tsv", ".csv.gz", ".tsv.gz"
_FORMULA = r"^(\s*[-=+@\x{ff0d}\x{ff1d}\x{ff0b}\x{ff20}]|[\t\r\n])"


def _inert(column: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not any(word in str(column.type) for word in ("string", "binary")):
        return column
    return pc.replace_substring_regex(column.cast(pa.large_string()), _FORMULA, r"'\1")


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends a table. The first one sets the columns and their types."""
    name = os.fspath(path).lower()
    if not name.endswith(_ENDINGS):
        raise ValueError(f"Cannot tell the format of {path}: end it in {', '.join(_ENDINGS)}")
    is_parquet, writer = name.endswith(_ENDINGS[:2]), None
    with replacing(path) as file, ExitStack() as stack:
        sink = stack.enter_context(gzip.open(file, "wb", 6)) if name.endswith(".gz") else file
        options = pyarrow.csv.WriteOptions(
            delimiter="\t" if name.endswith((".tsv", ".tsv.gz")) else ","
        )

        def write(table: pa.Table) -> None:
            nonlocal writer
            if not is_parquet:
                header = _inert(pa.array(table.column_names)).to_pylist()
                table = pa.table([_inert(column) for column in table.columns], header)
            writer = writer or stack.enter_context(
                pq.ParquetWriter(sink, table.schema)
                if is_parquet
                else pyarrow.csv.CSVWriter(sink, table.schema, write_options=options)
            )
            writer.write_table(table)

        yield write
