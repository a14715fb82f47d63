from typing import Any

from tallywood.kernels.cuda.launch import attribute, ceil_div, kernel, launch
from tallywood.kernels.records import Array, Penalties, Restrictions, ShortLists, Step

_BLOCK_FEATURES = 2
_BLOCKS = 64  # for a processor, beyond which a block takes a longer run of features
_LONGEST_RUN = 32


def _kernel(name: str, penalties: Penalties, rules: Restrictions, short: bool = False) -> Any:
    return kernel(
        "search",
        name,
        RESTRICTED=int(rules.active),
        BOUNDED=int(rules.bounded),
        COUNTED=int(rules.least_rows > 0),
        SHRUNK=int(penalties.reg_alpha > 0),
        SHORT=int(short),
    )


def scan_features(
    fresh: Array,
    pool: Array,
    features: Array,
    step: Step,
    scale: Array,
    penalties: Penalties,
    rules: Restrictions,
    candidates: Array,
    nodes: Array,
    first: int = 0,
    short: ShortLists | None = None,
) -> None:
    """Only here: the `short` lists are tallied first, without passing through `fresh`."""
    count, pairs = len(features), len(step.pairs)
    run = _BLOCK_FEATURES
    rows: tuple[Any, ...] = None, 0, None, None, None, None, 0
    if short is not None:
        wanted = _BLOCKS * attribute("MultiProcessorCount")
        run = min(run * ceil_div(count * pairs, run * wanted), _LONGEST_RUN)
        rows = short.codes, short.codes.shape[1], short.high, *short.lists[:3], short.rows
    launch(
        _kernel("scan_features", penalties, rules, short is not None),
        (ceil_div(count, run), pairs),
        64 * _BLOCK_FEATURES,
        *(fresh, pool, fresh.shape[1], features, count, step.pairs, step.first_child),
        *(int(step.keep), scale, penalties.reg_lambda, penalties.reg_alpha),
        *(penalties.min_child_weight, nodes, candidates, rules.left_out, int(rules.tallies_all)),
        *(rules.max_step, rules.directions, rules.bounds),
        *(rules.least_rows, rules.fresh_counts, rules.pool_counts, first, candidates.shape[1]),
        *(run, *rows),
    )


def choose_splits(
    step: Step,
    scale: Array,
    penalties: Penalties,
    rules: Restrictions,
    candidates: Array,
    nodes: Array,
) -> None:
    launch(
        _kernel("choose_splits", penalties, rules),
        2 * len(step.pairs) if step.first_child else 1,
        32 * min(ceil_div(candidates.shape[1], 128), 8),
        *(candidates, candidates.shape[1], step.pairs, step.first_child, scale, *penalties, nodes),
        *(rules.keys, rules.tallied, len(rules.tallied), rules.level_features, rules.node_features),
        *(rules.groups, rules.groups.shape[1], rules.paths),
        *(rules.max_step, rules.directions, rules.bounds),
    )
