"""A tree's sampling and constraints, in the form that the kernels take."""

import math

import numpy as np

from tallywood.device import Device
from tallywood.kernels.cpu.forest_rows import stream
from tallywood.kernels.records import PATH_GROUPS, Array, Restrictions
from tallywood.trees.settings import TreeSettings


def _group_bits(groups: tuple[tuple[int, ...], ...], width: int) -> np.ndarray:
    members = np.zeros((width, len(groups) + -len(groups) % 64), bool)
    for number, group in enumerate(groups):
        members[list(group), number] = True
    return np.packbits(members, axis=1).view(np.int64) if groups else members.astype(np.int64)


def restrictions(
    settings: TreeSettings, features: np.ndarray, nodes: int, counts: list[Array], device: Device
) -> Restrictions:
    """With room for that many nodes. `counts` are the fresh and the kept histograms of rows."""
    xp, width = device.xp, len(features)
    sizes = [width]
    for share in settings.colsample:
        sizes.append(max(1, int(sizes[-1] * share + 1e-9)))
    tallied = np.column_stack([features[:, :3], np.arange(width)])[: sizes[1]].astype(np.int32)
    groups = _group_bits(settings.interactions, width)
    return Restrictions(
        keys=device.upload(np.array([stream(settings.seed, 0), 0, 0], np.int64)),
        tallied=device.upload(tallied),
        left_out=xp.zeros(width, bool),
        level_features=sizes[2],
        node_features=sizes[3],
        groups=device.upload(groups),
        bounded=bool(settings.monotone or settings.max_delta_step),
        directions=device.upload(np.array(settings.monotone or [0] * width, np.int32)),
        max_step=settings.max_delta_step or math.inf,
        least_rows=settings.min_child_samples * settings.counts_rows,
        fresh_counts=counts[0],
        pool_counts=counts[1],
        paths=xp.zeros((nodes, PATH_GROUPS + groups.shape[1]), np.int64),
        bounds=xp.zeros((nodes, 3)),
    )
