"""The user's handle on a table."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

from tallywood.cluster.team import Team
from tallywood.data.pages import describe_bytes
from tallywood.data.sources import Source, open_source
from tallywood.data.table import Table
from tallywood.data.tiers import Tier

Learned = TypeVar("Learned")


class Dataset:
    """A table to train on, validate on or score.

    `source` is a Parquet or CSV file, folder, glob or fsspec URL (or a list of them), or a frame or
    array of any supported library. `target`, `weight`, `base_margin` (which is added to each row's
    margin) and `group` (each row's query, for ranking) name its columns, or are columns of their
    own. `columns` limits the features.
    `storage_options` go to fsspec; `column_types` settle CSV columns that leave doubt.

    The first fit reads the source and keeps its binned pages on the workers, so a later fit with
    the same `max_bin` reads nothing. They are freed by `close`, or when the Dataset is dropped.
    """

    def __init__(
        self,
        source: Any,
        target: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        column_types: Mapping[str, str] | None = None,
    ) -> None:
        self.source: Source = open_source(
            source,
            target,
            weight,
            columns,
            base_margin,
            query=group,
            storage_options=storage_options,
            column_types=column_types,
        )
        self._forget()

    def _forget(self) -> None:
        self._tables: dict[tuple[Hashable, ...], tuple[Any, Table]] = {}
        self._lock = threading.Lock()

    def cached(
        self, team: Team, key: Hashable, prepare: Callable[[], tuple[Learned, Table]]
    ) -> tuple[Learned, Table]:
        """The pages of one kind on this team's device, with what was learned in making them."""
        entry = team.identity, team.placement.device_name, key
        with self._lock:
            if entry not in self._tables:
                self._tables[entry] = prepare()
            return self._tables[entry]

    def prepared(self, team: Team) -> list[tuple[Any, Table]]:
        """All that `cached` holds on this team's device."""
        place = team.identity, team.placement.device_name
        with self._lock:
            return [entry for key, entry in self._tables.items() if key[:2] == place]

    def close(self) -> None:
        """Frees the pages. A later fit reads the source again."""
        while self._tables:  # a reference cycle elsewhere must not keep them until it is collected
            self._tables.popitem()[1][1].drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Source]:
        return {"source": self.source}

    def __setstate__(self, state: dict[str, Source]) -> None:
        self.source = state["source"]
        self._forget()

    def __repr__(self) -> str:
        source, tables = self.source, [table for _, table in self._tables.values()]
        parts = [f"{source.width:,} features"]
        if source.target is not None:
            parts.append(f"target {source.name_of(source.target, 'y')!r}")
        if not tables:
            return f"<Dataset: {', '.join(parts)}; not read yet>"
        sizes: Counter[Tier] = sum((table.bytes_by_tier for table in tables), Counter())
        rows = tables[-1].fingerprint.rows
        return f"<Dataset: {rows:,} rows, {', '.join(parts)}; {describe_bytes(sizes)}>"
