"""A tree model in the data's own terms: thresholds and categories in place of bins."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from tallywood.data.schema import Binning
from tallywood.io.portable import PortableTrees, Signature, Tree
from tallywood.kernels.records import NUMERIC
from tallywood.trees.ensemble import Ensemble
from tallywood.trees.model import TreeModel

IMPORTANCES = ("gain", "count", "cover")


def _values(ensemble: Ensemble) -> np.ndarray:
    return ensemble.shares if ensemble.shares.shape[1] else ensemble.nodes["value"][:, None]


def addends(ensemble: Ensemble) -> np.ndarray:
    """float64[nodes, columns]. Column c of tree t adds to output (t * columns + c) % outputs."""
    return np.asarray(_values(ensemble) / (ensemble.rounds if ensemble.averaged else 1))


def importances(model: TreeModel, kind: str) -> np.ndarray:
    """Each feature's total over its splits."""
    if kind not in IMPORTANCES:
        raise ValueError(f"kind must be one of {', '.join(IMPORTANCES)}, not {kind!r}")
    splits = model.ensemble.nodes[model.ensemble.nodes["feature"] >= 0]
    weights = None if kind == "count" else splits[kind]
    return np.bincount(splits["feature"], weights, model.schema.width)


def _thresholds(nodes: np.ndarray, binning: Binning) -> np.ndarray:
    """For each node: NaN unless it splits numbers, and infinite if only missing ones go right."""
    edges = [np.append(binning.thresholds(at), np.inf) for at in range(binning.schema.width)]
    places = np.cumsum([0, *map(len, edges)])[nodes["feature"]] + nodes["bin"]
    numeric = (nodes["feature"] >= 0) & (nodes["bin"] >= 0)
    return np.where(numeric, np.concatenate(edges)[places * numeric], np.nan)


def _going(model: TreeModel, node: int, left: bool) -> list[int]:
    """The numbers of the categories that a node sends to one side."""
    ensemble = model.ensemble
    known = model.schema.categories[ensemble.nodes["feature"][node]] or ()
    bits = np.unpackbits(ensemble.masks[ensemble.mask_of[node]].view(np.uint8), bitorder="little")
    return np.flatnonzero(bits[: len(known)] == left).tolist()


def node_table(model: TreeModel, trees: range, names: pd.Index) -> pd.DataFrame:
    ensemble = model.ensemble
    span = slice(ensemble.roots[trees.start], ensemble.roots[trees.stop])
    nodes, values = ensemble.nodes[span], _values(ensemble)[span]
    tree, leaf = np.repeat(trees, ensemble.sizes[trees]), nodes["feature"] < 0
    categories = np.full(len(nodes), None, object)
    for node in np.flatnonzero(nodes["bin"] < 0).tolist():
        known = model.schema.categories[nodes["feature"][node]] or ()
        categories[node] = tuple(known[at] for at in _going(model, span.start + node, left=True))
    table = {
        "tree": tree,
        "node": np.arange(span.start, span.stop) - ensemble.roots[tree],
        "feature": pd.Categorical.from_codes(nodes["feature"], names),
        "threshold": _thresholds(nodes, model.binning),
        "categories": categories,
        "missing_left": pd.arrays.BooleanArray(nodes["missing_left"].copy(), leaf),
        "left": pd.arrays.IntegerArray(nodes["left"].copy(), leaf),
        "right": pd.arrays.IntegerArray(nodes["left"] + 1, leaf),
        "gain": np.where(leaf, np.nan, nodes["gain"]),
        "cover": nodes["cover"],
    }
    several = [f"value:{label}" for label in model.schema.classes or ()]
    labels = ["value"] if values.shape[1] == 1 else several
    return pd.DataFrame({**table, **dict(zip(labels, values.T, strict=True))})


def portable(model: TreeModel, signature: Signature) -> PortableTrees:
    """The first round's leaves take in the starting values, which not every format has."""
    ensemble = model.ensemble
    thresholds, values = _thresholds(ensemble.nodes, model.binning), addends(ensemble)
    columns = values.shape[1]

    def trees() -> Iterator[Tree]:
        for at, (root, stop) in enumerate(pairwise(ensemble.roots.tolist())):
            own = ensemble.nodes[root:stop]
            sets = {
                node: _going(model, root + node, left=not own["missing_left"][node])
                for node in np.flatnonzero(own["bin"] < 0).tolist()
            }
            rules = own["feature"], own["left"], thresholds[root:stop], own["missing_left"]
            for column in range(columns):
                later, output = divmod(at * columns + column, model.outputs)
                value = values[root:stop, column] + (0.0 if later else ensemble.base[output])
                yield Tree(output, *rules, value, own["gain"] / columns, own["cover"], sets)

    used = np.unique(ensemble.nodes["feature"][~np.isnan(thresholds)]).tolist()
    edges = {feature: model.binning.thresholds(feature) for feature in used}
    gappy = frozenset(np.flatnonzero(model.binning.kinds != NUMERIC).tolist())
    count = len(ensemble.sizes) * columns
    return PortableTrees(signature, trees, count, edges, gappy if model.binning.sparse else None)
