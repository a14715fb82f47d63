"""What shapes one boosted tree."""

from dataclasses import dataclass

import numpy as np

from tallywood.data.pages import Page, State
from tallywood.kernels.records import Penalties
from tallywood.trees.forest_sampling import ROW_NUMBERS


@dataclass(frozen=True)
class TreeSettings:
    max_depth: int
    penalties: Penalties
    max_leaves: int = 0  # 0 if the depth is the only limit
    best_first: bool = False  # which splits `max_leaves` keeps; otherwise the shallowest
    subsample: float = 1.0
    colsample: tuple[float, float, float] = (1.0, 1.0, 1.0)  # by tree, by level and by node
    seed: int = 0
    monotone: tuple[int, ...] = ()  # each feature's direction, if any has one
    interactions: tuple[tuple[int, ...], ...] = ()
    min_child_samples: int = 0
    max_delta_step: float = 0.0
    constant_hessian: bool = False  # before the rows' weights

    @property
    def counts_rows(self) -> bool:
        return self.min_child_samples > 1

    def has_one_hessian(self, page: Page) -> bool:
        return self.constant_hessian and page.weight is None

    @property
    def row_state(self) -> dict[str, State]:
        node_number = (
            np.uint8 if self.max_depth <= 8 else np.uint16 if self.max_depth <= 16 else np.int32
        )
        words = State((-1, 2), np.int32)
        return {
            "at": State((-1,), node_number),
            "low": words,
            "high": words._replace(seldom_read=True),
            **(ROW_NUMBERS if self.subsample < 1 else {}),
        }
