"""Boosting on several shapes, and with each growth mode, objective, sampling and constraint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.bench import Bench
from harness.case import Case
from harness.fits import BOOSTING, fit_case
from harness.libraries import Job
from harness.tables import SparseTable, Table
from shapes import SHAPES

CPU_SHAPES = {
    "small": SHAPES["small"],
    "tall": (1_000_000, 28),
    "medium": (200_000, 90),
    "wide": (50_000, 1000),
}
LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}
MODES = {
    "sampling/subsample": {"subsample": 0.5},
    "sampling/bytree": {"colsample_bytree": 0.5},
    "sampling/bylevel": {"colsample_bylevel": 0.5},
    "sampling/bynode": {"colsample_bynode": 0.5},
    "constraint/monotone": {"monotone_constraints": "(1,0,0,-1" + ",0" * 24 + ")"},
    "constraint/interaction": {"interaction_constraints": str([[*range(16)], [*range(12, 28)]])},
    "constraint/max_delta_step": {"max_delta_step": 0.7},
    "constraint/min_child_samples": {"min_child_samples": 20},
    "objective/weighted": {"scale_pos_weight": 3},
}
OBJECTIVES = {  # the kind of target, the metric, and the settings
    "squared": ("positive", "RMSE", {"objective": "reg:squarederror"}),
    "absolute": ("positive", "MAE", {"objective": "reg:absoluteerror"}),
    "quantile": (
        "positive",
        "pinball at 0.9",
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
    ),
    "huber": ("positive", "pseudo-Huber", {"objective": "reg:pseudohubererror"}),
    "poisson": ("positive", "Poisson deviance", {"objective": "count:poisson"}),
    "gamma": ("positive", "Gamma deviance", {"objective": "reg:gamma"}),
    "tweedie": ("positive", "Tweedie deviance", {"objective": "reg:tweedie"}),
    "ndcg": ("ranks", "1 - NDCG@10", {"objective": "rank:ndcg"}),
    "pairwise": ("ranks", "1 - NDCG@10", {"objective": "rank:pairwise"}),
    "map": ("ranks", "1 - MAP@10", {"objective": "rank:map"}),
}


def cases(bench: Bench) -> Iterator[Case]:
    tables = {name: Table(*shape) for name, shape in bench.pick(SHAPES, CPU_SHAPES).items()}
    usual = tables[bench.pick("higgs", "tall")]

    def a_tree(name: str, table: Table, metric: str = "log loss", **settings: Any) -> Case:
        trees = bench.pick(50 if "max_leaves" in settings else 100, 30)
        job = Job("boosting", table, BOOSTING | settings, metric=metric, binned=True, a_tree=True)
        return fit_case(bench, name, job.with_trees(trees))

    plain = {shape: a_tree(f"tree/{shape}", table) for shape, table in tables.items()}
    yield from plain.values()
    for shape, table in tables.items():
        yield fit_case(bench, f"binning/{shape}", Job("boosting", table, BOOSTING, rounds=1))
    for shape, table in tables.items():
        trees = 30 if shape == "wide" else 100
        yield fit_case(bench, f"whole/{shape}", Job("boosting", table, BOOSTING, trees))
    for shape in bench.pick(("higgs", "year"), ("tall", "medium")):
        yield a_tree(f"leafwise/{shape}", tables[shape], **LEAF_WISE)
    for name, settings in MODES.items():
        yield a_tree(name, usual, **settings)
    wide = tables[bench.pick("epsilon", "wide")]
    for share in (0.1, 0.5):
        yield a_tree(f"sampling/wide-{share}", wide, colsample_bytree=share)
    for name, (target, metric, settings) in OBJECTIVES.items():
        yield a_tree(f"objective/{name}", replace(usual, target=target), metric, **settings)
    yield a_tree("objective/multiclass", replace(usual, classes=10))
    for shape, table in tables.items():
        wide_bins = {"256 bins": plain[shape].own}
        yield replace(a_tree(f"bins16/{shape}", table, max_bin=16), references=wide_bins)
    yield a_tree("sparse", SparseTable(bench.pick(10_000_000, 200_000), 5000))
