"""Generated inputs for property tests."""

import numpy as np
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


def awkward_columns(rng, rows):
    """Column groups of each type and layout, with extremes, denormals and missing values."""
    specials = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-44, 3e38]
    floats = rng.normal(size=(rows, 9)) * 10.0 ** rng.integers(-3, 6, 9)
    floats = np.where(rng.random(floats.shape) < 0.1, rng.choice(specials, floats.shape), floats)
    integers = rng.integers(-5, 5, (rows, 3)) + np.array([0, 2**60, -(2**55)])
    integers[rng.random(rows) < 0.1] = -(2**63)
    return [floats[:, :4].astype("f4"), np.asfortranarray(floats[:, 4:]), integers]
