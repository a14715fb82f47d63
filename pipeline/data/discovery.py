"""Learns a table's schema and bin edges, in one pass unless some column needs a closer look."""

import math
from dataclasses import replace

import numpy as np

from tallywood.data.blocks import Reading
from tallywood.data.categories import choose_categories, in_order
from tallywood.data.columns import Label
from tallywood.data.edges import choose_edges, crowded, keys_to_floats
from tallywood.data.fingerprint import DataChanged
from tallywood.data.ingest import Ask
from tallywood.data.schema import Binning, Schema
from tallywood.data.sketch import feature_cells, make_net
from tallywood.data.survey import TARGET, Findings, Questions
from tallywood.kernels.records import (
    CATEGORICAL,
    LARGEST_KEY,
    MISSING,
    NUMERIC,
    NUMERIC_WITH_MISSING,
)

MAX_CLASSES = 4096
MAX_LEVELS = 2**20  # of a categorical column in a linear model
_MAX_CLOSER_LOOKS = 8
# Zero lies far from both signs' keys, so each gets a region of its own.
_BY_SIGN = np.array([[MISSING, MISSING], [MISSING + 1, -1], [0, 0], [1, LARGEST_KEY]])
_ALL_INTEGERS = np.array([[MISSING + 1, LARGEST_KEY]])
_NO_CELLS = np.empty((0, 3), np.int64)


def _first_look(ask: Ask, questions: Questions) -> tuple[Questions, Findings]:
    found = ask(questions)
    if found.rows and not 2**-4 <= found.heaviest < 2**42 / found.rows:
        # The weights vanish in, or overflow, the usual integer unit.
        power = min(60 - math.ceil(math.log2(found.rows * found.heaviest)), 1000)
        questions = replace(questions, unit=2.0**power)
        found = ask(questions)
    return questions, found


def _classes(found: Findings, reading: Reading) -> tuple[Label, ...]:
    name, tally = f"The target {reading.target_name!r}", found.tallies[TARGET]
    if not tally.exact or len(tally.weights) > MAX_CLASSES:
        raise ValueError(
            f"{name} has more than {MAX_CLASSES:,} classes, which is the limit. If it is a "
            "quantity, use a regressor."
        )
    classes = in_order(list(tally.weights), name)
    if len(classes) < 2:
        raise ValueError(f"{name} has only one class, {classes[0]!r}; a classifier needs two")
    return tuple(classes)


def _label_type(found: Findings, reading: Reading) -> str | None:
    return (
        next(iter(found.label_types)) if reading.classes and len(found.label_types) == 1 else None
    )


def discover_schema(ask: Ask, reading: Reading, verify: bool) -> tuple[Schema, Findings]:
    """A schema with every level of each categorical column, and the findings of its one pass."""
    # The least unit: every row counts once, whatever its weight.
    found = ask(Questions(reading, None, None, 0.0, verify, MAX_LEVELS))
    categories: list[tuple[Label, ...] | None] = [None] * reading.width
    for at, tally in found.tallies.items():
        if at != TARGET and tally.total:
            if not tally.exact:
                raise ValueError(
                    f"{reading.describe(at)} has more than {MAX_LEVELS:,} categories, which is the "
                    "limit for a linear model. Group the rare ones, or leave the column out."
                )
            categories[at] = tuple(in_order(list(tally.weights), reading.describe(at)))
    classes = _classes(found, reading) if reading.classes else None
    kind = _label_type(found, reading)
    return Schema(reading.names, tuple(categories), reading.missing, classes, kind), found


def _is_whole(cells: np.ndarray, has_floats: bool) -> bool:
    """Whether these are integers that float64 may not tell apart."""
    if has_floats or not len(cells):
        return False
    return bool(abs(keys_to_floats(np.array([cells[0, 0], cells[-1, 1]]))).max() >= 2**53)


def discover(ask: Ask, reading: Reading, max_bin: int, verify: bool) -> tuple[Binning, Findings]:
    """The binning, and the first pass's findings."""
    features = range(reading.width)
    net = make_net([_BY_SIGN] * reading.width, np.zeros(reading.width, bool))
    questions, first = _first_look(
        ask, Questions(reading, net, None, 2.0**20, verify, count_stored=True)
    )
    assert first.sketch is not None
    classes = _classes(first, reading) if reading.classes else None

    cells = feature_cells(first.sketch, net)
    has_missing = [bool(found[0, 0] == MISSING) for found in cells]
    cells = [found[int(skip) :] for found, skip in zip(cells, has_missing, strict=True)]
    tallies = {at: tally for at, tally in first.tallies.items() if at != TARGET and tally.total}
    if mixed := [at for at in tallies if len(cells[at])]:
        raise ValueError(
            f"{reading.describe(min(mixed))} holds text or categories in some partitions and "
            "numbers in others. Give it one type."
        )
    value_bins = [max(2, max_bin - missing) for missing in has_missing]
    whole = np.array([_is_whole(cells[at], at in first.with_floats) for at in features])
    recount = {at: list(tally.weights) for at, tally in tallies.items() if not tally.exact}
    recounted = set(recount)

    for look in range(_MAX_CLOSER_LOOKS):
        bounds, kept = [], []
        for at in features:
            anew = whole[at] and look == 0
            reopened = crowded(cells[at], value_bins[at])
            bounds.append(_ALL_INTEGERS if anew else cells[at][reopened, :2])
            kept.append(
                _NO_CELLS if anew else cells[at][~reopened] if reopened.any() else cells[at]
            )
        if not recount and not any(map(len, bounds)):
            break
        net = make_net(bounds, whole)
        found = ask(replace(questions, net=net, labels=recount, count_stored=False))
        if found.sketch is None or found.prints[:2] != first.prints[:2]:
            raise DataChanged
        for at, finer in enumerate(feature_cells(found.sketch, net)):
            if len(finer):
                joined = np.concatenate([kept[at], finer])
                cells[at] = joined[np.argsort(joined[:, 0])]
        tallies.update(found.tallies)
        recount = {}

    most = max(2, max_bin - 1)
    categories = {
        at: choose_categories(tally, at in recounted, most, reading.describe(at))
        for at, tally in tallies.items()
    }
    keys = [
        Binning.category_keys(len(categories[at]))
        if at in categories
        else choose_edges(cells[at], value_bins[at], whole[at])
        for at in features
    ]
    kinds = np.where(has_missing, NUMERIC_WITH_MISSING, NUMERIC).astype(np.int32)
    kinds[list(categories)] = CATEGORICAL
    known = tuple(map(categories.get, features))
    schema = Schema(reading.names, known, reading.missing, classes, _label_type(first, reading))
    return Binning(schema, tuple(keys), whole, kinds, first.stored is not None), first
