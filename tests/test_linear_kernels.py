"""The fused pass of both devices, against plain NumPy on an expanded design."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, log_softmax

from tallywood import losses
from tallywood.device import resolve_device, to_host
from tallywood.kernels import linear_records as tasks
from tallywood.kernels.linear_records import LinearRows
from tallywood.optimize.linear_model import linear_terms

ROWS, UNIT = 203, 0.25


def features(rng, dense, entries, dtype):
    """The kernel's arrays, the numbers' centres, and the centred design that they stand for."""
    numbers, centres = (rng.normal(size=(ROWS, dense)) + 3).astype(dtype), rng.normal(3, 1, dense)
    arrays, design = {"numbers": numbers} if dense else {}, [numbers - centres]
    if entries == "categories":
        codes = rng.integers(-1, 4, (ROWS, 7))
        arrays["places"] = np.where(codes < 0, -1, codes + dense + 4 * np.arange(7)).astype("i4")
        design += [codes[:, [column]] == np.arange(4) for column in range(7)]
    elif entries == "sparse":
        full = (
            rng.normal(size=(ROWS, 40)) * (rng.random((ROWS, 40)) < rng.random((ROWS, 1)))
        ).astype(dtype)
        csr = sparse.csr_array(full)
        arrays |= {"places": csr.indices, "starts": csr.indptr.astype("i8"), "values": csr.data}
        design.append(full)
    return arrays, centres, np.hstack(design)


def expected(design, coefficients, target, weight, base_margin):
    margins = design @ coefficients[:, :-1].T + coefficients[:, -1] + base_margin
    if len(coefficients) == 1:
        wanted, probability = target[:, None], expit(margins)
        loss = np.logaddexp(0, margins) - wanted * margins
    else:
        wanted = target[:, None] == np.arange(len(coefficients))
        probability, loss = np.exp(log_softmax(margins, 1)), -log_softmax(margins, 1) * wanted
    w = UNIT * weight[:, None] * np.ones_like(margins)
    g, h = w * (probability - wanted), w * probability * (1 - probability)
    return {
        tasks.GRADIENT: np.column_stack([g.T @ design, g.sum(0), (w * loss).sum(0)]),
        tasks.CURVATURE: np.column_stack([h.T @ design**2, h.sum(0), h.sum(0)]),
        tasks.TOTALS: np.column_stack([w.T @ design, (w * wanted).sum(0), w.sum(0)]),
        tasks.MARGINS: margins.T,
        tasks.ROW_CURVATURES: h.T,
    }


@pytest.mark.parametrize("outputs", [1, 7])
@pytest.mark.parametrize(
    ("dense", "entries", "dtype"),
    [
        (1, None, "f8"),
        (64, "categories", "f8"),
        (100, None, "f4"),
        (300, "categories", "f8"),  # several warps share a row
        (2100, "categories", "f8"),  # a row does not fit a block
        (0, "categories", "f8"),
        (0, "sparse", "f8"),
    ],
)
def test_every_task_matches_numpy(device, dense, entries, dtype, outputs):
    rng, on = np.random.default_rng(dense), resolve_device(device, 2)
    arrays, centres, design = features(rng, dense, entries, dtype)
    coefficients = rng.normal(size=(outputs, design.shape[1] + 1)) / design.shape[1] ** 0.5
    sides = {
        "target": rng.integers(0, max(outputs, 2), ROWS).astype(float),
        "weight": rng.random(ROWS),
        "base_margin": rng.normal(size=(ROWS, outputs)),
    }
    loss = losses.LOGISTIC if outputs == 1 else losses.softmax(outputs)
    with on.active():
        rows = LinearRows(ROWS, **{name: on.upload(a) for name, a in (arrays | sides).items()})
        terms = linear_terms(loss, UNIT, on.upload(centres), on.upload(coefficients))
        for task, wanted in expected(design, coefficients, **sides).items():
            for room in (2**10, 2**24):
                out = on.xp.zeros(wanted.shape)
                on.primitives("linear").linear_pass(task, rows, terms, out, room)
                np.testing.assert_allclose(to_host(out), wanted, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (losses.SQUARED_ERROR, -2.0),
        (losses.LOGISTIC, 1.0),
        *((losses.tweedie(power), 2.5) for power in (0.0, 1.0, 1.3, 2.0, 3.0)),
        *((losses.tweedie(power), 0.0) for power in (1.0, 1.3)),
    ],
)
def test_a_loss_has_its_gradient_as_its_derivative_and_zero_as_its_least(loss, target):
    def value(margin):
        return loss.value(margin, target, loss.parameter)[0]

    gradient, hessian = loss.formula(0.3, target, loss.parameter)
    assert (value(0.3 + 1e-6) - value(0.3 - 1e-6)) / 2e-6 == pytest.approx(gradient, rel=1e-7)
    assert hessian > 0
    assert value(loss.link(target)) == pytest.approx(0, abs=1e-12)
