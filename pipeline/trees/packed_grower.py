"""Grows trees over packed pages. A byte column is tallied as one feature with joint codes."""

from typing import Any

import numpy as np

from tallywood.data.packed_codes import in_nibbles, joint_table
from tallywood.data.pages import Pages
from tallywood.device import to_host
from tallywood.kernels.packing_records import Digits
from tallywood.kernels.records import Step
from tallywood.trees.grower import Grower
from tallywood.trees.settings import TreeSettings


def joint_bytes(pages: Pages, settings: TreeSettings) -> int:
    """The most that a pair's joint histograms take."""
    columns = 0 if pages.packing is None else len(pages.packing.columns)
    return 16 * 256 * columns * (1 + settings.counts_rows)


class PackedGrower(Grower):
    def __init__(self, pages: Pages, *arguments: Any) -> None:
        super().__init__(pages, *arguments)
        assert pages.packing is not None
        xp, self._packing = self.device.xp, pages.packing
        self._kernels = self.device.primitives("packing")
        if self.picks.active:  # each of a tree's features gets a column, so their number is fixed
            count = len(self.rules.tallied)
            self._packing = self._packing._replace(
                columns=self.device.upload(joint_table(np.full(count, 256))),
                members=xp.empty(count, np.int32),
                starts=xp.arange(count + 1, dtype=np.int32),
            )
        self.tallied = self._packing.columns
        self.bins, cells = int(self.tallied[:, 1].max()), int(self.tallied[:, 1].sum())
        sums, counts = (xp.zeros((len(own), cells, 2), np.int64) for own in self.tallies)
        self.tallies = [sums, counts]
        self._in_nibbles = not self.picks.active and in_nibbles(to_host(self._packing.fields))

    def draw_features(self) -> None:
        super().draw_features()
        if self.picks.active:
            self._kernels.pick_columns(self.rules.tallied, self._packing)

    def digits(self) -> Digits:
        fields = self._packing.fields
        if self._in_nibbles:
            return Digits(fields, self.features, 16, self.exchange.fresh[0], nibbles=True)
        return super().digits()._replace(fields=fields)

    def search(self, step: Step) -> None:
        """Joint histograms are taken apart once for all pages. Sums are exact either way."""
        is_joint = not (self._in_nibbles and self.takes_one_pass(step))
        for joint, fresh in zip(self.tallies, self.exchange.fresh, strict=True):
            if len(joint) and is_joint:
                out = fresh[: len(step.pairs)]
                self._kernels.take_apart(joint, self._packing, self.features, out)
        super().search(step)
