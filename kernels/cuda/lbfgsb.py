from typing import Any

import cupy as cp
import numpy as np

from tallywood.kernels.cuda.launch import C_TYPES, ceil_div, kernel, resident_blocks
from tallywood.kernels.lbfgsb import FORMULAS, MAXIMA, Direction, Path, Survey, Vectors
from tallywood.kernels.records import Array

_KERNELS = ("fold", "survey", "select_near", "merge", "walk_path", "regroup", "aim", "advance")
_THREADS, _SURVEY_TILE, _REGROUP_TILE = 256, 256, 1024
_STAGED_WORDS = 2048
_MOST_SPANS = 1024
_MOST_PARTIAL_WORDS = 2**20


def _pinned(words: int) -> np.ndarray:
    return np.frombuffer(cp.cuda.alloc_pinned_memory(8 * words), np.float64, words)


class Passes(Vectors):
    """Runs on the current stream. Results of the history's size come back in pinned memory."""

    def __init__(self, start: Array, lower: Array, upper: Array, corrections: int) -> None:
        super().__init__(cp, start, lower, upper, corrections)
        defines = {formula.__name__: formula for formula in FORMULAS}
        real = C_TYPES[start.dtype.char]
        self._kernels = {name: kernel("lbfgsb", name, REAL=real, **defines) for name in _KERNELS}
        self._survey_threads = 32 * min(max(corrections + 1, 8), 16)
        self._resident = {
            name: resident_blocks(function, self._survey_threads if name == "survey" else _THREADS)
            for name, function in self._kernels.items()
        }
        words = (2 * corrections + 4) ** 2  # no message or block's result is longer
        self._partial = cp.empty(max(8 * words, min(start.nbytes // 16, _MOST_PARTIAL_WORDS)))
        self._results, self._outbox, self._message = _pinned(words), _pinned(words), cp.empty(words)
        self._capacity = 32
        self._results_address = self._results.ctypes.data
        fixed = [array.data.ptr for array in (lower, upper, self.free, self.history, self._partial)]
        sizes = [self.size, self.history.shape[2], len(self.history)]
        masks = [-int(len(end) > 1) for end in (lower, upper)]
        self._fields = np.array([0] * 6 + fixed + sizes + masks, np.int64)
        self._struct = self._fields.view(f"V{self._fields.nbytes}")

    def _state(self) -> np.ndarray:
        points = self.x, self.gradient, self.trial, self.trial_gradient
        self._fields[:6] = [*(point.data.ptr for point in points), self.oldest, self.pairs]
        return self._struct

    def _blocks(self, name: str, items: int, tile: int, results: int = 1) -> int:
        return min(ceil_div(items, tile), self._resident[name], len(self._partial) // results)

    def _run(self, name: str, blocks: int, *arguments: Any, shared: int = 0) -> None:
        self._kernels[name]((blocks,), (_THREADS,), arguments, shared_mem=shared)

    def _send(self, *parts: Any) -> None:
        words = sum(map(len, parts))
        np.concatenate(parts, out=self._outbox[:words])
        self._message[:words].set(self._outbox[:words], cp.cuda.get_current_stream())

    def _receive(self, source: Array, blocks: int, results: int, maxima: int) -> np.ndarray:
        """Combines the blocks' results, and waits for them."""
        self._kernels["fold"]((results,), (32,), (source, blocks, maxima, self._results_address))
        cp.cuda.get_current_stream().synchronize()
        return self._results[:results].copy()

    def survey(self, gradient: Array, step: float) -> Survey:
        results, threads = 6 + 8 * (self.pairs + 1), self._survey_threads
        blocks = self._blocks("survey", self.size, _SURVEY_TILE, results)
        grid = blocks, ceil_div(self.pairs + 1, threads // 32)
        self._kernels["survey"](grid, (threads,), (self._state(), gradient, step))
        sums = self._receive(self._partial, blocks, results, MAXIMA)
        return Survey._make([*sums[:6].tolist(), sums[6:].reshape(-1, 2, 4)])

    def _sort(self, capacity: int) -> tuple[int, int]:
        """Sorts the breakpoints in the trial vectors. Returns where the times and indices are."""
        row_bytes = self.history.strides[1]
        spare = self.history.data.ptr + 2 * self.spare * row_bytes
        lists = self.trial.data.ptr, self.trial_gradient.data.ptr
        other = spare, spare + row_bytes
        blocks, width, ways = self._blocks("merge", capacity, _THREADS), 1, 512
        while width < capacity:
            self._run("merge", blocks, self._message, capacity, width, ways, *lists, *other)
            lists, other, width, ways = other, lists, width * ways, 8
        return lists

    def walk(self, path: Path, horizon: float) -> float:
        state, rows = self._state(), 2 * self.pairs
        self._send((0.0, np.inf, *path[:3]), path.descent, path.inverse.ravel())
        lists = self.trial, self.trial_gradient
        blocks = self._blocks("select_near", self.size, _THREADS)
        self._run("select_near", blocks, state, horizon, self._message, *lists)
        sums = 2 * rows + 1
        while True:  # guessing the number of breakpoints from the last walk saves a wait
            capacity = self._capacity
            span = 32 * ceil_div(capacity, 32 * min(_MOST_SPANS, len(self._partial) // sums))
            arguments = state, self._message, *self._sort(capacity), capacity, span
            for searching in range(capacity <= span, 2):
                grid = (ceil_div(capacity, span),)
                self._kernels["walk_path"](
                    grid, (32,), (*arguments, searching), shared_mem=8 * sums
                )
            found = self._message[:2].get(out=self._results[:2])
            count = int(found.view(np.int64)[0])
            self._capacity = max(32, 3 * count)
            if count <= capacity:
                return float(found[1])

    def regroup(self, cauchy_time: float) -> np.ndarray:
        rows = 2 * self.pairs
        results, batch = (rows + 2) * rows, ceil_div(_STAGED_WORDS, rows + 3)
        blocks = self._blocks("regroup", self.size, _REGROUP_TILE, max(results, 1))
        self._run(
            "regroup", blocks, self._state(), cauchy_time, batch, shared=8 * batch * (rows + 3)
        )
        sums = self._receive(self._partial, blocks, results, 0) if rows else np.empty(0)
        return sums.reshape(rows + 2, rows)

    def aim(
        self, weights: np.ndarray, theta: float, cauchy_time: float, fraction: float
    ) -> tuple[Array, Direction]:
        if self.pairs:
            self._send(weights)
        blocks, copy = (
            self._blocks("aim", self.size, _THREADS, 5),
            cp.empty(self.size, self.x.dtype),
        )
        self._run("aim", blocks, self._state(), copy, self._message, theta, cauchy_time, fraction)
        return copy, Direction._make(self._receive(self._partial, blocks, 5, MAXIMA).tolist())

    def advance(self, step: float) -> Array:
        copy = cp.empty(self.size, self.x.dtype)
        self._run(
            "advance", self._blocks("advance", self.size, _THREADS), self._state(), copy, step
        )
        return copy
