"""The model file: a zip of one JSON header and NumPy arrays, each behind a checksum."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pyarrow import BufferReader

from tallywood.io.atomic import replacing

FORMAT = "tallywood"
VERSION = 1
_HEADER = "header.json"


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def damaged(path: str | os.PathLike[str], cause: object) -> ValueError:
    return ValueError(f"{path} is damaged, or is not a Tallywood model file ({cause})")


def write(
    path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, "arrays": list(arrays), **header})
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo carries no time, so equal models give equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")  # it could unpack to any size
    return archive.read(name)


def read(path: str | os.PathLike[str]) -> Contents:
    faults = zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError, OSError
    with open(os.path.expanduser(path), "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(_member(archive, _HEADER))
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            if header["version"] <= VERSION:
                members = {name: _member(archive, f"{name}.npy") for name in header["arrays"]}
                arrays = {name: np.load(BufferReader(data)) for name, data in members.items()}
                return Contents(header, arrays)
        except (*faults, RuntimeError) as error:
            raise damaged(path, error) from error
    raise ValueError(
        f"{path} has format version {header['version']}, but this Tallywood reads up to version "
        f"{VERSION}. Upgrade Tallywood to open it."
    )
