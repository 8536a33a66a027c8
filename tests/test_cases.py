"""Small inputs that other libraries get wrong, with values from independent methods."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpuot

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()
]


def select(wanted):
    chosen = [case for case in CASES if wanted(case)]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def call(case, **options):
    arguments = dict(case["args"])
    for name, value in arguments.items():
        if isinstance(value, list):
            array = np.array(value, float).astype(case.get("dtype", float))
            if case.get("layout") == "strided":
                array = np.asfortranarray(array) if array.ndim == 2 else array.repeat(2)[::2]
            arguments[name] = array
    return getattr(gpuot, case["call"])(**arguments, **options)


@select(lambda case: "reg" in case["args"] and "error" not in case["expect"])
def test_entropic_case(case, backend):
    result, expected = call(case, backend=backend), case["expect"]
    assert result.converged
    if "barycenter" in expected:
        assert np.abs(result.barycenter - expected["barycenter"]).sum() < expected["l1"]
    if "grad_X_a" in expected:
        np.testing.assert_allclose(
            result.gradient("X_a"), expected["grad_X_a"], expected["rtol"], expected["atol"]
        )
    for field in expected.keys() & {"value", "value_linear"}:
        wanted = pytest.approx(expected[field], rel=expected["rtol"], abs=expected["atol"])
        assert getattr(result, field) == wanted


@select(lambda case: "error" in case["expect"])
def test_error_case(case, backend):
    with pytest.raises(ValueError, match=case["expect"]["error"]):
        call(case, backend=backend)


@select(lambda case: "reg" not in case["args"] and "error" not in case["expect"])
def test_exact_case(case, backend):
    options = {} if case["call"] == "solve_gaussian" else {"backend": backend}
    result, expected = call(case, **options), case["expect"]
    assert result.converged
    for field in expected.keys() & {"value", "value_linear"}:
        wanted = pytest.approx(expected[field], rel=expected["rtol"], abs=expected["atol"])
        assert getattr(result, field) == wanted


# With a cost of 1e25, rounding in the weights alone keeps the bounds apart.
@select(
    lambda case: (
        "reg" not in case["args"]
        and "error" not in case["expect"]
        and case["id"] != "huge-finite-costs"
        and case["call"] in ("solve", "solve_sample", "solve_grid")
    )
)
def test_proximal_steps_reach_the_exact_case(case, backend):
    result, expected = call(case, backend=backend, method="proximal"), case["expect"]
    assert result.converged
    assert result.value == pytest.approx(expected["value"], rel=result.tol, abs=expected["atol"])
