"""The passes of L-BFGS-B over its vectors.

Sums run in a fixed order, tile by tile, so neither the thread count nor the processor changes them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tallywood.kernels.cpu.threads import kernel, register_formula, spread
from tallywood.kernels.lbfgsb import (
    FORMULAS,
    MAXIMA,
    Direction,
    Path,
    S,
    Survey,
    Vectors,
    Y,
    hitting_time,
    room,
    segment_minimum,
)
from tallywood.kernels.records import Array

_TILE = 1024

for _formula in FORMULAS:
    register_formula(_formula)


@kernel
def _tile_of(vector: Array, tile: int) -> Array:
    return vector[tile * _TILE : (tile + 1) * _TILE]


@kernel
def _bound_of(bound: Array, tile: int) -> Array:
    """A bound that all variables share is stored as one tile."""
    return _tile_of(bound, tile if len(bound) > _TILE else 0)


@kernel
def _breakpoint(x: Array, gradient: Array, lower: Array, upper: Array, at: int) -> float:
    """When steepest descent meets the variable's bound, rounded as it is stored for sorting."""
    speed = -np.float64(gradient[at])
    distance = room(np.float64(x[at]), speed, np.float64(lower[at]), np.float64(upper[at]))
    return float(np.float64(x.dtype.type(hitting_time(distance, speed))))


@kernel
def _gather(history: Array, oldest: int, index: int, column: Array) -> None:
    pairs = len(column) // 2
    for pair in range(pairs):
        slot = (oldest + pair) % len(history)
        column[pair], column[pairs + pair] = history[slot, Y, index], history[slot, S, index]


@kernel
def _fold(partial: Array) -> Array:
    total = partial[0]
    for tile in range(1, len(partial)):
        for at in range(len(total)):
            value = partial[tile, at]
            total[at] = max(total[at], value) if at < MAXIMA else total[at] + value
    return total


@kernel
def _multiply(y: Array, s: Array, probes: Array, count: int, out: Array) -> None:
    y0 = y1 = y2 = y3 = s0 = s1 = s2 = s3 = 0.0
    for at in range(count):
        p0, p1, p2, p3 = probes[at, 0], probes[at, 1], probes[at, 2], probes[at, 3]
        y0, y1, y2, y3 = y0 + y[at] * p0, y1 + y[at] * p1, y2 + y[at] * p2, y3 + y[at] * p3
        s0, s1, s2, s3 = s0 + s[at] * p0, s1 + s[at] * p1, s2 + s[at] * p2, s3 + s[at] * p3
    out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7] = y0, y1, y2, y3, s0, s1, s2, s3


