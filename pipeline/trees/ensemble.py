"""Finished trees, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tallywood.data.schema import Binning
from tallywood.device import Device
from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import CATEGORICAL, Array, Trees, node_records

TREE_NODE = np.dtype(
    [
        ("feature", "<i4"),  # -1 for a leaf
        ("left", "<i4"),  # counted from the tree's root; the right child follows it
        ("bin", "<i2"),  # codes up to this go left; -1 where a mask decides
        ("missing_left", "?"),
        ("value", "<f8"),  # with the learning rate applied; inner nodes have one too
        ("gain", "<f8"),
        ("cover", "<f8"),  # the sum of the hessians
    ]
)


@kernel
def _compact(
    grown: Array, starts: Array, features: Array, nodes: Array, masks: Array, sizes: Array
) -> tuple[int, int]:
    """Numbers each tree breadth first, so that nothing shows of the order in which it grew."""
    size = mask_count = 0
    sources = np.empty(len(nodes), np.int64)  # each node's record, or -1 for a finished leaf
    for tree in range(len(sizes)):
        root = at = size
        sources[root] = starts[tree]
        size += 1
        while at < size:
            node = nodes[at]
            node.feature = -1
            if sources[at] >= 0:
                record = grown[sources[at]]
                node.value, node.cover = record.value, record.h * record.h_unit
                if record.feature >= 0:
                    last = features[record.feature, 1] - 1
                    node.feature, node.left, node.gain = record.feature, size - root, record.gain
                    node.bin = record.bin
                    node.missing_left = (record.mask[last >> 5] >> (last & 31)) & 1
                    if features[record.feature, 2] == CATEGORICAL:
                        node.bin = -1
                        for word in range(8):
                            masks[mask_count, word] = record.mask[word]
                        mask_count += 1
                    for side in range(2):
                        sources[size] = starts[tree] + record.left + side if record.left else -1
                        h = record.h - record.left_h if side else record.left_h
                        nodes[size].value = record.right_value if side else record.left_value
                        nodes[size].cover = h * record.h_unit
                        size += 1
            at += 1
        sizes[tree] = size - root
    return size, mask_count


@kernel
def _depths(nodes: Array, roots: Array) -> Array:
    """Each tree's depth; -1 for one whose nodes are not numbered breadth first."""
    depths = np.zeros(len(roots) - 1, np.int32)
    for tree in range(len(depths)):
        own = nodes[roots[tree] : roots[tree + 1]]
        size = level_end = 1
        for at in range(len(own)):
            if at == level_end:
                depths[tree], level_end = depths[tree] + 1, size
            if at >= size or (own[at].feature >= 0 and own[at].left != size):
                size = -1
                break
            size += 2 * (own[at].feature >= 0)
        if size != len(own):
            depths[tree] = -1
    return depths


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Tree t adds to output t % outputs."""

    base: np.ndarray  # float64[outputs]: the margins before any tree
    sizes: np.ndarray  # int64[trees]
    nodes: np.ndarray  # TREE_NODE, tree after tree
    masks: np.ndarray  # uint32[category splits, 8], in their nodes' order: codes that go left

    @classmethod
    def empty(cls, base: np.ndarray) -> "Ensemble":
        return cls(base, np.empty(0, np.int64), np.empty(0, TREE_NODE), np.empty((0, 8), np.uint32))

    @classmethod
    def from_grown(
        cls, base: np.ndarray, words: np.ndarray, lengths: Sequence[int], features: np.ndarray
    ) -> "Ensemble":
        """From the grower's node tables, end to end."""
        nodes = np.zeros(2 * len(words) + len(lengths), TREE_NODE)
        masks, sizes = np.empty((len(words), 8), np.uint32), np.empty(len(lengths), np.int64)
        starts = np.cumsum([0, *lengths])
        size, mask_count = _compact(node_records(words), starts, features, nodes, masks, sizes)
        return cls(base, sizes, nodes[:size].copy(), masks[:mask_count].copy())

    @classmethod
    def joined(cls, parts: Sequence["Ensemble"]) -> "Ensemble":
        names = "sizes", "nodes", "masks"
        return cls(
            parts[0].base, *(np.concatenate([vars(p)[name] for p in parts]) for name in names)
        )

    @property
    def rounds(self) -> int:
        return len(self.sizes) // len(self.base)

    @cached_property
    def roots(self) -> np.ndarray:
        """Where each tree starts in `nodes`, and where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @cached_property
    def mask_of(self) -> np.ndarray:
        masked = self.nodes["bin"] < 0
        return np.where(masked, np.cumsum(masked) - 1, -1).astype(np.int32)

    def first_rounds(self, rounds: int) -> "Ensemble":
        sizes = self.sizes[: rounds * len(self.base)]
        nodes = self.nodes[: sizes.sum()]
        return replace(self, sizes=sizes, nodes=nodes, masks=self.masks[: (nodes["bin"] < 0).sum()])

    def packed(self, binning: Binning, device: Device) -> Trees:
        nodes, outputs = self.nodes, len(self.base)
        inner, feature = nodes["feature"] >= 0, nodes["feature"].clip(0).astype(np.int64)
        left = np.repeat(self.roots[:-1], self.sizes) + nodes["left"]
        # The shift wraps the last code, which is the missing one, round to zero.
        shift = np.where(nodes["missing_left"], 257 - binning.bins[feature], 0) & 255
        limit = np.where(inner, (nodes["bin"] + shift) & 255, 255)
        words = [np.where(inner, left, np.arange(len(nodes))), feature << 16 | shift << 8 | limit]
        roots = np.column_stack([self.roots[:-1], _depths(nodes, self.roots)]).astype(np.int32)
        arrays = (
            np.column_stack(words).astype(np.uint32),
            nodes["value"].copy(),
            self.mask_of,
            self.masks,
            np.concatenate([roots[output::outputs] for output in range(outputs)]),
            np.arange(outputs + 1, dtype=np.int32) * np.int32(self.rounds),
        )
        return Trees(*map(device.upload, arrays))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "base": self.base,
            "tree_sizes": self.sizes,
            "nodes": self.nodes,
            "masks": self.masks,
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], width: int) -> "Ensemble":
        """Checks all that the prediction kernels take on trust."""
        kinds = {"base": np.float64, "tree_sizes": np.int64, "nodes": TREE_NODE, "masks": np.uint32}
        found = cls(*(arrays[name].astype(kind, casting="equiv") for name, kind in kinds.items()))
        base, sizes, nodes, masks = found.base, found.sizes, found.nodes, found.masks
        masked = nodes["bin"] < 0
        if not (
            base.ndim == sizes.ndim == nodes.ndim == 1
            and len(base) > 0 == len(sizes) % len(base)
            and ((sizes > 0) & (sizes <= len(nodes))).all()
            and sizes.sum() == len(nodes)
            and (nodes["feature"] < width).all()
            and (nodes["feature"][masked] >= 0).all()
            and masks.shape == (masked.sum(), 8)
            and (_depths(nodes, found.roots) >= 0).all()
        ):
            raise ValueError("its trees are malformed")
        return found
