"""A Dataset as pages of byte codes, for trees."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from tallywood.cluster.team import Team
from tallywood.data.blocks import Block, Reading
from tallywood.data.dataset import Dataset
from tallywood.data.discovery import discover
from tallywood.data.ingest import Ask, ingest, learn_and_ingest
from tallywood.data.schema import Binning
from tallywood.data.store import Arrays, Recipe
from tallywood.data.survey import Findings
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


def _recipe(reading: Reading, binning: Binning, verify: bool) -> Recipe:
    schema = binning.schema
    size = row_bytes(schema.width) + _STATE_BYTES + 8 * len(schema.classes or ())
    return Recipe(reading, Binner(binning), size, verify)


def training_table(
    data: Dataset, team: Team, *, max_bin: int, missing: float, classes: bool, verify: bool
) -> tuple[Binning, Table]:
    """`verify` asks for a fingerprint even of a table that cannot change between readings."""
    source = data.source
    reading = source.reading(source.names, missing, classes=classes)
    verify = verify or source.can_change

    def learn(ask: Ask) -> tuple[Binning, Recipe, Findings]:
        binning, found = discover(ask, reading, max_bin, source.can_change)
        return binning, _recipe(reading, binning, verify), found

    key = "binned", max_bin, repr(missing), classes, verify
    return data.cached(team, key, lambda: learn_and_ingest(source, team, learn))


def validation_table(
    data: Dataset, team: Team, binning: Binning, owner: str, *, verify: bool
) -> Table:
    reading = binning.schema.reading(data.source, owner)
    verify = verify or data.source.can_change
    header, arrays = binning.to_contents()
    digest = sha256(repr(header).encode() + b"".join(a.tobytes() for a in arrays.values())).digest()

    def prepare() -> tuple[None, Table]:
        return None, ingest(Partitions(data.source, team), _recipe(reading, binning, verify), team)

    return data.cached(team, ("validation", digest, verify), prepare)[1]
