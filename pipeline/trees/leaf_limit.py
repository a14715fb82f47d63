"""Which splits a tree with a limit on its leaves keeps, without growing it a leaf at a time.

Splitting the best leaf in turn is replayed on the nodes searched so far. Nodes found later can
only push these back, so a split that misses the limit now is never needed, and those that make
it can all be expanded in one step. Once none is left, the replay is the strict order itself.
"""

import heapq

import numpy as np

from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import Array

_KNOWN = np.dtype([("gain", "f8"), ("feature", "i4"), ("left", "i4")])


@kernel
def _replay(known: Array, splits: int) -> tuple[Array, int]:
    """The nodes that are split, and the one that fills the tree (or -1). The older wins a tie."""
    taken = np.zeros(len(known), np.bool_)
    heap, born = [(0.0, 0, 0)], 0
    while heap and splits:
        at = heapq.heappop(heap)[2]
        if known[at].feature < 0:
            continue
        taken[at], splits = True, splits - 1
        if not splits:
            return taken, at
        for child in range(known[at].left, known[at].left + 2 if known[at].left else 0):
            if known[child].feature >= 0:
                born += 1
                heapq.heappush(heap, (-known[child].gain, born, np.int64(child)))
    return taken, -1


@kernel
def _cut(known: Array, taken: Array) -> Array:
    table = np.zeros((2, len(known)), np.int32)
    for at in range(len(known)):
        table[0, at] = known[at].feature if taken[at] else -1
        for child in range(known[at].left, known[at].left + 2 if known[at].left else 0):
            table[1, child] = child if taken[at] else table[1, at]
    return table


class LeafLimit:
    def __init__(self, max_leaves: int, best_first: bool) -> None:
        self._splits, self._best_first = max_leaves - 1, best_first
        self._known, self._size = np.zeros(1024, _KNOWN), 0
        self._taken, self._last = np.zeros(0, bool), -1

    def learn(self, parents: np.ndarray, found: np.ndarray) -> None:
        """Takes in the next nodes' records: the parents' children, or the root."""
        first, self._size = self._size, self._size + len(found)
        while self._size > len(self._known):
            self._known = np.concatenate([self._known, np.zeros_like(self._known)])
        new = self._known[first : self._size]
        new["feature"] = found["feature"]
        if self._best_first:
            new["gain"] = found["gain"]
        self._known["left"][parents] = np.arange(first, first + 2 * len(parents), 2)
        self._taken, self._last = _replay(self._known[: self._size], self._splits)

    def needs_children(self, nodes: np.ndarray) -> np.ndarray:
        return np.asarray(self._taken[nodes] & (nodes != self._last))

    def cut(self) -> np.ndarray:
        """int32[2, nodes]: each node's final feature, and the node in which its rows belong."""
        return np.asarray(_cut(self._known[: self._size], self._taken))
