"""Copies and joins tiny cuDF frames as whole tables, since cuDF spends 0.2 ms on every column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tallywood.device import is_on_gpu


def is_cudf_frame(data: Any) -> bool:
    return hasattr(data, "columns") and is_on_gpu(data)


@dataclass(eq=False)
class _Categories:
    """Equal only if the codes mean the same. cuDF's own comparison ignores the labels' order."""

    kind: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Categories):
            return False
        if self.kind is other.kind:
            return True
        own, others = self.kind.categories, other.kind.categories
        return bool(own.dtype == others.dtype and own.equals(others))


class CudfPiece:
    """A copy of a frame's rows. Pieces of equal `layout` can be joined."""

    def __init__(self, frame: Any) -> None:
        from pylibcudf.concatenate import concatenate

        self._table = concatenate([frame.to_pylibcudf()[0]])
        self._names = frame.columns.tolist()
        self._kinds = [_Categories(k) if k.name == "category" else k for k in frame.dtypes.tolist()]
        self.layout = *self._names, *self._kinds

    def __len__(self) -> int:
        return int(self._table.num_rows())

    @staticmethod
    def join(pieces: Sequence["CudfPiece"]) -> Any:
        import cudf
        from pylibcudf.concatenate import concatenate

        names, kinds = pieces[0]._names, pieces[0]._kinds
        table = concatenate([piece._table for piece in pieces])
        frame = cudf.DataFrame.from_pylibcudf(table, {"columns": names})
        for name, coded in zip(names, kinds, strict=True):
            if isinstance(coded, _Categories):
                labels = coded.kind.categories
                frame[name] = cudf.CategoricalIndex.from_codes(frame[name], labels, ordered=False)
        return frame
