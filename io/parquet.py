"""Finds Parquet files, cuts them into parts, and reads a part on the host or on a GPU."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from dask.utils import natural_sort_key
from fsspec.implementations.local import LocalFileSystem

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_DATA = (".md", ".txt", ".json", ".crc", ".log", ".yaml", ".yml", "thumbs.db", "desktop.ini")


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{path} has vanished, or this worker cannot see it. Restore it, or put the data "
            "where every worker can read it."
        ) from error
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, RuntimeError) as error:
        raise ValueError(
            f"{path} cannot be read as Parquet ({error}). Repair or remove that file."
        ) from error


@dataclass(frozen=True)
class ParquetPart:
    """Consecutive row groups of one file."""

    filesystem: Any
    path: str
    names: tuple[str, ...]  # the file's own columns
    constants: dict[str, str | int | None]  # from folders named key=value
    first_group: int
    first_row: int
    group_rows: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(self.group_rows)

    def cut(self, parts: int) -> list["ParquetPart"]:
        groups = len(self.group_rows)
        parts = max(1, min(parts, groups))
        return [
            replace(
                self,
                first_group=self.first_group + start,
                first_row=self.first_row + sum(self.group_rows[:start]),
                group_rows=self.group_rows[start:stop],
            )
            for start, stop in pairwise(groups * part // parts for part in range(parts + 1))
        ]

    def read(self, columns: Sequence[str], max_rows: int, on_gpu: bool) -> Iterator[Any]:
        """Arrow tables, or cuDF frames if `on_gpu` and cuDF is installed, of bounded length."""
        if absent := [name for name in columns if name not in (*self.names, *self.constants)]:
            raise ValueError(f"Column {absent[0]!r} is missing from {self.path}")
        stored = [name for name in columns if name in self.names]
        constants = {name: self.constants[name] for name in columns if name not in self.names}
        read = self._read_cudf if on_gpu and find_spec("cudf") else self._read_arrow
        with _blaming(self.path):
            if self.rows:
                yield from read(stored, constants, max_rows)

    @property
    def _groups(self) -> list[int]:
        return list(range(self.first_group, self.first_group + len(self.group_rows)))

    def _read_arrow(
        self, columns: list[str], constants: dict[str, Any], max_rows: int
    ) -> Iterator[pa.Table]:
        local = isinstance(self.filesystem, LocalFileSystem)
        with pq.ParquetFile(
            self.path,
            filesystem=None if local else self.filesystem,
            page_checksum_verification=True,
            pre_buffer=False,
            buffer_size=2**16,  # streams a row group that is larger than the budget
        ) as file:
            for batch in file.iter_batches(min(max_rows, self.rows), self._groups, columns):
                table = pa.Table.from_batches([batch])
                for name, value in constants.items():
                    table = table.append_column(name, pa.repeat(value, len(batch)))
                yield table

    def _read_cudf(
        self, columns: list[str], constants: dict[str, Any], max_rows: int
    ) -> Iterator[Any]:
        import cudf

        for start in range(0, self.rows, max_rows):
            span = {"skip_rows": self.first_row + start, "nrows": min(max_rows, self.rows - start)}
            frame = cudf.read_parquet(
                self.path,
                columns=columns,
                filesystem=self.filesystem,
                use_pandas_metadata=False,
                dataset_kwargs={"format": "parquet", "partitioning": None},
                **({"row_groups": [self._groups]} if self.rows <= max_rows else span),
            )
            for name, value in constants.items():
                frame[name] = value
            yield frame
            del frame


def _is_hidden(path: str, root: str) -> bool:
    return any(part.startswith((".", "_")) for part in path.removeprefix(root).split("/"))


def _list_files(pattern: str) -> list[tuple[Any, str, str]]:
    """Each file's file system, path, and the part of the path that may hold key=value folders."""
    filesystem, path = fsspec.url_to_fs(pattern)
    if filesystem.isfile(path):
        return [(filesystem, path, "")]
    if filesystem.isdir(path):
        root, found = path, filesystem.find(path)
    else:
        root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        found = [file for match in filesystem.glob(path) for file in filesystem.find(match)]
    files = sorted({file for file in found if not _is_hidden(file, root)}, key=natural_sort_key)
    # A folder often holds a README or a checksum beside the data.
    files = [file for file in files if not file.lower().endswith(_NOT_DATA)]
    if not files:
        raise FileNotFoundError(f"No Parquet files found at {pattern}")
    return [(filesystem, file, file.removeprefix(root)) for file in files]


def _folder_values(relative: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in relative.split("/")[:-1] if "=" in folder)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def _describe(filesystem: Any, path: str, relative: str) -> ParquetPart:
    with _blaming(path), filesystem.open(path) as file:
        metadata = pq.read_metadata(file)
    schema = metadata.schema.to_arrow_schema()
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    names = tuple(name for name in schema.names if name not in index)
    rows = tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return ParquetPart(filesystem, path, names, dict(_folder_values(relative)), 0, 0, rows)


def discover(paths: Paths) -> list[ParquetPart]:
    """One part for each file, in natural order, from paths, folders, globs or fsspec URLs."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for pattern in patterns for file in _list_files(os.fspath(pattern))]
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(lambda file: _describe(*file), files))
    for key in {key for part in parts for key in part.constants}:
        values = [part.constants.get(key) for part in parts]
        if all(value is None or re.fullmatch(r"-?\d{1,18}", str(value)) for value in values):
            for part, value in zip(parts, values, strict=True):
                part.constants[key] = None if value is None else int(value)
    return parts
