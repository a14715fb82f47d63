"""Splits a delimited text file into runs of cells. DuckDB finds the dialect, and Arrow parses."""

import bz2
import csv
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from statistics import mode
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tallywood.io.part import blaming

MAX_COLUMNS = 65_537  # the most features, a target and a weight
MAX_ROW_BYTES = 2**26
RUN_BYTES = 2**22
_HEADER_LINES = 50  # the header is among the first lines
_SNIFFED_LINES = 100
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
}
_SNIFF = """
    SELECT Delimiter FROM sniff_csv(
        ?, quote = '"', comment = '', skip = 0, all_varchar = true, ignore_errors = true,
        strict_mode = false, max_line_size = 8000000
    )
"""


def is_compressed(path: str) -> bool:
    return path.lower().endswith(tuple(_UNPACKERS))


def is_delimited(path: str) -> bool:
    name = os.path.splitext(path)[0] if is_compressed(path) else path
    return name.lower().endswith((".csv", ".tsv", ".tab", ".psv", ".txt"))


@contextmanager
def opened(filesystem: Any, path: str, offset: int) -> Iterator[Any]:
    """The file's unpacked bytes from `offset` on."""
    faults = EOFError, zlib.error, lzma.LZMAError, csv.Error
    with blaming(path, "CSV", *faults), filesystem.open(path) as file:
        if not is_compressed(path):
            file.seek(offset)
            yield file
            return
        with _UNPACKERS[os.path.splitext(path)[1].lower()](file) as stream:
            for start in range(0, offset, RUN_BYTES):
                stream.read(min(RUN_BYTES, offset - start))
            yield stream


def _text(data: bytes, path: str, first_row: int) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = first_row + len((data[: error.start] + b".").splitlines()) - 1
        raise ValueError(f"{path}, row {row}: the text is not UTF-8. Save it as UTF-8.") from error


def _last_line_end(data: bytes) -> int:
    # A final CR may be half of a CRLF.
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


class Run(NamedTuple):
    """Whole rows among a file's unpacked bytes."""

    offset: int
    size: int
    first_row: int  # as a spreadsheet counts them


class Cells(NamedTuple):
    columns: list[pa.Array]  # trimmed text, without blank rows
    rows: np.ndarray  # each row's number
    next_row: int


