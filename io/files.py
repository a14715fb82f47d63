"""Finds the Parquet and CSV files behind paths, folders, globs and fsspec URLs."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec
from dask.utils import natural_sort_key

from tallywood.io import csv_file, parquet
from tallywood.io.csv_rows import is_delimited
from tallywood.io.part import FilePart

Paths = str | os.PathLike[str] | Sequence[Any]

_NOT_DATA = (".md", ".txt", ".json", ".crc", ".log", ".yaml", ".yml", "thumbs.db", "desktop.ini")


class _File(NamedTuple):
    filesystem: Any
    path: str
    below: str  # the part of the path that may hold key=value folders


def _is_hidden(path: str, root: str) -> bool:
    return any(part.startswith((".", "_")) for part in path.removeprefix(root).split("/"))


def _list_files(pattern: str, storage_options: Mapping[str, Any]) -> list[_File]:
    filesystem, path = fsspec.url_to_fs(pattern, **storage_options)
    filesystem.invalidate_cache()  # or a listing from earlier in this process would be used
    if filesystem.isfile(path):
        return [_File(filesystem, path, "")]
    if filesystem.isdir(path):
        root, found = path, filesystem.find(path)
    else:
        root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        found = [file for match in filesystem.glob(path) for file in filesystem.find(match)]
    # A folder often holds a README or a checksum beside the data.
    unwanted = ("/", *(ending for ending in _NOT_DATA if not path.lower().endswith(ending)))
    files = {file for file in found if not file.lower().endswith(unwanted)}
    files = {file for file in files if not _is_hidden(file, root)}
    if not files:
        raise FileNotFoundError(f"No Parquet or CSV files found at {pattern}")
    if len(set(map(is_delimited, files))) > 1:
        raise ValueError(
            f"{pattern} holds both CSV and other files, which may be copies of each other. Choose "
            "with a pattern such as '*.csv' or '*.parquet'."
        )
    ordered = sorted(sorted(files), key=natural_sort_key)
    return [_File(filesystem, file, file.removeprefix(root)) for file in ordered]


def _folder_values(files: Sequence[_File]) -> list[dict[str, Any]]:
    """Each file's Hive columns. One whose values are all whole numbers is numeric."""
    tables: list[dict[str, Any]] = [
        {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", file.below)
        }
        for file in files
    ]
    for key in {key for table in tables for key in table}:
        filled = [table for table in tables if table.get(key) is not None]
        if all(re.fullmatch(r"-?\d{1,18}", table[key]) for table in filled):
            for table in tables:
                table[key] = None if table.get(key) is None else int(table[key])
    return tables


def discover(
    paths: Paths,
    storage_options: Mapping[str, Any] | None = None,
    column_types: Mapping[str, str] | None = None,
) -> list[FilePart]:
    """One part for each file, in natural order. Parts that were found before stay as they are."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if found := [part for part in given if isinstance(part, FilePart)]:
        return found
    files = [file for at in given for file in _list_files(os.fspath(at), storage_options or {})]
    delimited = [(file.filesystem, file.path) for file in files if is_delimited(file.path)]
    columnar = [(file.filesystem, file.path) for file in files if not is_delimited(file.path)]
    with ThreadPoolExecutor(8) as pool:
        parquets = pool.map(lambda file: parquet.describe(*file), columnar)
    texts = iter(csv_file.describe(delimited, column_types or {}))
    parts = [next(texts) if is_delimited(file.path) else next(parquets) for file in files]
    return [
        replace(part, constants=constants)
        for part, constants in zip(parts, _folder_values(files), strict=True)
    ]


def column_names(parts: Sequence[FilePart]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in (*part.names, *part.constants)))
