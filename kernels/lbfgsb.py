"""What both devices' L-BFGS-B kernels share: the vectors, the results and the scalar formulas.

The history W has a row for each gradient change y, oldest first, then one for each step s. The
quasi-Newton matrix is B = theta (I - W' N^-1 W), where N = F J F' with F lower triangular, and J
is -1 on the y rows and +1 on the s rows.
"""

from typing import Any, NamedTuple

import numpy as np

from tallywood.kernels.records import Array

Y, S = range(2)
# What `survey` multiplies each row by: steepest descent where the box allows it, the new step on
# the free and on the active variables, and the new gradient change on the free ones.
DESCENT, FREE_S, ACTIVE_S, FREE_Y = range(4)


class Survey(NamedTuple):
    """A trial point. The first three fields are maxima over the variables, the others sums."""

    projected_gradient: float
    minus_first_hit: float  # minus the time at which steepest descent first meets a bound
    free_set_changed: float
    slope: float  # along the search direction; not finite unless the whole gradient is
    descent_squared: float
    y_squared: float
    products: np.ndarray  # [pairs + 1, Y or S, probe]; the last pair is the trial point's


class Direction(NamedTuple):
    """A search direction. The first three fields are maxima, the others sums."""

    largest_move: float
    minus_longest_step: float  # that stays in the box
    minus_fraction: float  # of the way from the Cauchy point to the subspace minimum, likewise
    slope: float
    length_squared: float


class Path(NamedTuple):
    """The quadratic model on the first segment of the projected steepest descent path."""

    theta: float
    descent_squared: float
    least_curvature: float
    descent: np.ndarray  # F^-1 W d
    inverse: np.ndarray  # F^-1


MAXIMA = 3


def room(x: float, move: float, lower: float, upper: float) -> float:
    """The distance to the bound that `move` heads for; to the nearer one if it is zero."""
    return x - lower if move < 0.0 else upper - x if move > 0.0 else min(x - lower, upper - x)


def hitting_time(distance: float, speed: float) -> float:
    return distance / abs(speed) if distance > 0.0 else 0.0


def segment_minimum(dd: float, dd_history: float, da: float, theta: float, least: float) -> float:
    """When the model is least along a + t d. `dd_history` is d'W'N^-1 Wd, `da` is d'W'N^-1 Wa."""
    return (dd / theta + da) / max(dd - dd_history, least)


FORMULAS = (room, hitting_time, segment_minimum)


class Vectors:
    """Every array of the problem's size: 2 * corrections + 6 vectors, and a byte a variable.

    The history is a ring with one spare slot. That holds the search direction d and the trial
    point's (gradient change / step): B does not change when both halves of a pair are scaled, so
    they become the newest pair as they lie. Between line searches the spare slot and the trial
    vectors are scratch space.
    """

    def __init__(self, xp: Any, start: Array, lower: Array, upper: Array, corrections: int) -> None:
        """Takes over `start`. Each bound has one element, or one for each variable."""
        self.size = len(start)
        self.lower, self.upper = lower, upper
        self.x, self.trial = xp.zeros_like(start), start
        self.gradient, self.trial_gradient = xp.zeros_like(start), xp.zeros_like(start)
        aligned = -(-self.size // 32) * 32
        self.history = xp.zeros((corrections + 1, 2, aligned), start.dtype)
        self.free = xp.ones(self.size, np.uint8)
        self.oldest = self.pairs = 0

    @property
    def spare(self) -> int:
        return (self.oldest + self.pairs) % len(self.history)

    def accept_trial(self) -> None:
        self.x, self.trial = self.trial, self.x
        self.gradient, self.trial_gradient = self.trial_gradient, self.gradient

    def keep_pair(self) -> None:
        if self.pairs + 1 < len(self.history):
            self.pairs += 1
        else:
            self.oldest = (self.oldest + 1) % len(self.history)
