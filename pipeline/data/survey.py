"""One pass over a table that counts its values, labels and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import dask
import numpy as np
from dask.delayed import Delayed

from tallywood.cluster.team import Team
from tallywood.cluster.worker import Placement
from tallywood.data.blocks import Block, Partition, Reading, read_blocks
from tallywood.data.budget import Budget
from tallywood.data.categories import CAPACITY, Tally, merge_tallies, tally_text
from tallywood.data.columns import Label, Text
from tallywood.data.fingerprint import Fingerprint, concatenated, fingerprint
from tallywood.data.sketch import Net, Sketch, merge_sketches, sketch_block, sketch_sparse
from tallywood.data.sparse import SparseRows
from tallywood.device import Device
from tallywood.kernels.records import MISSING, Array

TARGET = -1  # the target's key among the tallies
_FAN_IN = 2  # counts that wait for their siblings take memory


@dataclass(frozen=True)
class Questions:
    reading: Reading
    net: Net | None  # None leaves the numbers uncounted
    labels: Mapping[int, Sequence[Label]] | None  # the labels to count; None counts all
    unit: float  # integer weights are the rows' weights times this
    verify: bool  # take fingerprints
    capacity: int = CAPACITY  # how many labels of a column are counted exactly
    count_stored: bool = False


@dataclass(frozen=True)
class Findings:
    rows: int = 0
    heaviest: float = 0.0
    sketch: Sketch | None = None
    tallies: Mapping[int, Tally] = field(default_factory=dict)
    with_floats: frozenset[int] = frozenset()  # features that held floats other than NaN
    prints: Fingerprint = field(default_factory=Fingerprint)
    label_types: frozenset[str | None] = frozenset()
    feature_bytes: int = 0  # the most that a block's rows took each, as numbers and places
    stored: np.ndarray | None = None  # of sparse rows: the entries in each column


def _feature_bytes(block: Block) -> int:
    if isinstance(sparse := block.groups[0], SparseRows):
        return int(9 + (sparse.places.nbytes + sparse.values.nbytes) // block.rows)
    numbers = [group for group in block.groups if not isinstance(group, Text)]
    size = max((group.dtype.itemsize for group in numbers), default=0)
    return int(
        size * sum(group.shape[1] for group in numbers) + 4 * (len(block.groups) - len(numbers))
    )


def _sketch(
    block: Block, units: Array | None, net: Net, missing: float, device: Device
) -> tuple[Sketch, frozenset[int]]:
    """Also the features that hold floats."""
    xp = device.xp
    if isinstance(sparse := block.groups[0], SparseRows):
        rows, absent = sparse.blanked(missing, device), MISSING if missing == 0 else 0
        return sketch_sparse(rows, units, absent, net, device), frozenset(
            range(len(net.regions.whole))
        )
    nothing = xp.broadcast_to(xp.full((1, 1), np.nan, np.float32), (block.rows, 1))
    numbers = [nothing if isinstance(group, Text) else group for group in block.groups]
    is_float = [group.dtype.kind == "f" for group in numbers for _ in range(group.shape[1])]
    sketch = sketch_block(numbers, units, net, device)
    ends = sketch.starts[net.regions.starts]
    has_values = np.append(MISSING, sketch.cells[:, 1])[ends[1:]] != MISSING
    return sketch, frozenset(np.flatnonzero(has_values & (np.diff(ends) > 0) & is_float).tolist())


def _survey_block(block: Block, questions: Questions, device: Device) -> Findings:
    xp, units, heaviest = device.xp, None, 1.0
    if block.weight is not None:
        heaviest = float(block.weight.max())
        units = xp.rint(xp.clip(block.weight * questions.unit, 1, 2.0**62)).astype(np.int64)
    texts = {TARGET: block.target} if isinstance(block.target, Text) else {}
    feature = 0
    for group in block.groups:
        if isinstance(group, Text):
            texts[feature] = group
        feature += 1 if isinstance(group, Text | SparseRows) else group.shape[1]
    net, reading = questions.net, questions.reading
    sketch, floats = (
        (None, frozenset[int]())
        if net is None
        else _sketch(block, units, net, reading.missing, device)
    )
    only = questions.labels
    tallies = {
        column: tally_text(
            text, units, None if only is None else only[column], device, questions.capacity
        )
        for column, text in texts.items()
        if only is None or column in only
    }
    prints = fingerprint(block, device) if questions.verify else Fingerprint()
    kinds, size = frozenset([block.label_type]), _feature_bytes(block)
    stored = None
    if isinstance(sparse := block.groups[0], SparseRows) and questions.count_stored:
        stored = sparse.column_counts(reading.width, device)
    return Findings(block.rows, heaviest, sketch, tallies, floats, prints, kinds, size, stored)


def _merge(questions: Questions, *parts: Findings) -> Findings:
    net, capacity = questions.net, questions.capacity

    def merge(first: Findings, second: Findings) -> Findings:
        tallies = {
            column: tally
            for column in {*first.tallies, *second.tallies}
            if (
                tally := merge_tallies(
                    first.tallies.get(column), second.tallies.get(column), capacity
                )
            )
        }
        stored = [part.stored for part in (first, second) if part.stored is not None]
        return Findings(
            first.rows + second.rows,
            max(first.heaviest, second.heaviest),
            None if net is None else merge_sketches(first.sketch, second.sketch, net),
            tallies,
            first.with_floats | second.with_floats,
            concatenated([first.prints, second.prints]),
            first.label_types | second.label_types,
            max(first.feature_bytes, second.feature_bytes),
            np.sum(stored, axis=0) if stored else None,
        )

    return reduce(merge, parts)


def _survey_partition(questions: Questions, placement: Placement, partition: Partition) -> Findings:
    device, found = placement.device(alone=False), Findings()
    with device.active():
        size = Budget.measure(placement, device).block_bytes
        for block in read_blocks(partition, questions.reading, device, size):
            found = _merge(questions, found, _survey_block(block, questions, device))
            del block
    return found


def survey(partitions: Sequence[Delayed], questions: Questions, team: Team) -> Findings:
    look = dask.delayed(partial(_survey_partition, questions, team.placement), pure=False)
    merge = dask.delayed(partial(_merge, questions), pure=False)
    tasks = [look(partition) for partition in partitions]
    while len(tasks) > 1:
        tasks = [merge(*tasks[at : at + _FAN_IN]) for at in range(0, len(tasks), _FAN_IN)]
    (found,) = team.compute(tasks)
    assert isinstance(found, Findings)
    return found
