"""What `gpuot info` prints: each backend, where it runs, and whether it gets a known answer."""

import math
from collections.abc import Iterator

import numpy as np

from gpuot.api.solve import solve_sample
from gpuot.backends import NAMES, load_backend
from gpuot.backends.protocol import BackendError


def report() -> Iterator[tuple[str, bool]]:
    """A line for each backend, and whether it is free of faults. A missing one is no fault."""
    for name in NAMES:
        try:
            description = load_backend(name).describe()
        except BackendError as missing:
            yield f"{name}: not available: {missing}", True
            continue
        try:
            error = _self_test(name)
        except Exception as failure:  # noqa: BLE001  # such as a compiler that cannot be loaded
            yield f"{name}: {description}; self-test FAILED: {failure}", False
        else:
            verdict = "passed" if error < 1e-7 else "FAILED"
            yield f"{name}: {description}; self-test {verdict}, error {error:.0e}", error < 1e-7


def _self_test(backend: str) -> float:
    """Points evenly round a circle look alike, so the value is one row's softmin."""
    angles, reg = np.linspace(0, 2 * math.pi, 600, endpoint=False), 0.1
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    expected = -reg * math.log(np.exp(-np.square(circle[0] - 2 * circle).sum(axis=1) / reg).mean())
    return float(abs(solve_sample(circle, 2 * circle, reg=reg, backend=backend).value - expected))
