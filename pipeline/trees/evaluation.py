"""Metrics of a finished model over a table of any size."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tallywood.cluster.team import Job, Team
from tallywood.data.binned import validation_table
from tallywood.data.budget import Budget
from tallywood.data.dataset import Dataset
from tallywood.data.pages import arrange, open_pages
from tallywood.data.table import Share
from tallywood.metrics import METRICS, SCORING_ROW_BYTES, scoring_state
from tallywood.trees.model import TreeModel


def _measure(model: TreeModel, metrics: Sequence[str], share: Share, job: Job) -> None:
    with ExitStack() as stack:
        (pages,) = open_pages(stack, [share], [scoring_state(metrics, model.outputs)], job.device)
        working = SCORING_ROW_BYTES * max(pages.rows, default=0)
        arrange([pages], Budget.measure(job.placement, job.device), working, None, job.placement)
        for page in pages.scan("codes", write=["margin"]):
            model.fill_margins(page.codes, page.margin, job.device)
        job.report({name: METRICS[name].compute(pages, job.collective) for name in metrics})


def evaluate(
    model: TreeModel, data: Dataset, metrics: Sequence[str], team: Team, owner: str
) -> dict[str, float]:
    table = validation_table(data, team, model.binning, owner, verify=False)
    scores: dict[str, float] = {}

    def attempt() -> None:
        shares = table.shares(team).items()
        team.launch(
            {w: partial(_measure, model, metrics, share) for w, share in shares}, scores.update
        )

    team.persevere(attempt, table.progress)
    return scores
