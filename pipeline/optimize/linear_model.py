"""Coefficients, together with the columns that they multiply."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tallywood.data.blocks import Block, Reading
from tallywood.data.raw import Design, outputs_of
from tallywood.data.schema import Schema
from tallywood.device import Device
from tallywood.io.model_file import Contents
from tallywood.kernels.linear_records import MARGINS, LinearRows, LinearTerms
from tallywood.kernels.records import Array
from tallywood.losses import SQUARED_ERROR, Loss

SCRATCH_BYTES = 32 * 2**20  # the most that a pass can use well


def linear_terms(loss: Loss, unit: float, centres: Array, coefficients: Array) -> LinearTerms:
    # Boosting's factor on the softmax's hessian is no part of the loss itself.
    parameter = loss.parameter if loss.outputs == 1 else 1.0
    return LinearTerms(loss.formula, loss.value, parameter, unit, centres, coefficients)


@dataclass(eq=False)
class LinearModel:
    design: Design
    loss: Loss
    coefficients: np.ndarray  # float64[outputs, design.width + 1]: the intercept is last
    means: np.ndarray  # float64[design.width], weighted, of the training rows
    _terms: dict[str, LinearTerms] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearModel, (self.design, self.loss, self.coefficients, self.means)

    @property
    def schema(self) -> Schema:
        return self.design.schema

    @property
    def outputs(self) -> int:
        return len(self.coefficients)

    def fill_margins(self, rows: LinearRows, margins: Array, device: Device) -> None:
        if device.name not in self._terms:
            centres = device.xp.zeros(len(self.design.numeric))
            # Margins need no loss, so all models share one compiled kernel.
            terms = linear_terms(SQUARED_ERROR, 1.0, centres, device.xp.array(self.coefficients))
            device.synchronize()  # other streams will read these
            self._terms[device.name] = terms
        run = device.primitives("linear").linear_pass
        run(MARGINS, rows, self._terms[device.name], margins, SCRATCH_BYTES)

    def margins(self, block: Block, reading: Reading, device: Device) -> Array:
        """float64[outputs, rows]."""
        margins = device.xp.empty((self.outputs, block.rows))
        self.fill_margins(self.design.rows(block, reading, device), margins, device)
        return margins

    def to_contents(self) -> Contents:
        arrays = {"coefficients": self.coefficients, "means": self.means}
        return Contents({"schema": self.schema.to_header()}, arrays)

    @classmethod
    def from_contents(cls, contents: Contents, loss: Loss) -> "LinearModel":
        design = Design(Schema.from_header(contents.header["schema"]))
        coefficients, means = (
            np.ascontiguousarray(contents.arrays[name], float) for name in ("coefficients", "means")
        )
        shapes = (outputs_of(design.schema), design.width + 1), (design.width,)
        if (coefficients.shape, means.shape) != shapes:
            raise ValueError("its coefficients do not match its columns")
        return cls(design, loss, coefficients, means)