@kernel
def _survey(start: int, stop: int, state: Any, partial: Array, given: Array, step: float) -> None:
    _, gradients, trials, copies, lowers, uppers, frees, history, oldest, pairs = state
    spare = history[(oldest + pairs) % len(history)]
    probes = np.empty((_TILE, 4))
    for tile in range(start, stop):
        x, free = _tile_of(trials, tile), _tile_of(frees, tile)
        old, new, copy = _tile_of(gradients, tile), _tile_of(given, tile), _tile_of(copies, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        ys, ss = _tile_of(spare[Y], tile), _tile_of(spare[S], tile)
        projected = changed = slope = dd = yy = 0.0
        first_hit = np.inf
        for at in range(len(x)):
            copy[at] = new[at]
            g = np.float64(new[at])
            ys[at] = (g - old[at]) / step
            y, s = np.float64(ys[at]), np.float64(ss[at])
            distance = room(np.float64(x[at]), -g, np.float64(lower[at]), np.float64(upper[at]))
            time = np.float64(x.dtype.type(hitting_time(distance, g)))
            moves, was_free = time > 0, free[at] != 0
            descent = -g if moves else 0.0
            projected = max(projected, min(distance, abs(g)))
            first_hit = min(first_hit, time if moves else np.inf)
            changed += moves != was_free
            slope, dd, yy = slope + g * s, dd + descent * descent, yy + y * y
            probes[at, 0], probes[at, 3] = descent, y * was_free
            probes[at, 1], probes[at, 2] = s * was_free, s - s * was_free
        out = partial[tile]
        out[0], out[1], out[2] = projected, -first_hit, min(changed, 1.0)
        out[3], out[4], out[5] = slope, dd, yy
        for pair in range(pairs + 1):
            rows = history[(oldest + pair) % len(history)]
            ys, ss = _tile_of(rows[Y], tile), _tile_of(rows[S], tile)
            _multiply(ys, ss, probes, len(x), out[6 + 8 * pair :])


@kernel
def _select(state: Any, horizon: float, times: Array, indices: Array) -> int:
    xs, gradients, _, _, lowers, uppers = state[:6]
    count = 0
    for tile in range(-(-len(xs) // _TILE)):
        x, gradient = _tile_of(xs, tile), _tile_of(gradients, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        for at in range(len(x)):
            time = _breakpoint(x, gradient, lower, upper, at)
            if (time > 0) & (time <= horizon):
                times[count], indices[count] = time, tile * _TILE + at
                count += 1
    return count


@kernel
def _walk(state: Any, times: Array, indices: Array, order: Array, path: Any) -> float:
    gradient, history, oldest, pairs = state[1], state[7], state[8], state[9]
    theta, dd, least, descent, inverse = path
    column, moved = np.empty(2 * pairs), np.zeros(2 * pairs)
    minimum = np.inf
    for rank in range(len(order)):
        time, index = np.float64(times[order[rank]]), int(np.int64(indices[order[rank]]))
        g = np.float64(gradient[index])
        _gather(history, oldest, index, column)
        dd, dd_history, da = dd - g * g, 0.0, 0.0
        for row in range(2 * pairs):
            share = 0.0
            for other in range(row + 1):
                share += inverse[row, other] * column[other]
            descent[row] += g * share
            moved[row] -= g * share * time
            signed = -descent[row] if row < pairs else descent[row]
            dd_history, da = dd_history + signed * descent[row], da + signed * moved[row]
        minimum = max(time, segment_minimum(dd, dd_history, da, theta, least))
        if rank + 1 < len(order) and minimum < times[order[rank + 1]]:
            break
    return minimum


@kernel
def _regroup(state: Any, cauchy_time: float) -> Array:
    xs, gradients, _, _, lowers, uppers, frees, history, oldest, pairs = state
    rows = 2 * pairs
    sums, column = np.zeros((rows + 2, rows)), np.empty(rows)
    for tile in range(-(-len(xs) // _TILE)):
        x, gradient, free = _tile_of(xs, tile), _tile_of(gradients, tile), _tile_of(frees, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        for at in range(len(x)):
            time = _breakpoint(x, gradient, lower, upper, at)
            is_free = time > cauchy_time
            sign, crossed = np.float64(is_free) - free[at], (time > 0) & (not is_free)
            if (sign == 0) & (not crossed):
                continue
            free[at] = is_free
            _gather(history, oldest, tile * _TILE + at, column)
            pull = np.float64(gradient[at]) * crossed
            for row in range(rows + 2):
                factor = sign * column[row] if row < rows else pull
                factor = -pull * min(time, cauchy_time) if row > rows else factor
                for other in range(rows):
                    sums[row, other] += factor * column[other]
    return sums


@kernel
def _aim(start: int, stop: int, state: Any, partial: Array, copies: Array, plan: Any) -> None:
    xs, gradients, trials, _, lowers, uppers, frees, history, oldest, pairs = state
    weights, theta, cauchy_time, fraction = plan
    combined = np.empty(_TILE)
    for tile in range(start, stop):
        x, gradient, free = _tile_of(xs, tile), _tile_of(gradients, tile), _tile_of(frees, tile)
        trial, copy = _tile_of(trials, tile), _tile_of(copies, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        direction = _tile_of(history[(oldest + pairs) % len(history), S], tile)
        for at in range(len(x)):
            combined[at] = -gradient[at]
        for pair in range(pairs):
            rows = history[(oldest + pair) % len(history)]
            y, s = _tile_of(rows[Y], tile), _tile_of(rows[S], tile)
            y_weight, s_weight = weights[pair], weights[pairs + pair]
            for at in range(len(x)):
                combined[at] += y_weight * y[at] + s_weight * s[at]
        largest = slope = squared = 0.0
        longest, least_fraction = np.inf, 1.0
        for at in range(len(x)):
            here, g = np.float64(x[at]), np.float64(gradient[at])
            low, high = np.float64(lower[at]), np.float64(upper[at])
            if free[at]:
                wanted, cauchy = here + combined[at] / theta, here - cauchy_time * g
                target, allowed = min(max(wanted, low), high), 1.0
                if target != wanted:
                    allowed = max(0.0, (target - cauchy) / (wanted - cauchy))
                    least_fraction = min(least_fraction, allowed)
                if allowed > fraction:
                    target = min(max(cauchy + fraction * (wanted - cauchy), low), high)
            else:
                target = low if g > 0 else high if g < 0 else here
            trial[at] = copy[at] = target
            direction[at] = trial[at] - x[at]
            move = np.float64(direction[at])
            if move != 0:
                longest = min(longest, hitting_time(room(here, move, low, high), move))
            largest = max(largest, abs(move))
            slope, squared = slope + g * move, squared + move * move
        out = partial[tile]
        out[0], out[1], out[2], out[3], out[4] = largest, -longest, -least_fraction, slope, squared


@kernel
def _advance(start: int, stop: int, state: Any, copies: Array, step: float) -> None:
    xs, _, trials, _, lowers, uppers, _, history, oldest, pairs = state
    for tile in range(start, stop):
        x, trial, copy = _tile_of(xs, tile), _tile_of(trials, tile), _tile_of(copies, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        direction = _tile_of(history[(oldest + pairs) % len(history), S], tile)
        for at in range(len(x)):
            trial[at] = copy[at] = min(max(x[at] + step * direction[at], lower[at]), upper[at])


class Passes(Vectors):
    def __init__(self, start: Array, lower: Array, upper: Array, corrections: int) -> None:
        lower, upper = (np.repeat(end, _TILE) if len(end) == 1 else end for end in (lower, upper))
        super().__init__(np, start, lower, upper, corrections)
        self._tiles = -(-self.size // _TILE)

    def _state(self) -> tuple[Any, ...]:
        points = self.x, self.gradient, self.trial, self.trial_gradient
        return *points, self.lower, self.upper, self.free, self.history, self.oldest, self.pairs

    def _spread(self, function: Callable[..., None], *arguments: Any) -> None:
        spread(function, self._tiles, _TILE * (2 + self.pairs), self._state(), *arguments)

    def survey(self, gradient: Array, step: float) -> Survey:
        """Copies the gradient at the trial point, and fills in the spare pair's y."""
        partial = np.empty((self._tiles, 6 + 8 * (self.pairs + 1)))
        self._spread(_survey, partial, gradient, step)
        sums = _fold(partial)
        return Survey._make([*sums[:6].tolist(), sums[6:].reshape(-1, 2, 4).copy()])

    def walk(self, path: Path, horizon: float) -> float:
        """The time of the model's first minimum beyond the first breakpoint.

        Breakpoints after `horizon` are left out, so a later result is only an estimate.
        """
        state, times = self._state(), self.trial
        indices = self.trial_gradient.view(f"u{times.itemsize}")
        order = np.argsort(times[: _select(state, horizon, times, indices)], kind="stable")
        return _walk(state, times, indices, order, (*path[:3], path.descent.copy(), path.inverse))

    def regroup(self, cauchy_time: float) -> np.ndarray:
        """Frees the variables that are still moving at this time, and no others.

        Returns float64[rows + 2, rows]: the change in W W' over the free variables, then W g and
        W (bound - x) over those that met a bound on the way.
        """
        return np.asarray(_regroup(self._state(), cauchy_time))

    def aim(
        self, weights: np.ndarray, theta: float, cauchy_time: float, fraction: float
    ) -> tuple[Array, Direction]:
        """Sets the trial point and the direction to it, and returns a copy of the point.

        Free variables go `fraction` of the way from the Cauchy point to x + (W' weights - g) /
        theta, as far as the box allows; the others go to their bounds.
        """
        partial, copy = np.empty((self._tiles, 5)), np.empty_like(self.x)
        self._spread(_aim, partial, copy, (weights, theta, cauchy_time, fraction))
        return copy, Direction._make(_fold(partial).tolist())

    def advance(self, step: float) -> Array:
        """Sets the trial point to x + step * direction, within the box, and returns a copy."""
        copy = np.empty_like(self.x)
        self._spread(_advance, copy, step)
        return copy
