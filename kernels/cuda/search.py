from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array, Penalties, Restrictions, Step

_BLOCK_FEATURES = 4


def search_splits(
    fresh: Array,
    pool: Array,
    features: Array,
    step: Step,
    scale: Array,
    penalties: Penalties,
    rules: Restrictions,
    candidates: Array,
    nodes: Array,
) -> None:
    count, pairs = len(features), len(step.pairs)
    variant = {
        "RESTRICTED": int(rules.active),
        "BOUNDED": int(rules.bounded),
        "COUNTED": int(rules.least_rows > 0),
    }
    bounds = rules.max_step, rules.directions, rules.bounds
    launch(
        kernel("search", "scan_features", **variant),
        (ceil_div(count, _BLOCK_FEATURES), pairs),
        64 * _BLOCK_FEATURES,
        *(fresh, pool, fresh.shape[1], features, count, step.pairs, step.first_child),
        *(int(step.keep), scale, penalties.reg_lambda, penalties.reg_alpha),
        *(penalties.min_child_weight, nodes, candidates, rules.left_out, *bounds),
        *(rules.least_rows, rules.fresh_counts, rules.pool_counts),
    )
    launch(
        kernel("search", "choose_splits", **variant),
        2 * pairs if step.first_child else 1,
        32,
        *(candidates, count, step.pairs, step.first_child, scale, *penalties, nodes, rules.keys),
        *(rules.tallied, len(rules.tallied), rules.level_features, rules.node_features),
        *(rules.groups, rules.groups.shape[1], rules.paths, *bounds),
    )
