"""Writes trees as LightGBM's text model."""

import json
import re
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from tallywood.io.portable import PortableTrees, Signature, Tree

_ZERO = float(np.float32(1e-35))  # LightGBM reads values up to this size as zero
_CATEGORICAL, _MISSING_LEFT, _NAN_IS_MISSING = 1, 2, 8
_ROOT_COUNT = 2**30


def _lines(fields: dict[str, object]) -> str:
    def text(value: object) -> str:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return " ".join(map(str, items)) if isinstance(items, list) else str(items)

    return "".join(f"{name}={text(value)}\n" for name, value in fields.items())


def _bit_words(members: list[int]) -> list[int]:
    bits = sum(1 << member for member in members)
    return [bits >> shift & 0xFFFFFFFF for shift in range(0, max(bits.bit_length(), 1), 32)]


def _tree(number: int, tree: Tree) -> str:
    tree = tree.swapped(tree.has_set & tree.missing_left)  # listed categories go left
    inner, has_set = tree.feature >= 0, tree.has_set
    place = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner, dtype=int))
    words = [_bit_words(members) for members in tree.sets.values()]
    thresholds = tree.threshold.astype(object)
    thresholds[has_set] = range(len(words))
    kinds = _NAN_IS_MISSING + _CATEGORICAL * has_set + _MISSING_LEFT * tree.missing_left
    # LightGBM's SHAP values go by counts of rows, so the counts carry the covers' proportions.
    counts = np.rint(tree.cover / tree.cover[0] * _ROOT_COUNT).astype(np.int64).clip(1)
    fields: dict[str, object] = {
        "Tree": number,
        "num_leaves": (~inner).sum(),
        "num_cat": len(words),
        "split_feature": tree.feature[inner],
        "split_gain": tree.gain[inner].clip(max=1e38),
        "threshold": thresholds[inner],
        "decision_type": kinds[inner],
        "left_child": place[tree.left[inner]],
        "right_child": place[tree.left[inner] + 1],
    }
    for kind, chosen in (("leaf", ~inner), ("internal", inner)):
        fields[f"{kind}_value"] = tree.value[chosen]
        fields[f"{kind}_weight"] = tree.cover[chosen]
        fields[f"{kind}_count"] = counts[chosen]
    if words:
        fields["cat_boundaries"] = list(accumulate(map(len, words), initial=0))
        fields["cat_threshold"] = [word for own in words for word in own]
    return _lines({**fields, "is_linear": 0, "shrinkage": 1}) + "\n\n"


def _objective(signature: Signature) -> dict[str, object]:
    if signature.link == "softmax":
        return {"objective": f"multiclass num_class:{signature.outputs}"}
    if signature.link == "logistic":
        return {"objective": "binary sigmoid:1"}
    if signature.link == "log":
        return {"objective": "poisson"}
    return {"objective": "regression" if signature.outputs == 1 else "custom"}


def write(file: BinaryIO, model: PortableTrees) -> None:
    signature = model.signature
    signature.require_nan_as_missing("LightGBM")
    model.require_float64_to_do("LightGBM")
    for feature, edges in model.edges.items():
        if ((edges != 0) & (abs(edges) <= _ZERO)).any():
            raise ValueError(
                "LightGBM reads values within 1e-35 of zero as zero, and the model tells such "
                f"values apart in {signature.describe(feature)}. Export to ONNX, or rescale it."
            )
    width = len(signature.categories)
    names = signature.names or [f"Column_{feature}" for feature in range(width)]
    header = {
        "version": "v4",
        "num_class": signature.outputs,
        "num_tree_per_iteration": signature.outputs,
        "label_index": 0,
        "max_feature_idx": width - 1,
        **_objective(signature),
        # Spaces part the names, so LightGBM itself writes them as underscores.
        "feature_names": [re.sub(r"[\s\0]", "_", name) or "_" for name in names],
        "feature_infos": [
            "[-inf:inf]" if labels is None else ":".join(map(str, range(-1, len(labels))))
            for labels in signature.categories
        ],
    }
    file.write(f"tree\n{_lines(header)}\n".encode())
    for number, tree in enumerate(model.trees()):
        file.write(_tree(number, tree).encode())
    known = [labels for labels in signature.categories if labels is not None]
    file.write(f"end of trees\n\npandas_categorical:{json.dumps(known)}\n".encode())
