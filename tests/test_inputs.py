import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuot
from tests.reference import assert_optimal, histogram

M = np.array([[0, 3, 1], [2, 1, 4]])
WALLED = np.array([[0, np.inf, np.inf], [0, np.inf, np.inf], [0, 0, 0]])


def read_only(array):
    array = np.array(array, float)
    array.flags.writeable = False
    return array


FORMS = [
    np.ndarray.tolist,
    read_only,
    lambda array: pd.DataFrame(array) if array.ndim == 2 else pd.Series(array),
    lambda array: (pd.DataFrame(array) if array.ndim == 2 else pd.Series(array)).convert_dtypes(),
    lambda array: np.asfortranarray(array, np.uint8),
    lambda array: array.astype(">f8"),
    lambda array: array.astype(np.float16),
    lambda array: np.flip(np.flip(array).astype(float)),
]


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_same_numbers(form, backend):
    a, b, options = (
        np.array([4, 2]),
        np.array([1, 2, 3]),
        {"reg": 2.0, "tol": 1e-9, "backend": backend},
    )
    expected = gpuot.solve(M * 1.0, a * 1.0, b * 1.0, **options).value
    assert gpuot.solve(form(M), form(a), form(b), **options).value == pytest.approx(expected)
    expected = gpuot.solve_sample(M * 1.0, 5.0 - M, **options).value
    assert gpuot.solve_sample(form(M), form(5 - M), **options).value == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "lil", "dok", "dia"])
def test_any_sparse_format(layout):
    stored = sparse.coo_matrix(M + 1).asformat(layout)
    assert gpuot.solve(stored, reg=1).value == pytest.approx(gpuot.solve(M + 1, reg=1).value)


@pytest.mark.parametrize("n", [10, 800])
def test_arguments_are_never_written_to(n, backend, rng):
    C, x, a = (
        read_only(rng.random((n, n))),
        read_only(rng.random((n, 2))),
        read_only(histogram(rng, n)),
    )
    start = read_only(np.zeros(n))
    result = gpuot.solve(C, a, a, 0.1, potentials_init=(start, start), backend=backend)
    assert_optimal(result, C, a, a)

    def in_place(x, y):
        x *= 2
        return x @ y.T

    assert_optimal(
        gpuot.solve_sample(x, x, a, a, in_place, 0.1, backend=backend), 2 * x @ x.T, a, a
    )


