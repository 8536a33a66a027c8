"""What a user of device arrays sees."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpuot
from gpuot import cli
from gpuot.backends.cupy import import_cupy, launch
from tests.cuda.test_kernels import state  # noqa: F401
from tests.reference import costs, histogram

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("backend", [None, "numba"])
def test_device_arrays_in_give_device_arrays_out(backend, cupy, rng):
    x, y, a = rng.random((2, 30, 2), np.float32), rng.random((20, 2)), histogram(rng, 30)
    host = gpuot.solve_sample(x, y, a, reg=0.05, tol=1e-10)
    device = gpuot.solve_sample(
        cupy.asarray(x), y, cupy.asarray(a), reg=0.05, tol=1e-10, backend=backend
    )
    assert device.backend == (backend or "cupy")
    for get in [
        lambda r, _: r.value,
        lambda r, _: r.plan,
        lambda r, _: r.marginal_b,
        lambda r, _: r.bounds[1],
        lambda r, _: r.potential_a - r.potential_a[:, :1],
        lambda r, _: r.interpolate(0.5),
        lambda r, put: r.map(put(y)),
        lambda r, put: r.apply(put(y)),
        lambda r, put: r.push(put(np.arange(30) % 3)),
        lambda r, _: r.sample(5),
    ]:
        actual = get(device, cupy.asarray)
        assert isinstance(actual, cupy.ndarray)
        np.testing.assert_allclose(actual.get(), get(host, np.asarray), atol=1e-8)


def test_a_metric_function_and_a_warm_start_get_device_arrays(cupy, rng):
    x = cupy.asarray(rng.random((9, 2)))

    def metric(left, right):
        return cupy.square(left[:, None] - right).sum(axis=2)

    first = gpuot.solve_sample(x, 2 * x, reg="auto")
    again = gpuot.solve_sample(
        x, 2 * x, metric=metric, reg=first.reg, potentials_init=first.potentials
    )
    assert (again.value, again.n_iter) == (pytest.approx(first.value), 1)


def test_bad_device_input_is_named(cupy):
    for arguments, message in [
        ({"M": [[0, np.nan]]}, r"M\[0, 1\] is NaN"),
        ({"a": [2.0, -1.0]}, r"a\[1\] is -1"),
        ({"a": [1.0, 1.0]}, "mass 2"),
        ({"M": [[0, np.inf], [0, np.inf]]}, "infeasible"),
    ]:
        given = {
            name: cupy.asarray(np.array(value))
            for name, value in {"M": np.eye(2), **arguments}.items()
        }
        with pytest.raises(ValueError, match=message):
            gpuot.solve(**given, reg=1)


def test_another_library_s_array_is_read_in_place(cupy, rng):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    matrix = cupy.asarray(rng.random((740, 740)))
    result = gpuot.solve(Foreign(matrix), reg=1.0)
    assert isinstance(result.potential_a, cupy.ndarray)
    matrix[0, 0] = 2.0
    with pytest.raises(ValueError, match="M was changed"):
        _ = result.marginal_a


@pytest.mark.parametrize("options", [{}, {"unbalanced": 1.0}, {"mass": 0.8}, {"debias": True}])
@pytest.mark.parametrize("shape", [(60, 2), (700, 2), (5, 60, 2)])
def test_the_host_seldom_reads_and_never_the_data(shape, options, state, cupy, rng, monkeypatch):  # noqa: F811
    from gpuot.solvers.entropic.problem import Problem

    sweeps, evaluate = [], Problem.evaluate
    monkeypatch.setattr(
        Problem, "evaluate", lambda *call: sweeps.append(state.reads) or evaluate(*call)
    )
    x, y = (cupy.asarray(rng.random(shape)) for _ in range(2))
    state.reads = state.largest_read = 0
    assert gpuot.solve_sample(x, y, reg=0.02, **options).converged
    assert np.count_nonzero(np.diff(sweeps)) <= len(sweeps) / 4
    assert state.reads <= 35 + len(sweeps) / 4
    assert state.largest_read <= 5 * 32 * 2  # the sample that sets the schedule


def test_tensor_cores_meet_the_tolerance(cupy, rng, monkeypatch):
    from tests.reference import assert_optimal

    monkeypatch.setenv("GPUOT_TENSOR_CORES", "1")
    x, y = rng.random((2, 170, 16)) + 100
    assert_optimal(gpuot.solve_sample(x, y, reg=0.1, tol=1e-3, backend="cupy"), costs(x, y))


def test_data_on_another_gpu_is_refused(state, cupy):  # noqa: F811
    matrix = cupy.asarray(np.eye(2))
    result = gpuot.solve(matrix, reg=1)
    state.device = 1
    with pytest.raises(ValueError, match=r"cupy\.cuda\.Device\(0\)"):
        gpuot.solve(matrix, reg=1)
    with pytest.raises(ValueError, match="on GPU 0, but GPU 1 is current"):
        _ = result.marginal_a


def test_too_little_memory_says_what_to_do(state):  # noqa: F811
    state.memory = 1000
    with pytest.raises(MemoryError, match=r"GPU has too little memory.*backend='numba'"):
        gpuot.solve(np.eye(50), reg=1, backend="cupy")


def test_no_cupy_and_no_driver_say_what_to_do(cupy, monkeypatch):
    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    runtime = SimpleNamespace(
        getDeviceCount=no_driver, CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError
    )
    for module, message in [
        (None, "pip install"),
        (SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)), "nvidia-smi"),
    ]:
        monkeypatch.setitem(sys.modules, "cupy", module)
        with pytest.raises(gpuot.BackendError, match=message):
            import_cupy()


def test_the_launcher_refuses_what_a_gpu_would_misread(cupy):
    good = [cupy.zeros((1, 1, 4)), cupy.zeros(0), cupy.zeros(4), cupy.zeros(0), 4, 4, 1]
    for bad in (np.zeros(4), cupy.zeros(4, np.float32), cupy.zeros(8)[::2]):
        with pytest.raises(TypeError, match="log_sums must be a C-contiguous float64 device array"):
            launch.launch(cupy, launch.Variant.of("merge"), "merge", 1, bad, *good[1:])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + np.ones(3),
        lambda x: np.asarray(x),
        lambda x: np.concatenate([x, np.ones(3)]),
        lambda x: np.min(x, initial=0.0),
        lambda x: x.sum(where=x > 0),
        lambda x: np.spacing(x),
    ],
)
def test_the_stand_in_refuses_what_cupy_refuses(mistake, cupy):
    with pytest.raises((TypeError, AttributeError)):
        mistake(cupy.zeros(3))


def test_info_shows_every_backend(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpuot", "info"])
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    out = capsys.readouterr().out
    assert (exit_.value.code, out.count("self-test passed"), "GiB free" in out) == (0, 3, True)
