import os
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from tallywood.device import gpu_count

SHARED_DATA = Path(os.environ.get("TALLYWOOD_TEST_DATA", Path(__file__).parents[2] / "shared/data"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA card and CuPy")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def real_data():
    """Loads a public data set as (training rows, every fifth row)."""

    def load(name):
        path = SHARED_DATA / f"{name}.parquet"
        if not path.exists():
            pytest.skip(f"{name}.parquet is not in TALLYWOOD_TEST_DATA")
        frame = pd.read_parquet(path)
        return frame[frame.index % 5 != 0], frame[frame.index % 5 == 0]

    return load


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run tests that take several GB")
    parser.addoption("--kills", type=int, default=3, help="workers to kill at random moments")
