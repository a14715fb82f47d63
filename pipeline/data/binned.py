"""A Dataset as pages of byte codes, for trees."""

from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from tallywood.cluster.team import Team
from tallywood.cluster.worker import WorkerLost
from tallywood.data.blocks import Block, Reading
from tallywood.data.dataset import Dataset
from tallywood.data.discovery import discover, require_rows
from tallywood.data.fingerprint import DataChanged
from tallywood.data.schema import Binning, UnknownClass
from tallywood.data.sources import DaskSource
from tallywood.data.store import Arrays, Recipe
from tallywood.data.survey import Findings, Questions, survey
from tallywood.data.table import Partitions, Table
from tallywood.device import Device
from tallywood.kernels.records import Array, Edges, row_bytes

_STATE_BYTES = 48  # for each row, beside 8 for each class


@dataclass(eq=False)
class Binner:
    """Bins blocks, and keeps its edges on each device that it meets."""

    binning: Binning
    _edges: dict[str, Edges] = field(default_factory=dict)

    def codes(self, block: Block, reading: Reading, device: Device) -> Array:
        if device.name not in self._edges:
            self._edges[device.name] = self.binning.edges(device)
        numbers = self.binning.schema.encode(block, reading, device)
        return device.kernels.bin_columns(numbers, self._edges[device.name])

    def __call__(self, block: Block, reading: Reading, device: Device) -> Arrays:
        # Copies, since a view of one column would keep the raw partition alive.
        target = self.binning.schema.encode_target(block, reading, device).copy()
        arrays = {"codes": self.codes(block, reading, device), "target": target}
        return arrays if block.weight is None else {**arrays, "weight": block.weight.copy()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Binner, (self.binning,)


def _ingest(
    partitions: Partitions, reading: Reading, binning: Binning, team: Team, verify: bool
) -> Table:
    schema = binning.schema
    size = row_bytes(schema.width) + _STATE_BYTES + 8 * len(schema.classes or ())
    table = Table(partitions, Recipe(reading, Binner(binning), size, verify))
    team.persevere(lambda: table.shares(team), table.progress)
    require_rows(table.fingerprint.rows, partitions.source.weight is not None)
    return table


def _learn(
    partitions: Partitions, reading: Reading, max_bin: int, team: Team, verify: bool
) -> tuple[Binning, Table]:
    def attempt(questions: Questions) -> Findings:
        try:
            return survey(partitions.tasks(team), questions, team)
        except WorkerLost:
            partitions.release()
            raise

    def ask(questions: Questions) -> Findings:
        return team.persevere(lambda: attempt(questions), lambda: None)

    can_change = partitions.source.can_change
    binning, found = discover(ask, reading, max_bin, can_change)
    require_rows(found.rows, partitions.source.weight is not None)
    assert binning is not None
    try:
        table = _ingest(partitions, reading, binning, team, verify)
    except UnknownClass as error:
        raise DataChanged from error
    if can_change and table.fingerprint[:2] != found.prints[:2]:
        raise DataChanged
    return binning, table


def training_table(
    data: Dataset, team: Team, *, max_bin: int, missing: float, classes: bool, verify: bool
) -> tuple[Binning, Table]:
    """`verify` asks for a fingerprint even of a table that cannot change between readings."""
    source = data.source
    reading = source.reading(source.names, missing, classes=classes)
    verify = verify or source.can_change

    def prepare() -> tuple[Binning, Table]:
        partitions = Partitions(source, team)
        if isinstance(source, DaskSource):
            with suppress(DataChanged):
                return _learn(partitions, reading, max_bin, team, verify)
            partitions.keep(team)
        try:
            return _learn(partitions, reading, max_bin, team, verify)
        except DataChanged as error:
            raise DataChanged("The data changed while it was being read. Fit again.") from error

    return data.cached(team, ("binned", max_bin, repr(missing), classes, verify), prepare)


def validation_table(
    data: Dataset, team: Team, binning: Binning, owner: str, *, verify: bool
) -> Table:
    reading = binning.schema.reading(data.source, owner)
    verify = verify or data.source.can_change
    header, arrays = binning.to_contents()
    digest = sha256(repr(header).encode() + b"".join(a.tobytes() for a in arrays.values())).digest()

    def prepare() -> tuple[None, Table]:
        return None, _ingest(Partitions(data.source, team), reading, binning, team, verify)

    return data.cached(team, ("validation", digest, verify), prepare)[1]
