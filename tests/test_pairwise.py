import numpy as np
import pytest

import gpuot
from gpuot.api import pairwise
from tests import reference

OPTIONS = [
    {},
    {"mass": 0.5},
    {"reg": 0.7},
    {"reg": 0.7, "debias": True},
    {"reg": 0.7, "debias": True, "unbalanced": 2.0},
    {"reg": 0.7, "unbalanced": (1.0, 4.0)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_images_match_single_solves(options, rng):
    images = [reference.image(rng, (5, 6)) * (1 + k * ("unbalanced" in options)) for k in range(4)]
    wanted = np.array([[gpuot.solve_grid(a, b, **options).value for b in images] for a in images])
    np.testing.assert_allclose(gpuot.pairwise_grid(images, **options).value, wanted, atol=1e-7)
    np.testing.assert_allclose(
        gpuot.pairwise_grid(images[:1], images[1:], **options).value, wanted[:1, 1:], atol=1e-7
    )


@pytest.mark.parametrize(
    "options", [*OPTIONS[:4], {"metric": lambda x, y: np.exp(x[:, :1] - y[:, 1])}], ids=range(5)
)
def test_clouds_of_unlike_sizes_match_single_solves(options, rng):
    clouds = [rng.random((n, 2)) for n in (1, 7, 5, 40)]
    measures = [
        (x, np.full(len(x), 1 / len(x)) if len(x) < 9 else reference.histogram(rng, len(x)))
        for x in clouds
    ]
    wanted = [
        [gpuot.solve_sample(x, y, a, b, **options).value for y, b in measures] for x, a in measures
    ]
    r = gpuot.pairwise_sample(clouds, weights=[a for _, a in measures], **options)
    np.testing.assert_allclose(r.value, wanted, atol=1e-7)


@pytest.mark.parametrize(("options", "solves"), [({}, 10), ({"reg": "auto", "debias": True}, 15)])
def test_no_pair_is_solved_twice(options, solves, rng, monkeypatch):
    counts, route = [], pairwise.route
    monkeypatch.setattr(
        pairwise,
        "route",
        lambda call, reg: counts.append(call.weights[0].batch) or route(call, reg),
    )
    value = gpuot.pairwise_grid(rng.random((5, 4, 4)), normalize=True, **options).value
    assert sum(counts) == solves
    np.testing.assert_array_equal(value.diagonal(), 0)


def test_bad_input_and_shortfalls(rng):
    with pytest.raises(ValueError, match=r"images\[0\] has mass 4 and others\[0\] has mass 8"):
        gpuot.pairwise_grid(np.ones((2, 2, 2)), np.full((1, 2, 2), 2))
    with pytest.raises(ValueError, match=r"clouds\[1\].*dimension"):
        gpuot.pairwise_sample([np.ones((2, 2)), np.ones((2, 3))])
    with pytest.warns(gpuot.ConvergenceWarning, match="max_iter"):
        assert not gpuot.pairwise_sample(rng.random((3, 9, 2)), reg=1e-3, max_iter=2).converged
