"""`tallywood predict` and `tallywood explain`: rows stream through the model into a file."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallywood.commands.inputs import Files, Many, chosen_columns, load, require_writable
from tallywood.commands.models import dated_features, feature_names, ranked
from tallywood.commands.output import Result
from tallywood.data.dataset import Dataset
from tallywood.data.sources import open_source
from tallywood.io.csv_file import CsvPart
from tallywood.io.files import column_names
from tallywood.io.table_writer import writing
from tallywood.progress import progress_bar

_BATCH_CELLS = 2**22

Answer = Callable[[pa.Table], Sequence[np.ndarray]]


def _warn_of_serial_dates(table: pa.Table, dated: Sequence[str]) -> None:
    for name in dated:
        column = table.column(name)
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if numeric and 0 < (largest := pc.max(column).as_py() or 0) < 1e14:
            warnings.warn(
                f"Column {name!r} has numbers such as {largest:g}, but the model seems to have "
                "been trained on dates. If these are a spreadsheet's dates, save them as dates.",
                stacklevel=1,
            )


class Rows:
    """Files, read as a model expects them."""

    def __init__(
        self,
        path: Path,
        device: str | None,
        files: Files,
        keep: Many,
        base_margin: str | None = None,
    ) -> None:
        self.model, self._parts = load(path, device), files.open()
        self._inputs = [str(path), *(part.path for part in self._parts)]
        self.keep = chosen_columns(keep, self._parts)
        self._margins = chosen_columns([base_margin] if base_margin else (), self._parts)
        schema = self.model.model_.schema
        # A model that was fitted on an array takes the other columns, in their order.
        others = [
            name for name in column_names(self._parts) if name not in (*self.keep, *self._margins)
        ]
        source = open_source(self._parts, columns=None if schema.names else others)
        self._features = schema.reading(source, "the model").names or ()
        self._known = dict(zip(self._features, schema.categories, strict=True))
        for part in self._parts:
            if isinstance(part, CsvPart):  # an id need not be of one type
                mixed = (
                    name for name in self.keep if name in part.names and part.types[name].fault
                )
                self._known = dict.fromkeys(mixed, ()) | self._known

    def _kept_schema(self) -> pa.Schema:
        """Types that hold the kept columns of every file."""
        schemas = [pa.schema([(name, pa.null()) for name in self.keep])]
        for part in self._parts if self.keep else ():
            if first := next(part.read(self.keep, 1, False, self._known), None):
                # Dictionaries differ from file to file.
                schemas.append(
                    pa.schema(
                        (f.name, f.type.value_type if pa.types.is_dictionary(f.type) else f.type)
                        for f in first.schema
                    )
                )
        return pa.unify_schemas(schemas, promote_options="permissive")

    def _batches(self, label: str, outputs: int) -> Iterator[pa.Table]:
        columns = list(dict.fromkeys([*self._features, *self.keep, *self._margins]))
        total, done = sum(part.rows for part in self._parts), 0
        step = max(1, _BATCH_CELLS // (len(columns) + outputs))
        dated = [self._features[at] for at in dated_features(self.model)]
        if not total:
            raise ValueError("The data has no rows")
        with progress_bar(label, total, show=True) as update:
            for part in self._parts:
                for table in part.read(columns, step, False, self._known):
                    _warn_of_serial_dates(table, () if done else dated)
                    yield table
                    done += len(table)
                    update(done, "")

    def answer(self, label: str, names: list[str], compute: Answer, out: Path | None) -> Result:
        """Runs `compute`, which gives a column for each of `names`, on every batch of rows."""
        if twice := set(self.keep).intersection(names):
            raise ValueError(f"Cannot keep {min(twice)!r}: the output has a column of that name")
        kept, rows = self._kept_schema(), 0
        with ExitStack() as stack:
            if out is not None:
                require_writable(out, self._inputs)
                write = stack.enter_context(writing(out))
            for table in self._batches(label, len(names)):
                features = table.select(self._features).rename_columns(feature_names(self.model))
                if self._margins:
                    features = Dataset(features, base_margin=table.column(self._margins[0]))
                columns, rows = compute(features), rows + len(table)
                if out is not None:
                    copied = table.select(self.keep).cast(kept).columns
                    write(pa.table([*copied, *columns], [*self.keep, *names]))
        return {"rows": rows, **({} if out is None else {"out": str(out)})}


def predict(rows: Rows, out: Path, proba: bool) -> Result:
    model = rows.model
    if proba and not model.is_classifier:
        raise ValueError(f"--proba needs a classifier, but the model is a {type(model).__name__}")
    classes = [f"probability_{label}" for label in (model.classes_ if proba else ())]

    def compute(table: pa.Table) -> list[np.ndarray]:
        return [model.predict(table), *(model.predict_proba(table).T if proba else ())]

    return rows.answer("Predicting", ["prediction", *classes], compute, out)


def explain(rows: Rows, out: Path | None) -> Result:
    model: Any = rows.model
    if rows.keep and out is None:
        raise ValueError("--keep needs --out")
    names, outputs = [*feature_names(model), "bias"], model.model_.outputs
    totals = np.zeros(len(names))
    prefixes = [f"{label}:" for label in model.classes_] if outputs > 1 else [""]

    def compute(table: pa.Table) -> list[np.ndarray]:
        values = model.explain(table).reshape(len(table), outputs, -1)
        totals[:] += abs(values).sum(axis=(0, 1))
        return list(values.reshape(len(table), -1).T)

    columns = [f"{prefix}shap_{name}" for prefix in prefixes for name in names]
    result = rows.answer("Explaining", columns, compute, out)
    return result | {"mean_absolute_shap": ranked(model, totals[:-1] / (result["rows"] * outputs))}