def test_totals_that_differ_by_rounding_count_against_the_tolerance(rng):
    C, a, b = rng.random((50, 60)), histogram(rng, 50), histogram(rng, 60, 1 + 4e-7)
    assert_optimal(gpuot.solve(C, a, b, 0.05), C, a, b)
    assert gpuot.solve(C, a.astype(np.float32), b.astype(np.float32), 0.05, tol=1e-10).converged


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"M": [1, 2]}, ValueError, "M has shape"),
        ({"M": [[1, 2], [3]]}, ValueError, "M has no regular shape"),
        ({"M": np.empty((0, 3))}, ValueError, "M has shape"),
        ({"M": [[1, np.nan]]}, ValueError, r"M\[0, 1\] is NaN"),
        ({"M": [[1, None]]}, ValueError, "NaN"),
        ({"M": [[np.inf, -np.inf]]}, ValueError, "-inf"),
        ({"M": M * 1j}, TypeError, "M must hold real"),
        ({"M": [["1", "2"]]}, TypeError, "M must hold real"),
        ({"M": np.ma.masked_equal(M, 3)}, ValueError, "masked"),
        ({"M": sparse.csr_array([[np.nan]])}, ValueError, "NaN"),
        ({"M": WALLED}, ValueError, "infeasible.*only 0.666667"),
        ({"M": WALLED, "mass": 0.7}, ValueError, "infeasible"),
        ({"M": [np.eye(3), WALLED]}, ValueError, "problem 1 is infeasible"),
        ({"M": sparse.csr_array((2, 2))}, ValueError, "infeasible"),
        ({"M": [[0, np.inf]], "unbalanced": (1, np.inf)}, ValueError, r"infeasible.*b\[1\]"),
        ({"M": [M, M], "a": np.full((3, 2), 0.5)}, ValueError, "shapes disagree"),
        ({"a": [1]}, ValueError, r"a has shape \(1,\), but M has shape \(2, 3\)"),
        ({"a": [2, -1]}, ValueError, "a has a negative"),
        ({"a": [0, 0]}, ValueError, "a has no mass"),
        ({"b": [1, np.nan, 0]}, ValueError, r"b\[1\] is NaN"),
        ({"b": [1, np.inf, 0]}, ValueError, "infinite"),
        ({"a": [0.5, 0.5001]}, ValueError, "mass 1.0001.*normalize.*unbalanced"),
        ({"reg": None, "method": "sinkhorn"}, ValueError, "this method is entropic"),
        ({"method": "hungarian"}, ValueError, "cannot take reg"),
        ({"reg": -1}, ValueError, "reg.*negative"),
        ({"reg": np.nan}, ValueError, "reg is NaN"),
        ({"reg": np.inf}, ValueError, "reg must be finite"),
        ({"reg": "small"}, ValueError, "'auto'"),
        ({"reg": [1, 2]}, TypeError, "reg must be a number"),
        ({"mass": 1.5}, ValueError, "mass=1.5 is infeasible"),
        ({"mass": 0.5, "unbalanced": 1}, ValueError, "only one"),
        ({"unbalanced": -1}, ValueError, "unbalanced.*negative"),
        ({"unbalanced": (1, 2, 3)}, ValueError, "pair"),
        ({"unbalanced_type": "TV"}, ValueError, "set unbalanced"),
        ({"unbalanced": 1, "unbalanced_type": "L2"}, ValueError, "unbalanced_type"),
        ({"marginals": (abs, None)}, TypeError, "gpuot.Marginal"),
        ({"tol": 0}, ValueError, "tol"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"max_iter": 2.5}, TypeError, "max_iter"),
        ({"method": "auction"}, ValueError, "method"),
        ({"backend": "jax"}, ValueError, "backend"),
        ({"progress": "yes"}, TypeError, "progress"),
        ({"random_state": "seed"}, TypeError, "random_state"),
        ({"potentials_init": ([0], [0, 0, 0])}, ValueError, r"potentials_init\[0\] has shape"),
        ({"maxiter": 5}, TypeError, "did you mean 'max_iter'"),
    ],
)
def test_bad_input_to_solve(arguments, kind, message):
    with pytest.raises(kind, match=message):
        gpuot.solve(**{"M": M, "reg": 1.0, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_a": np.ones((2, 2))}, "shape.*dimension"),
        ({"X_a": [[0, 1, np.nan]]}, r"X_a\[0, 2\] is NaN"),
        ({"X_b": [[0, 1, np.inf]]}, "X_b.*infinite"),
        ({"X_b": []}, "X_b has shape"),
        ({"X_b": 1e200 * M}, "overflow"),
        ({"X_b": [[1, 1, 1], [0, 0, 0]], "metric": "cosine"}, r"X_b\[1\] is zero"),
        ({"metric": "minkowski"}, "metric must be one of"),
        ({"metric": -1}, "metric.*negative"),
        ({"metric": lambda x, y: x - y}, "metric returned shape"),
        ({"metric": lambda x, y: x @ y.T * np.nan}, "NaN"),
        ({"metric": lambda x, y: x @ y.T + np.inf}, "infeasible"),
        ({"rank": 2}, "rank"),
        ({"debias": True, "mass": 0.5}, "debias"),
    ],
)
def test_bad_input_to_solve_sample(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve_sample(**{"X_a": M, "X_b": M, "reg": 1.0, **arguments})
