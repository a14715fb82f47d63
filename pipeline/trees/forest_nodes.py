"""The nodes of the trees being grown, on the host, and how they become an Ensemble."""

import heapq
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from tallywood.data.schema import Binning
from tallywood.device import Device, is_on_gpu, to_host
from tallywood.kernels.cpu.intrinsics import prefetch
from tallywood.kernels.cpu.threads import kernel, spread
from tallywood.kernels.forest_records import GAIN, MASK_WORDS, MASKED, RULE, SUMS, Rules
from tallywood.kernels.records import Array
from tallywood.trees.ensemble import TREE_NODE, Ensemble
from tallywood.trees.forest_terms import Units

_AHEAD = 16
_STAGED_BYTES = 2**25


def outputs_of(rules: Rules) -> int:
    """Two classes need only the second one's share."""
    return rules.classes if rules.classes > 2 else 1


def node_bytes(rules: Rules) -> int:
    """The size of a finished node, without a mask."""
    return TREE_NODE.itemsize + 8 * rules.classes * (rules.classes > 2)


@kernel
def _keep_best(words: Array, gains: Array, root: int, leaves: int) -> None:
    """Cuts a tree back to the splits that best-first growth takes; of equals, the earlier."""
    queue: list[Any] = [(-gains[root], np.int64(0), root)]
    turn = 0
    while queue:
        node = heapq.heappop(queue)[2]
        if words[node, RULE] and leaves > 1:
            leaves, left = leaves - 1, node + (words[node, RULE] >> 32)
            for child in range(left, left + 2):
                turn += 1
                heapq.heappush(queue, (-gains[child], turn, child))
        else:
            words[node, RULE] = 0


@kernel
def _breadth_first(words: Array, root: int, order: Array) -> tuple[Array, int]:
    """A tree's nodes in order, and how many have masks. `order` is working memory."""
    order[0] = root
    at, size, masks = 0, 1, 0
    while at < size:
        prefetch(words, order[min(at + _AHEAD, size - 1)] * words.shape[1] + RULE)
        rule = words[order[at], RULE]
        if rule:
            order[size] = order[at] + (rule >> 32)
            order[size + 1] = order[size] + 1
            size, masks = size + 2, masks + (rule & 255 == MASKED)
        at += 1
    return order[:size].copy(), masks


@kernel
def _describe(
    words: Array, order: Array, bins: Array, classes: int, units: Any, out: tuple[Array, ...]
) -> None:
    (weight_unit, target_unit, centre, gain_unit), (nodes, shares, masks) = units, out
    left, mask_count = 1, 0
    for at in range(len(order)):
        prefetch(words, order[min(at + _AHEAD, len(order) - 1)] * words.shape[1] + SUMS)
        grown, node, weight = words[order[at]], nodes[at], 0
        for channel in range(max(classes, 1)):
            weight += grown[SUMS + 1 + channel]
        node.feature, node.cover = -1, weight * weight_unit
        for label in range(shares.shape[1]):
            shares[at, label] = grown[SUMS + 1 + label] / weight
        if classes <= 2:
            node.value = centre + grown[SUMS + 2] / weight * target_unit
        rule = grown[RULE]
        if rule:
            node.feature, node.left, left = rule >> 16 & 0xFFFF, left, left + 2
            node.gain = np.int64(grown[GAIN]).view(np.float64) * gain_unit
            node.bin, node.missing_left = rule & 255, rule >> 8 & 255 > 0
            if rule & 255 == MASKED:
                mask, last = grown[len(grown) - MASK_WORDS :], bins[node.feature] - 1
                node.bin, node.missing_left = -1, mask[last >> 6] >> (last & 63) & 1
                for word in range(MASK_WORDS):
                    masks[mask_count, word] = mask[word]
                mask_count += 1


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """On all threads, since touching fresh memory costs more than the copy."""

    def copy(start: int, stop: int) -> None:
        target[start:stop] = source[start:stop]

    spread(copy, len(source), source[:1].nbytes / 16)


class GrownNodes:
    """The trees' roots come first, and the others in any order. Its memory serves every batch."""

    def __init__(self, rules: Rules, admit: Callable[[int, int], None], device: Device) -> None:
        """`admit(nodes, trees)` raises if trees of that size are too large."""
        self.rules, self._admit, self._device = rules, admit, device
        self.words = np.empty((0, rules.node_words), np.int64)
        self.trees = self.size = 0

    def start(self, trees: int) -> None:
        self.trees, self.size = trees, 0
        self.append(np.zeros((trees, self.rules.node_words), np.int64))

    def append(self, nodes: Array) -> int:
        """Takes nodes from either device, and says where the first one lies."""
        first, self.size = self.size, self.size + len(nodes)
        self._admit(self.size, self.trees)
        if self.size > len(self.words):
            self.words, before = np.empty((2 * self.size, nodes.shape[1]), np.int64), self.words
            _copy(before[:first], self.words)
        if not is_on_gpu(nodes) or nodes.nbytes < _STAGED_BYTES:
            _copy(to_host(nodes), self.words[first:])
            return first
        source, target = nodes.reshape(-1), self.words[first:].reshape(-1)
        for start in range(0, len(source), len(self._staged)):
            part = source[start : start + len(self._staged)]
            _copy(part.get(out=self._staged[: len(part)]), target[start:])
        return first

    @cached_property
    def _staged(self) -> np.ndarray:
        return self._device.staging(_STAGED_BYTES)[0].view(np.int64)

    def put(self, places: np.ndarray, nodes: np.ndarray, lefts: np.ndarray) -> None:
        """Overwrites nodes, and points those that split at their left children."""
        self.words[places] = nodes
        rules = nodes[:, RULE]
        self.words[places, RULE] = np.where(rules, (lefts - places) << 32 | rules & 0xFFFFFFFF, 0)

    def finished(self, binning: Binning, units: Units, max_leaves: int | None) -> Ensemble:
        words, rules, cost = self.words, self.rules, 20 * self.size / self.trees

        def arrange(start: int, stop: int) -> list[tuple[Array, int]]:
            for tree in range(start, stop) if max_leaves else ():
                _keep_best(words, words[:, GAIN].view(np.float64), tree, max_leaves or 0)
            order = np.empty(self.size, np.int64)
            return [_breadth_first(words, tree, order) for tree in range(start, stop)]

        orders, masked = zip(*chain(*spread(arrange, self.trees, cost)), strict=True)
        sizes, outputs = np.array([len(order) for order in orders], np.int64), outputs_of(rules)
        starts, mask_starts = np.cumsum([0, *sizes]), np.cumsum([0, *masked])
        nodes = np.zeros(starts[-1], TREE_NODE)
        shares = np.empty((len(nodes), outputs if outputs > 1 else 0))
        masks = np.empty((mask_starts[-1], MASK_WORDS), np.int64)
        weight_unit, target_unit = np.ldexp(1.0, [-units.weight_bits, -units.target_bits])
        scales = weight_unit, target_unit, units.centre, units.gain(rules)

        def describe(start: int, stop: int) -> None:
            for tree in range(start, stop):
                out = nodes[starts[tree] :], shares[starts[tree] :], masks[mask_starts[tree] :]
                _describe(words, orders[tree], binning.bins, rules.classes, scales, out)

        spread(describe, self.trees, cost)
        return Ensemble(np.zeros(outputs), sizes, nodes, masks.view(np.uint32), shares, True)
