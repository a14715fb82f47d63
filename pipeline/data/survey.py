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
from tallywood.data.categories import Tally, merge_tallies, tally_text
from tallywood.data.columns import Label, Text
from tallywood.data.fingerprint import Fingerprint, concatenated, fingerprint
from tallywood.data.sketch import Net, Sketch, merge_sketches, sketch_block
from tallywood.device import Device
from tallywood.kernels.records import MISSING

TARGET = -1  # the target's key among the tallies
_FAN_IN = 8


@dataclass(frozen=True)
class Questions:
    reading: Reading
    net: Net
    labels: Mapping[int, Sequence[Label]] | None  # the labels to count; None counts all
    unit: float  # integer weights are the rows' weights times this
    verify: bool  # take fingerprints


@dataclass(frozen=True)
class Findings:
    rows: int = 0
    heaviest: float = 0.0
    sketch: Sketch | None = None
    tallies: Mapping[int, Tally] = field(default_factory=dict)
    with_floats: frozenset[int] = frozenset()  # features that held floats other than NaN
    prints: Fingerprint = field(default_factory=Fingerprint)
    label_types: frozenset[str | None] = frozenset()


def _survey_block(block: Block, questions: Questions, device: Device) -> Findings:
    xp, units, heaviest = device.xp, None, 1.0
    if block.weight is not None:
        heaviest = float(block.weight.max())
        units = xp.rint(xp.clip(block.weight * questions.unit, 1, 2.0**62)).astype(np.int64)
    texts = {TARGET: block.target} if isinstance(block.target, Text) else {}
    nothing = xp.broadcast_to(xp.full((1, 1), np.nan, np.float32), (block.rows, 1))
    numbers, is_float = [], []
    for group in block.groups:
        if isinstance(group, Text):
            texts[len(is_float)], group = group, nothing
        numbers.append(group)
        is_float += [group.dtype.kind == "f"] * group.shape[1]
    sketch = sketch_block(numbers, units, questions.net, device)
    ends = sketch.starts[questions.net.regions.starts]
    has_values = np.append(MISSING, sketch.cells[:, 1])[ends[1:]] != MISSING
    with_floats = np.flatnonzero(has_values & (np.diff(ends) > 0) & is_float)
    only = questions.labels
    tallies = {
        column: tally_text(text, units, None if only is None else only[column], device)
        for column, text in texts.items()
        if only is None or column in only
    }
    prints = fingerprint(block, device) if questions.verify else Fingerprint()
    floats, kinds = frozenset(with_floats.tolist()), frozenset([block.label_type])
    return Findings(block.rows, heaviest, sketch, tallies, floats, prints, kinds)


def _merge(net: Net, *parts: Findings) -> Findings:
    def merge(first: Findings, second: Findings) -> Findings:
        tallies = {
            column: tally
            for column in {*first.tallies, *second.tallies}
            if (tally := merge_tallies(first.tallies.get(column), second.tallies.get(column)))
        }
        return Findings(
            first.rows + second.rows,
            max(first.heaviest, second.heaviest),
            merge_sketches(first.sketch, second.sketch, net),
            tallies,
            first.with_floats | second.with_floats,
            concatenated([first.prints, second.prints]),
            first.label_types | second.label_types,
        )

    return reduce(merge, parts)


def _survey_partition(questions: Questions, placement: Placement, partition: Partition) -> Findings:
    device, found = placement.device(alone=False), Findings()
    with device.active():
        size = Budget.measure(placement, device).block_bytes
        for block in read_blocks(partition, questions.reading, device, size):
            found = _merge(questions.net, found, _survey_block(block, questions, device))
            del block
    return found


def survey(partitions: Sequence[Delayed], questions: Questions, team: Team) -> Findings:
    look = dask.delayed(partial(_survey_partition, questions, team.placement), pure=False)
    merge = dask.delayed(partial(_merge, questions.net), pure=False)
    tasks = [look(partition) for partition in partitions]
    while len(tasks) > 1:
        tasks = [merge(*tasks[at : at + _FAN_IN]) for at in range(0, len(tasks), _FAN_IN)]
    (found,) = team.compute(tasks)
    assert isinstance(found, Findings)
    return found
