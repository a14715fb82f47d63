"""Explanations and exports of linear models."""

from functools import partial

import numpy as np

from tallywood.data.blocks import Block, Reading
from tallywood.device import Device
from tallywood.estimators.serving import Compute, Serving
from tallywood.io.portable import Link, PortableLinear, Signature
from tallywood.kernels.records import Array
from tallywood.optimize.linear_model import LinearModel


def _shap_values(model: LinearModel, block: Block, reading: Reading, device: Device) -> Array:
    """How far each column's term lies from its mean over the training rows."""
    xp, design, width = device.xp, model.design, model.schema.width
    rows, slopes = design.rows(block, reading, device), model.coefficients[:, :-1]
    means = np.zeros((model.outputs, width + 1))
    np.add.at(means.T, design.feature_of, (slopes * model.means).T)
    means[:, width] = -means.sum(axis=1) - model.coefficients[:, -1]
    values = xp.zeros((block.rows, model.outputs, width + 1))
    by_place = device.upload(np.concatenate([slopes.T, np.zeros((1, model.outputs))]))
    by_column = values.transpose(0, 2, 1)
    if rows.numbers is not None:
        terms = rows.numbers[:, :, None] * by_place[: len(design.numeric)]
        by_column[:, device.upload(design.numeric)] = terms
    if rows.starts is not None and rows.values is not None:
        owners = xp.searchsorted(rows.starts, xp.arange(len(rows.values)), "right") - 1
        xp.add.at(by_column, (owners, rows.places), rows.values[:, None] * by_place[rows.places])
    elif rows.places is not None:  # a missing category's place is -1, whose term is zero
        categorical = np.setdiff1d(np.arange(width), design.numeric)
        by_column[:, device.upload(categorical)] = by_place[rows.places]
    if rows.base_margin is not None:
        by_column[:, width] = rows.base_margin
    values -= device.upload(means)
    return values


class LinearServing(Serving):
    model_: LinearModel

    def _shap_values(self) -> Compute:
        return partial(_shap_values, self.model_)

    def _link(self) -> Link:
        return "log" if self.model_.loss.log_link else super()._link()

    def _portable(self, signature: Signature, format: str) -> PortableLinear:
        if format != "onnx":
            raise ValueError(f"The {format} export holds trees. Export a linear model to ONNX.")
        coefficients = self.model_.coefficients
        return PortableLinear(
            signature, coefficients[:, -1], coefficients[:, :-1].T, self.model_.design.feature_of
        )
