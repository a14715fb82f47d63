"""Metrics of a finished model over a table of any size."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tallywood.cluster.team import Job, Team
from tallywood.data.binned import validation_table
from tallywood.data.budget import Budget
from tallywood.data.dataset import Dataset
from tallywood.data.pages import Pages, arrange, open_pages
from tallywood.data.table import Share
from tallywood.fitting import measure
from tallywood.metrics import METRICS, SCORING_ROW_BYTES, scoring_state
from tallywood.trees.model import TreeModel

_LEAST_PROBABILITY = 2.0**-52


def as_log_odds(pages: Pages) -> None:
    """Turns a forest's probabilities into the margins that metrics expect."""
    xp = pages.device.xp
    for page in pages.scan("margin", write=["margin"]):
        for output in page.margin:
            rest = 1.0 if len(page.margin) > 1 else xp.maximum(1.0 - output, _LEAST_PROBABILITY)
            output[...] = xp.log(xp.maximum(output, _LEAST_PROBABILITY) / rest)


def _measure(model: TreeModel, metrics: Sequence[str], share: Share, job: Job) -> None:
    with ExitStack() as stack:
        (pages,) = open_pages(stack, [share], [scoring_state(metrics, model.outputs)], job.device)
        working = SCORING_ROW_BYTES * max(pages.rows, default=0)
        arrange([pages], Budget.measure(job.placement, job.device), working, None, job.placement)
        for page in pages.scan("codes", write=["margin"]):
            model.fill_margins(page.codes, page.margin, job.device)
        if model.ensemble.averaged and model.schema.classes is not None:
            as_log_odds(pages)
        job.report({name: METRICS[name].compute(pages, job.collective) for name in metrics})


def evaluate(
    model: TreeModel, data: Dataset, metrics: Sequence[str], team: Team, owner: str
) -> dict[str, float]:
    table = validation_table(data, team, model.binning, owner, verify=False)
    return measure(table, team, partial(_measure, model, metrics))
