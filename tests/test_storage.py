"""Saved results, checkpoints, and the limits on memory."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuot
from gpuot.api import storage

FORMATS = Path(__file__).with_name("formats")
X, Y = np.random.default_rng(0).random((2, 30, 2))
SOLVES = {
    "entropic": lambda: gpuot.solve_sample(X, Y, reg=0.01),
    "exact": lambda: gpuot.solve_sample(np.stack([X, Y[::-1] ** 2]), Y),
    "low_rank": lambda: gpuot.solve_gromov_sample(X, Y, rank=3),
    "flow": lambda: gpuot.solve_grid(X, Y, "cityblock", normalize=True),
}


def assert_same(saved, r, rel):
    assert saved.value == pytest.approx(r.value, rel=rel)
    assert (saved.converged, saved.method, saved.reg, saved.local) == (
        True,
        r.method,
        r.reg,
        r.local,
    )
    assert [np.shape(each) for each in saved.potentials] == [
        np.shape(each) for each in r.potentials
    ]
    assert (saved.factors is None, saved.value_quad is None) == (
        r.factors is None,
        r.value_quad is None,
    )


@pytest.mark.parametrize("kind", SOLVES)
def test_a_result_comes_back(kind, tmp_path):
    r = SOLVES[kind]()
    r.save(tmp_path / "r")
    saved = gpuot.load(tmp_path / "r")
    assert_same(saved, r, 0)
    np.testing.assert_equal(
        [saved.potentials, saved.factors, saved.history], [r.potentials, r.factors, r.history]
    )
    if kind == "exact":
        np.testing.assert_array_equal([each.toarray() for each in saved.sparse_plan], r.plan)
    if kind == "flow":
        np.testing.assert_array_equal(saved.flow, r.flow)
    assert [path.name for path in tmp_path.iterdir()] == ["r"]


@pytest.mark.parametrize("kind", SOLVES)
def test_format_1_still_opens(kind):
    assert_same(
        gpuot.load(FORMATS / f"1_{kind}.npz"), SOLVES[kind](), 0.2 if kind == "low_rank" else 1e-6
    )


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    kept = tmp_path / "kept.npz"
    kept.write_bytes((FORMATS / "1_checkpoint.npz").read_bytes())
    assert gpuot.solve_sample(X, Y, reg=0.01, checkpoint=kept).n_iter <= 2


def test_damaged_and_foreign_files(tmp_path):
    whole, path = (FORMATS / "1_entropic.npz").read_bytes(), tmp_path / "file.npz"
    for content in [b"", b"text", whole[:-40], whole[:1500] + bytes(50) + whole[1550:]]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            gpuot.load(path)
    np.savez(path, header=np.array([{}]))
    with pytest.raises(ValueError, match="not a file of gpuot's"):
        gpuot.solve_sample(X, Y, reg=0.01, checkpoint=path)
    np.savez(path, header=json.dumps({"format": "gpuot", "version": 2, "kind": "result"}))
    with pytest.raises(ValueError, match="upgrade"):
        gpuot.load(path)
    with pytest.raises(ValueError, match="but a checkpoint"):
        gpuot.load(FORMATS / "1_checkpoint.npz")


def test_a_stopped_solve_goes_on(tmp_path, monkeypatch, rng):
    def stop(step):
        if step.iteration == whole.n_iter - 2:
            raise KeyboardInterrupt

    (x, y), options = rng.random((2, 800, 2)), {"reg": 1e-4, "checkpoint": tmp_path / "kept.npz"}
    whole = gpuot.solve_sample(x, y, reg=1e-4)
    monkeypatch.setattr(storage, "SHORTEST_WAIT", 0)
    monkeypatch.setattr(storage, "WAIT_PER_WRITE", 0)
    with pytest.raises(KeyboardInterrupt):
        gpuot.solve_sample(x, y, **options, progress=stop)
    resumed = gpuot.solve_sample(x, y, **options)
    assert resumed.value == pytest.approx(whole.value)
    assert resumed.n_iter < whole.n_iter
    with pytest.raises(ValueError, match="another problem"):
        gpuot.solve_sample(y, x, **options)
    with pytest.raises(ValueError, match="checkpoint"):
        gpuot.solve_sample(x, y, rank=2, checkpoint=tmp_path / "other.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_under_a_memory_cap():
    script = """
import resource, numpy as np, psutil, pytest, gpuot
x = np.random.default_rng(0).random((12_000, 1))
r = gpuot.solve_sample(x, x)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
for call in [
    lambda: r.plan,
    lambda: gpuot.solve_gromov_sample(x, x),
    lambda: gpuot.solve_sample(x, x, rank=1000),
    lambda: gpuot.solve_sample(x, x, np.full((600, 12_000), 1 / 12_000), reg=1),
    lambda: gpuot.solve_dynamic(np.ones((300, 300)), np.ones((300, 300)), steps=200),
    lambda: gpuot.solve(np.broadcast_to(1, (20_000, 20_000))),
    lambda: gpuot.pairwise_grid(np.ones((9000, 2))),
]:
    with pytest.raises(MemoryError, match="takes about .* GiB, and .* is free: "):
        call()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FORMATS.parents[1])
