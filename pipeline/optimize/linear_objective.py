"""A linear model's mean loss and its derivatives, over all workers' rows.

Rank 0 runs the optimiser and the others follow its orders, so that machines which round
differently cannot disagree on the next step.
"""

import math
from collections.abc import Iterator

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.pages import Pages
from tallywood.data.raw import ROW_ARRAYS, Design, page_rows
from tallywood.data.sparse import SparseRows, row_of_entries
from tallywood.data.table import Share
from tallywood.device import to_host
from tallywood.kernels.linear_records import (
    MARGINS,
    ROW_CURVATURES,
    TOTALS,
    LinearRows,
    LinearTerms,
)
from tallywood.kernels.records import Array
from tallywood.losses import Loss, probabilities, require_targets
from tallywood.optimize.linear_model import linear_terms

HESSIAN, _DISMISSED = -1, -2  # orders beside the kernels' tasks


class Objective:
    """Its coefficients multiply centred numbers, so a column's offset costs no precision."""

    def __init__(
        self,
        pages: Pages,
        share: Share,
        design: Design,
        loss: Loss,
        collective: Collective,
        *,
        centred: bool,
        room: int,
    ) -> None:
        self.design, self.loss, self.device = design, loss, collective.device
        self._pages, self._share, self._collective, self._room = pages, share, collective, room
        self._run = self.device.primitives("linear").linear_pass
        xp, width = self.device.xp, design.width
        self.shape = loss.outputs, width + 1
        self._unit, self.centres = 1.0, xp.zeros(width)

        own = np.zeros(3 + loss.outputs)
        for rows in self._scan():
            require_targets(rows.target, loss)
            dense = 0 if rows.numbers is None else rows.numbers.size
            own[:3] += rows.rows, dense, 0 if rows.places is None else rows.places.size
            if rows.base_margin is not None:
                weight = 1.0 if rows.weight is None else rows.weight[:, None]
                own[3:] += to_host((rows.base_margin * weight).sum(axis=0))
        count, dense, entries, *margins = collective.gather(own).sum(axis=0).tolist()
        self.rows, self.cells = int(count), int(dense + entries)
        totals = self._sums(TOTALS, xp.zeros(self.shape))
        self.total_weight = float(totals[0, -1])
        collective.check()
        self._unit = 1.0 / self.total_weight
        self.means = totals[0, :width] * self._unit
        self.mean_targets = to_host(totals[:, width]) * self._unit
        self.mean_base_margins = np.array(margins) * self._unit
        if centred and dense:
            self.centres[: len(design.numeric)] = self.means[: len(design.numeric)]

    @property
    def sample_stride(self) -> int:
        """The Hessian comes from every so-many-th row of the table, wherever those lie."""
        size = math.prod(self.shape)
        return max(1, self.rows // max(16 * size, min(2**28 // size**2, 2**16)))

    def ask(self, order: int, coefficients: Array) -> Array:
        """On rank 0: a kernel task's sums, or the HESSIAN."""
        self._announce(order, coefficients)
        return self._carry_out(order, coefficients)

    def check(self) -> None:
        self._collective.check()

    def dismiss(self) -> None:
        self._announce(_DISMISSED, self.device.xp.zeros(self.shape))

    def follow(self) -> None:
        """On the other ranks: carries out orders until dismissed."""
        while True:
            message = self.device.xp.zeros(math.prod(self.shape) + 1)
            self._collective.sum(message)
            order = float(message[-1])
            self.check()
            if order == _DISMISSED:
                return
            self._carry_out(int(order), message[:-1].reshape(self.shape))

    def _announce(self, order: int, coefficients: Array) -> None:
        if self._collective.size > 1:
            xp = self.device.xp
            self._collective.sum(xp.concatenate([coefficients.ravel(), xp.full(1, float(order))]))

    def _carry_out(self, order: int, coefficients: Array) -> Array:
        return self._hessian(coefficients) if order == HESSIAN else self._sums(order, coefficients)

    def _scan(self) -> Iterator[LinearRows]:
        return map(page_rows, self._pages.scan(*ROW_ARRAYS))

    def _terms(self, coefficients: Array) -> LinearTerms:
        return linear_terms(self.loss, self._unit, self.centres, coefficients)

    def _sums(self, task: int, coefficients: Array) -> Array:
        sums = self.device.xp.zeros((self.shape[0], self.shape[1] + 1))
        terms = self._terms(coefficients)
        for rows in self._scan():
            self._run(task, rows, terms, sums, self._room)
        self._collective.sum(sums)
        return sums

    def _sample(self) -> Iterator[LinearRows]:
        """The sampled rows, a few at a time, with a number for every coefficient."""
        stride, step = self.sample_stride, max(1, self._room // (32 * math.prod(self.shape)))
        for rows, stored in zip(self._scan(), self._pages.store.pages, strict=True):
            picked, start = [], 0
            for run in stored.runs:
                skipped = -(self._share.first_rows[run.partition] + run.start) % stride
                picked.append(np.arange(start + skipped, start + run.rows, stride))
                start += run.rows
            chosen = self.device.upload(np.concatenate(picked))
            for first in range(0, len(chosen), step):
                yield self._expanded(rows, chosen[first : first + step])

    def _expanded(self, rows: LinearRows, chosen: Array) -> LinearRows:
        xp = self.device.xp
        numbers = xp.zeros((len(chosen), self.shape[1]))
        if rows.numbers is not None:
            dense = rows.numbers.shape[1]
            numbers[:, :dense] = rows.numbers[chosen] - self.centres[:dense]
        if rows.starts is not None:
            taken = SparseRows(rows.starts, rows.places, rows.values).take(chosen, self.device)
            numbers[row_of_entries(taken.starts, self.device), taken.places] = taken.values
        elif rows.places is not None:  # a missing category lands on the intercept
            numbers[xp.arange(len(chosen))[:, None], rows.places[chosen]] = 1.0
        numbers[:, -1] = 1.0
        given = rows.target, rows.weight, rows.base_margin
        sides = (None if side is None else side[chosen] for side in given)
        return LinearRows(len(chosen), numbers, None, None, None, *sides)

    def _hessian(self, coefficients: Array) -> Array:
        """An estimate, as float64[coefficients, coefficients]."""
        xp, (outputs, places) = self.device.xp, self.shape
        hessian = xp.zeros((outputs * places,) * 2)
        blocks = xp.zeros((outputs, places, places))
        padded = xp.concatenate([coefficients, xp.zeros((outputs, 1))], axis=1)
        terms = linear_terms(self.loss, self._unit, xp.zeros(places), padded)
        for rows in self._sample():
            numbers: Array = rows.numbers
            by_row = xp.empty((outputs, rows.rows))
            self._run(ROW_CURVATURES, rows, terms, by_row, self._room)
            for output in range(outputs):
                scaled = numbers * xp.sqrt(by_row[output])[:, None]
                blocks[output] += scaled.T @ scaled
            if outputs > 1:
                self._run(MARGINS, rows, terms, by_row, self._room)
                weight = self._unit * (1.0 if rows.weight is None else rows.weight)
                shares = probabilities(by_row, self.device) * weight**0.5
                scaled = (shares.T[:, :, None] * numbers[:, None]).reshape(rows.rows, -1)
                hessian -= scaled.T @ scaled
        for output in range(outputs):
            own = slice(output * places, (output + 1) * places)
            hessian[own, own] = blocks[output]
        self._collective.sum(hessian)
        hessian *= self.sample_stride
        return hessian