@dataclass(frozen=True)
class Dialect:
    separator: str
    escape: str | None
    padded: bool  # spaces follow the separator, and may come before a quote
    header: tuple[str, ...]
    body: Run  # where the rows begin

    def cells(self, data: bytes, path: str, first_row: int) -> Cells | None:
        """None if the bytes end inside quotes."""
        _text(data, path, first_row)
        if self.padded:
            data = re.sub(rb' *("[^"]*")', rb"\1", data)
        names, odd = [str(at) for at in range(len(self.header))], []
        # An open quote would swallow this last row, whose width is wrong on purpose.
        probe = self.separator * len(names) + "."
        data += (b"" if data.endswith((b"\n", b"\r")) else b"\n") + probe.encode()

        def set_aside(row: Any) -> str:
            odd.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                escape_char=self.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        if not odd or odd.pop().text != probe:
            return None
        if ragged := next((row for row in odd if row.text.strip(f"{self.separator} \t")), None):
            raise ValueError(
                f"{path}, row {first_row + ragged.number - 1}: {ragged.text[:60]!r} has "
                f"{ragged.actual_columns} field(s), but the header has {len(names)}. Correct or "
                "remove that row."
            )
        end = first_row + len(table) + len(odd)
        rows = np.delete(np.arange(first_row, end), [row.number - 1 for row in odd])
        columns = [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
        filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        if filled.false_count:
            columns, rows = [column.filter(filled) for column in columns], rows[np.asarray(filled)]
        return Cells(columns, rows, end)

    def runs(self, filesystem: Any, path: str) -> Iterator[tuple[Run, Cells]]:
        offset, _, row = self.body
        step = min(RUN_BYTES * max(1, len(self.header) // 256), MAX_ROW_BYTES // 2)
        with opened(filesystem, path, offset) as stream:
            data = b""
            while (more := stream.read(step)) or data:
                data += more
                size = _last_line_end(data) if more else len(data)
                if cells := size and self.cells(data[:size], path, row):
                    yield Run(offset, size, row), cells
                    data, offset, row = data[size:], offset + size, cells.next_row
                elif not more or len(data) > MAX_ROW_BYTES:
                    odd = (at for at, line in enumerate(data.splitlines()) if line.count(b'"') % 2)
                    raise ValueError(
                        f"{path}, row {row + next(odd, 0)} or later: a quote is never closed, or a "
                        f"row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB."
                    )


def _marks(lines: list[str]) -> tuple[str, str | None]:
    """The separator and the escape, if the first of these lines is the header."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # The sniffer is misled by the stray quotes that Arrow accepts, so it is shown none.
    whole = [re.sub('"[^"]*"', "q", line) for line in lines if line.count('"') % 2 == 0]
    with TemporaryDirectory() as folder, duckdb.connect(config={**offline, "threads": 1}) as db:
        sample = Path(folder, "sample.csv")
        sample.write_text("\n".join(whole) + "\n", "utf-8")
        try:
            ((separator,),) = db.execute(_SNIFF, [str(sample)]).fetchall()
        except duckdb.Error as error:
            raise csv.Error("no separator fits its first lines") from error
    # Spark writes a quote inside quotes as \". A path in quotes may end that way too.
    escaped = any(re.search(rf'\\"[^"{separator}]', line) for line in lines)
    return separator, "\\" if escaped else None


def _spans_the_table(rows: list[list[str]]) -> bool:
    """Whether the first row names most columns, as a title or a row of group names does not."""
    width = mode(len(row) for row in reversed(rows) if row)
    usual = [rows[0], *(row for row in rows if len(row) == width)]
    # The first cell is left out: pandas and R leave it empty above their index.
    counts = [len({cell.strip() for cell in row[1:]} - {""}) for row in usual]
    return 4 * counts[0] >= 3 * max(counts) > 0


def sniff(filesystem: Any, path: str) -> Dialect:
    with opened(filesystem, path, 0) as stream:
        head = stream.read(RUN_BYTES)
        raw = head.splitlines(keepends=True)[: _HEADER_LINES + _SNIFFED_LINES]
        if any(line.count(mark) >= MAX_COLUMNS for line in raw for mark in b",;\t|"):
            raise ValueError(f"{path} has more than {MAX_COLUMNS:,} columns, which is the limit")
        if sum(map(len, raw)) == RUN_BYTES:
            raw.pop()  # it may be cut short
        lines = [_text(line, path, row).rstrip("\r\n") for row, line in enumerate(raw, 1)]
        starts = [at for at, line in enumerate(lines) if line.strip()]
        if not starts:
            raise ValueError(f"{path} is empty, or has no header in its first lines")
        candidates = [at for at in starts[:_HEADER_LINES] if re.search("[,;\t|]", lines[at])]
        for start in [*candidates, starts[0]]:  # a file of one column has no better line
            separator, escape = _marks([lines[at] for at in starts if at >= start])
            rest = (f"{line}\n" for line in lines[start:])
            reader = csv.reader(rest, delimiter=separator, escapechar=escape, skipinitialspace=True)
            rows, end = [next(reader)], start + reader.line_num
            with suppress(csv.Error):  # a very long cell ends the sample
                rows.extend(reader)
            if _spans_the_table(rows):
                break
    header = rows[0]
    padded = lines[start].count(f"{separator} ") >= len(header) - 1 > 0
    body = Run(sum(map(len, raw[:end])), 0, start + 2)
    return Dialect(separator, escape, padded, tuple(name.strip() for name in header), body)
