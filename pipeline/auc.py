"""The exact area under the ROC curve, in the memory of one page.

Each page's sorted negatives go round all workers in turn, and every row adds up the weight of
those that it outranks.
"""

import math
from collections.abc import Iterator

import numpy as np

from tallywood.cluster.collective import Collective
from tallywood.data.pages import SCORED, Page, Pages, outputs
from tallywood.device import Device
from tallywood.exact import exact_mean, exact_sums, target_term, terms
from tallywood.kernels.records import Array
from tallywood.losses import log_probabilities


def _among_positives(value: float, target: float, parameter: float) -> tuple[float, float]:
    return value * target, target


def _scores(page: Page, label: int, device: Device) -> Array:
    return (
        page.margin[0] if len(page.margin) == 1 else log_probabilities(page.margin, device)[label]
    )


def _negatives(page: Page, label: int, unit: float, device: Device) -> Array:
    """int64[2, negatives + 1]: the bits of the sorted scores, and the weight below each."""
    xp = device.xp
    chosen = xp.flatnonzero(page.target != label)
    scores = _scores(page, label, device)[chosen]
    order = xp.argsort(scores)
    weights = xp.ones(len(chosen)) if page.weight is None else page.weight[chosen[order]]
    packed = xp.zeros((2, len(chosen) + 1), np.int64)
    packed[0, :-1] = scores[order].view(np.int64)
    packed[1, 1:] = xp.cumsum(xp.rint(weights * unit).astype(np.int64))
    return packed


def _all_negatives(
    pages: Pages, collective: Collective, label: int, unit: float
) -> Iterator[Array]:
    device = collective.device
    for rank, count in enumerate(collective.gather(np.array(len(pages.rows))).tolist()):
        for index in range(count):
            own = pages.scan(*SCORED, only=slice(index, index + (rank == collective.rank)))
            held = [_negatives(page, label, unit, device) for page in own]
            length = int(collective.gather(np.array(held[0].shape[1] if held else 0))[rank])
            packed = held[0] if held else device.xp.zeros((2, length), np.int64)
            collective.sum(packed)
            yield packed


def _one_against_rest(pages: Pages, collective: Collective, label: int) -> tuple[float, float]:
    """The class's share of the weight, and its area."""
    device, scan = collective.device, pages.scan(*SCORED)
    rows = (terms(target_term, p.margin[0], p.target, p.weight, label=label) for p in scan)
    positive, total = (value or 0 for value in exact_sums(rows, collective))
    if not 0 < positive < total:
        return float(positive > 0), math.nan
    unit = 2.0 ** min(60 - math.ceil(math.log2(total - positive)), 1000)
    for page in pages.scan(write=["outranked"]):
        page.outranked.fill(0)
    negative = 0
    for packed in _all_negatives(pages, collective, label, unit):
        ranked, below = packed[0, :-1].view(np.float64), packed[1]
        negative += int(below[-1])
        for page in pages.scan("margin", "outranked", write=["outranked"]):
            scores = _scores(page, label, device)
            for side in ("left", "right") if len(ranked) else ():  # so that a tie counts half
                page.outranked += below[device.xp.searchsorted(ranked, scores, side)]
    rows = (
        terms(_among_positives, p.outranked / (2.0 * negative), p.target, p.weight, label=label)
        for p in pages.scan("outranked", "target", "weight")
    )
    return float(positive / total), exact_mean(rows, collective)


def area_under_curve(pages: Pages, collective: Collective) -> float:
    """With several classes, the mean of each one's against the rest, weighted by their shares."""
    if outputs(pages) == 1:
        return _one_against_rest(pages, collective, 1)[1]
    areas = [_one_against_rest(pages, collective, label) for label in range(outputs(pages))]
    return math.fsum(share * area for share, area in areas if share)
