import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpuot.backends import NAMES

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=NAMES)
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(7)
