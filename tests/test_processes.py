"""Threads, worker processes, interrupts and imports."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpuot
from gpuot import threads

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(gpuot.__file__).parents[1])}
JOB = """
    import numpy as np, gpuot

    def job(seed):
        x, y = np.random.default_rng(seed).random((2, 1500, 2))
        return gpuot.solve_sample(x, y, reg=0.01).potential_b.tobytes()
"""


def run(tmp_path, code, **environment):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, script]
    return subprocess.run(
        command, env=ENVIRONMENT | environment, capture_output=True, timeout=300, check=True
    ).stdout


def test_threads_get_the_serial_answers(rng):
    problems = [rng.random((2, n, 2)) for n in (1500, 40, 1200, 900) * 2]

    def job(points):
        return gpuot.solve_sample(*points, reg=0.005).potential_b

    with ThreadPoolExecutor(4) as pool:
        for threaded, points in zip(list(pool.map(job, problems)), problems, strict=True):
            np.testing.assert_array_equal(threaded, job(points))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_worker_processes_after_a_solve(start, tmp_path):
    code = f"""{JOB}
    if __name__ == "__main__":
        import multiprocessing
        expected = [job(0), job(1)]
        with multiprocessing.get_context({start!r}).Pool(2) as pool:
            print(pool.map(job, [0, 1]) == expected)
    """
    assert run(tmp_path, code).strip() == b"True"


def test_the_answer_does_not_depend_on_the_number_of_threads(tmp_path):
    code = JOB + "\n    print(job(0))"
    assert run(tmp_path, code, NUMBA_NUM_THREADS="1") == run(tmp_path, code, NUMBA_NUM_THREADS="3")


def test_an_interrupt_ends_a_solve_that_would_take_hours():
    code = """
        import signal, numpy as np, gpuot
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        x, y = np.random.default_rng(0).random((2, 400_000, 3))
        gpuot.solve_sample(x[:900], y[:900], metric=1.5, reg=0.1)
        print(flush=True)
        gpuot.solve_sample(x, y, metric=1.5, reg=1e-5)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(3)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_importing_loads_nothing_heavy(tmp_path):
    heavy = {"numba", "scipy", "rich", "PIL", "torch", "cupy"}
    code = f"import sys, gpuot; print(sorted({heavy} & set(sys.modules)))"
    assert run(tmp_path, code).strip() == b"[]"


def test_nested_work_keeps_nothing_alive_behind_a_busy_helper():
    class Held:
        def __call__(self, start, stop):
            pass

    def nest(_):
        all_busy.wait()
        held = Held()
        threads.run(held, 2, 1e9)
        reference = weakref.ref(held)
        del held
        alive = reference() is not None
        all_busy.wait()
        return alive

    all_busy = threading.Barrier(threads.THREADS, timeout=60)
    assert not any(threads.each(nest, range(threads.THREADS), 1e12))
