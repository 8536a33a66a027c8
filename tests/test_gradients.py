"""Every derivative against central differences."""

import numpy as np
import pytest

import gpuot
from tests import reference

OPTIONS = [
    {},
    {"mass": 0.6},
    {"unbalanced": 0.2, "unbalanced_type": "TV"},
    {"reg": 0.1},
    {"reg": 0.1, "mass": 0.6},
    {"reg": 0.1, "unbalanced": (0.5, 2.0)},
    {"reg": 0.1, "unbalanced": 0.2, "unbalanced_type": "TV"},
    {"reg": 0.1, "debias": True},
    {"reg": 0.1, "debias": True, "unbalanced": (0.5, 2.0)},
    {"rank": 2},
    {"rank": 2, "unbalanced": 0.5},
    {"rank": 2, "mass": 0.6},
]


def difference(function, inputs, directions, step=1e-5):
    ahead, behind = (
        function(**inputs | {k: inputs[k] + t * d for k, d in directions.items()})
        for t in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def clouds(rng, batch=()):
    points = {"X_a": rng.random((*batch, 7, 2)), "X_b": rng.random((*batch, 5, 2))}
    return points | {"a": reference.histogram(rng, 7, 1.5), "b": reference.histogram(rng, 5, 1.5)}


def assert_gradients(solve, inputs, groups, rng, rel=1e-4):
    result = solve(**inputs)
    for names in groups:
        directions = {name: rng.normal(size=inputs[name].shape) for name in names}
        if names == ("a", "b"):  # the masses must stay equal
            directions["b"] += (directions["a"].sum() - directions["b"].sum()) / inputs["b"].size
        slope = sum((result.gradient(name) * along).sum() for name, along in directions.items())
        assert slope == pytest.approx(
            difference(lambda **k: np.sum(solve(**k).value), inputs, directions), rel=rel, abs=1e-6
        )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_in_weights_and_positions(options, rng):
    def solve(**inputs):
        return gpuot.solve_sample(**inputs, **options, tol=1e-10)

    assert_gradients(
        solve,
        clouds(rng),
        [("a", "b"), ("X_a",), ("X_b",)],
        rng,
        1e-2 if "rank" in options else 1e-4,
    )


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", 3, 0.5])
@pytest.mark.parametrize("options", [{}, {"reg": 0.1, "debias": True}], ids=str)
def test_other_metrics_in_a_batch(metric, options, rng):
    def solve(**inputs):
        return gpuot.solve_sample(**inputs, metric=metric, **options, tol=1e-10)

    assert_gradients(solve, clouds(rng, (2,)), [("X_a",), ("X_b",)], rng)


def test_every_backend_agrees(backend, rng):
    inputs, options = clouds(rng), {"reg": 0.1, "debias": True, "metric": "euclidean"}
    wanted, r = (
        gpuot.solve_sample(**inputs, **options, backend=each) for each in ("numba", backend)
    )
    for name in inputs:
        np.testing.assert_allclose(
            r.gradient(name) - r.gradient(name).mean(),
            wanted.gradient(name) - wanted.gradient(name).mean(),
            atol=1e-5,
        )


@pytest.mark.parametrize("options", [{}, {"reg": 0.5}, {"reg": 0.5, "debias": True}], ids=str)
def test_normalised_images_and_costs(options, rng):
    images = {"a": 3 * rng.random((4, 5)), "b": rng.random((4, 5))}
    assert_gradients(
        lambda **k: gpuot.solve_grid(**k, normalize=True, tol=1e-10, **options),
        images,
        [("a",), ("b",)],
        rng,
    )
    costs = {"M": rng.random((4, 5))}
    assert_gradients(
        lambda M: gpuot.solve(M, reg=options.get("reg"), tol=1e-10), costs, [("M",)], rng
    )


@pytest.mark.parametrize("reg", [None, 0.1])
def test_coincident_points(reg):
    x = np.array([[0.0, 0], [0, 0], [1, 2]])
    np.testing.assert_allclose(
        gpuot.solve_sample(x, x, metric=1, reg=reg, debias=True).gradient("X_a"), 0, atol=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"unbalanced": (0.5, 2.0)}], ids=str)
def test_implicit_derivatives(options, rng):
    inputs, options = clouds(rng), options | {"reg": 0.1, "tol": 1e-12}
    r = gpuot.solve_sample(**inputs, **options)
    for name in ("X_a", "X_b"):
        along = rng.normal(size=inputs[name].shape)
        wanted = difference(
            lambda name=name, **k: gpuot.solve_sample(**k, **options).gradient(name),
            inputs,
            {name: along},
        )
        np.testing.assert_allclose(r.hessian_product(name, along), wanted, atol=1e-5)

    stored = {
        "M": reference.costs(inputs["X_a"], inputs["X_b"]),
        "a": inputs["a"],
        "b": inputs["b"],
    }
    slopes, along = (
        rng.normal(size=(7, 5)),
        {"M": rng.normal(size=(7, 5)), "a": np.eye(7)[1], "b": np.eye(5)[3]},
    )
    wanted = difference(
        lambda **k: (gpuot.solve(**k, **options).plan * slopes).sum(), stored, along
    )
    assert sum(
        (g * d).sum() for g, d in zip(r.plan_gradient(slopes), along.values(), strict=True)
    ) == pytest.approx(wanted, rel=1e-4)
    wanted = difference(lambda **k: gpuot.solve(**k, **options).plan, stored, {"M": slopes})
    np.testing.assert_allclose(r.hessian_product("M", slopes), wanted, atol=1e-5)


def test_refusals():
    r = gpuot.solve(np.eye(2))
    for call, message in [
        (lambda: r.gradient("x"), "name"),
        (lambda: r.gradient("X_a"), "solve_sample"),
        (lambda: r.plan_gradient(np.eye(2)), "reg"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
