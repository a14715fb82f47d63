from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array, Penalties, Step

_BLOCK_FEATURES = 4


def search_splits(
    fresh: Array,
    pool: Array,
    features: Array,
    step: Step,
    scale: Array,
    penalties: Penalties,
    candidates: Array,
    nodes: Array,
) -> None:
    count, pairs = len(features), len(step.pairs)
    launch(
        kernel("search", "scan_features"),
        (ceil_div(count, _BLOCK_FEATURES), pairs),
        64 * _BLOCK_FEATURES,
        *(fresh, pool, fresh.shape[1], features, count, step.pairs, step.first_child),
        *(int(step.keep), scale, penalties.reg_lambda, penalties.reg_alpha),
        *(penalties.min_child_weight, nodes, candidates),
    )
    children = 2 * pairs if step.first_child else 1
    arguments = candidates, count, step.pairs, step.first_child, scale, *penalties, nodes
    launch(kernel("search", "choose_splits"), children, 32, *arguments)
