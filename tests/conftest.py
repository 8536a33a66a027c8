import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpuot.backends import NAMES, load_backend
from tests.cuda import switch

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on real CuPy")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not item.config.getoption("--gpu"):
        if reason := switch.missing():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        switch.use_standin()


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.cuda] * (name == "cupy")) for name in NAMES]
)
def backend(request):
    return request.param


@pytest.fixture
def cupy():
    """Real CuPy with --gpu, and otherwise the stand-in."""
    return load_backend("cupy").cupy


@pytest.fixture
def rng():
    return np.random.default_rng(7)
