"""The passes of L-BFGS-B over its vectors.

Sums run in a fixed order, tile by tile, so neither the thread count nor the processor changes them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tallywood.kernels.cpu.dots import TILE, dot_products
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

for _formula in FORMULAS:
    register_formula(_formula)


@kernel
def _tile_of(vector: Array, tile: int) -> Array:
    return vector[tile * TILE : (tile + 1) * TILE]


@kernel
def _bound_of(bound: Array, tile: int) -> Array:
    """A bound that all variables share is stored as one tile."""
    return _tile_of(bound, tile if len(bound) > TILE else 0)


@kernel
def _breakpoints(x: Array, gradient: Array, lower: Array, upper: Array, times: Array) -> None:
    """When steepest descent meets each bound, rounded as it is stored for sorting."""
    for at in range(len(x)):
        speed = -np.float64(gradient[at])
        distance = room(np.float64(x[at]), speed, np.float64(lower[at]), np.float64(upper[at]))
        times[at] = x.dtype.type(hitting_time(distance, speed))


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
def _largest(values: Array) -> float:
    """Of float64 that are not negative. Their bits sort alike, and integers vectorise."""
    bits, most = values.view(np.int64), 0
    for at in range(len(bits)):
        most = max(most, bits[at])
    return float(np.int64(most).view(np.float64))


@kernel
def _smallest(values: Array) -> float:
    bits, least = values.view(np.int64), 2**63 - 1
    for at in range(len(bits)):
        least = min(least, bits[at])
    return float(np.int64(least).view(np.float64))


@kernel
def _survey(start: int, stop: int, state: Any, partial: Array, given: Array, step: float) -> None:
    """Each loop is short and free of float sums, so that it vectorises."""
    _, gradients, trials, copies, lowers, uppers, frees, history, oldest, pairs = state
    spare = history[(oldest + pairs) % len(history)]
    work = np.empty((7, min(TILE, history.shape[2])))
    descent, free_s, active_s, free_y = work[0], work[1], work[2], work[3]
    wide, projected, times = work[4], work[5], work[6]
    for tile in range(start, stop):
        x, free = _tile_of(trials, tile), _tile_of(frees, tile)
        old, new, copy = _tile_of(gradients, tile), _tile_of(given, tile), _tile_of(copies, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        y, s = _tile_of(spare[Y], tile), _tile_of(spare[S], tile)
        count, changed, out = len(x), 0, partial[tile]
        work[:, count:] = 0  # as the history's padding is
        for at in range(count):
            copy[at] = wide[at] = new[at]
            y[at] = (wide[at] - old[at]) / step
        for at in range(count):
            g = wide[at]
            distance = room(np.float64(x[at]), -g, np.float64(lower[at]), np.float64(upper[at]))
            projected[at] = min(distance, abs(g))
            times[at] = x.dtype.type(hitting_time(distance, g))
        for at in range(count):
            g, time = wide[at], times[at]
            changed |= (time > 0) != (free[at] != 0)
            descent[at], times[at] = -g if time > 0 else 0.0, time if time > 0 else np.inf
        for at in range(count):
            share = np.float64(free[at])
            free_y[at], free_s[at], active_s[at] = y[at] * share, s[at] * share, s[at] * (1 - share)
        out[0], out[1], out[2] = _largest(projected[:count]), -_smallest(times[:count]), changed
        dot_products((s,), (wide,), out[3:])
        dot_products((descent[: len(s)],), (descent,), out[4:])
        dot_products((y,), (y,), out[5:])
        for pair in range(pairs + 1):
            rows = history[(oldest + pair) % len(history)]
            halves = _tile_of(rows[Y], tile), _tile_of(rows[S], tile)
            dot_products(halves, (descent, free_s, active_s, free_y), out[6 + 8 * pair :])


@kernel
def _select(state: Any, horizon: float, times: Array, indices: Array) -> int:
    xs, gradients, _, _, lowers, uppers = state[:6]
    count, hits = 0, np.empty(TILE)
    for tile in range(-(-len(xs) // TILE)):
        x, gradient = _tile_of(xs, tile), _tile_of(gradients, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        _breakpoints(x, gradient, lower, upper, hits)
        for at in range(len(x)):
            time = hits[at]
            if (time > 0) & (time <= horizon):
                times[count], indices[count] = time, tile * TILE + at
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
    sums, column, hits = np.zeros((rows + 2, rows)), np.empty(rows), np.empty(TILE)
    for tile in range(-(-len(xs) // TILE)):
        x, gradient, free = _tile_of(xs, tile), _tile_of(gradients, tile), _tile_of(frees, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        _breakpoints(x, gradient, lower, upper, hits)
        for at in range(len(x)):
            time = hits[at]
            is_free = time > cauchy_time
            sign, crossed = np.float64(is_free) - free[at], (time > 0) & (not is_free)
            if (sign == 0) & (not crossed):
                continue
            free[at] = is_free
            _gather(history, oldest, tile * TILE + at, column)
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
    work = np.empty((4, min(TILE, history.shape[2])))
    target, allowed, steps, wide = work[0], work[1], work[2], work[3]
    for tile in range(start, stop):
        x, gradient, free = _tile_of(xs, tile), _tile_of(gradients, tile), _tile_of(frees, tile)
        trial, copy = _tile_of(trials, tile), _tile_of(copies, tile)
        lower, upper = _bound_of(lowers, tile), _bound_of(uppers, tile)
        direction = _tile_of(history[(oldest + pairs) % len(history), S], tile)
        count, out = len(x), partial[tile]
        wide[count:] = 0
        for at in range(count):
            target[at] = -gradient[at]
        for pair in range(pairs):
            rows = history[(oldest + pair) % len(history)]
            y, s = _tile_of(rows[Y], tile), _tile_of(rows[S], tile)
            y_weight, s_weight = weights[pair], weights[pairs + pair]
            for at in range(count):
                target[at] += y_weight * y[at] + s_weight * s[at]
        for at in range(count):
            here, g = np.float64(x[at]), np.float64(gradient[at])
            low, high = np.float64(lower[at]), np.float64(upper[at])
            wanted, cauchy = here + target[at] / theta, min(max(here - cauchy_time * g, low), high)
            projected = min(max(wanted, low), high)
            share = abs((projected - cauchy) / (wanted - cauchy)) if projected != wanted else 1.0
            shortened = min(max(cauchy + fraction * (wanted - cauchy), low), high)
            moved = shortened if share > fraction else projected
            held = low if g > 0 else high if g < 0 else here
            target[at], allowed[at] = moved if free[at] else held, share if free[at] else 1.0
        for at in range(count):
            trial[at] = copy[at] = target[at]
            direction[at] = trial[at] - x[at]
        for at in range(count):
            move = np.float64(direction[at])
            distance = room(np.float64(x[at]), move, np.float64(lower[at]), np.float64(upper[at]))
            target[at], steps[at] = abs(move), hitting_time(distance, move) if move else np.inf
        for at in range(count):
            wide[at] = gradient[at]
        out[0], out[1] = _largest(target[:count]), -_smallest(steps[:count])
        out[2] = -_smallest(allowed[:count])
        dot_products((direction,), (wide, direction), out[3:])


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
        lower, upper = (np.repeat(end, TILE) if len(end) == 1 else end for end in (lower, upper))
        super().__init__(np, start, lower, upper, corrections)
        self._tiles = -(-self.size // TILE)

    def _state(self) -> tuple[Any, ...]:
        points = self.x, self.gradient, self.trial, self.trial_gradient
        return *points, self.lower, self.upper, self.free, self.history, self.oldest, self.pairs

    def _spread(self, function: Callable[..., None], *arguments: Any) -> None:
        spread(function, self._tiles, TILE * (2 + self.pairs), self._state(), *arguments)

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
