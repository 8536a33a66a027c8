"""Times the CuPy backend beside flash-sinkhorn and plain CuPy, and prints Markdown.

Run from the project's folder as `python -m asv_bench.gpu STAGE`. Errors are checked in float64 by
code that shares nothing with gpuot. `--rehearse` runs tiny sizes on the tests' stand-in for CuPy.
"""

import argparse
import importlib.util
import math
import os
import time
from functools import partial

import numpy as np

import gpuot
from asv_bench.benchmarks.images import GridWork, waves
from gpuot.backends import load_backend
from gpuot.backends.costs import Dense, Points
from gpuot.geometry.cloud import CloudGeometry

TOL = 1e-3
PATIENCE = 10.0  # seconds that a peer gets for one solve


class Bench:
    """The stages."""

    def __init__(self, rehearse):
        self.backend, self.rehearse = load_backend("cupy"), rehearse
        self.cupy = self.backend.cupy

    def size(self, n):
        """A rehearsal shrinks every problem."""
        return 170 if self.rehearse else n

    def clouds(self, n, axes):
        """Float32 points in a box of unit diagonal, or in the unit cube in 3-D, one side skewed."""
        x, y = np.random.default_rng(0).random((2, self.size(n), axes), np.float32)
        side = 1.0 if axes == 3 else axes**-0.5
        return self.cupy.asarray(x * side), self.cupy.asarray(y**1.5 * side)

    def timed(self, call, repeats=3):
        """The best time after a warm-up, and the output."""
        best, output = math.inf, call()
        for _ in range(0 if self.rehearse else repeats - 1, -1, -1):
            self.cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            output = call()
            self.cupy.cuda.Device().synchronize()
            best = min(best, time.perf_counter() - start)
        return best, output

    def exponents(self, x, y, h, reg):
        """`(h_j - |x_i - y_j|^2) / reg`, in blocks of rows."""
        height, columns = 2**27 // len(y), (h - (y * y).sum(axis=1)) / reg
        for start in range(0, len(x), height):
            block = x[start : start + height]
            yield block @ (y.T * (2 / reg)) + columns - (block * block).sum(axis=1)[:, None] / reg

    def error(self, x, y, f, g, reg, sampled=None):
        """Of both uniform marginals; with `sampled`, estimated on so many points of each side."""
        x, y, f, g = (each.astype(np.float64) for each in (x, y, f.ravel(), g.ravel()))
        total = 0.0
        for rows, columns, own, other in [(x, y, f, g), (y, x, g, f)]:
            rows, own, sums, done = rows[:sampled], own[:sampled], [], 0
            for block in self.exponents(rows, columns, other, reg):
                sums.append(np.exp(block + own[done : done + len(block), None] / reg).mean(axis=1))
                done += len(block)
            total += float(np.abs(np.concatenate(sums) - 1).mean())
        return total

    def plain_cupy(self, x, y, reg, steps):
        """Alternating log-sum-exp in float32."""

        def softmin(rows, columns, h):
            parts = []
            for block in self.exponents(rows, columns, h, reg):
                top = block.max(axis=1, keepdims=True)
                parts.append(top[:, 0] + np.log(np.exp(block - top).mean(axis=1)))
            return -reg * np.concatenate(parts)

        g = self.cupy.zeros(len(y), np.float32)
        for _ in range(steps):
            f = softmin(x, y, g)
            g = softmin(y, x, f)
        return f, g

    def flash(self, x, y, reg, steps, **options):
        """flash-sinkhorn, with an effort that grows with `steps`."""
        import torch
        from flash_sinkhorn import SamplesLoss

        x, y = torch.from_dlpack(x), torch.from_dlpack(y)
        a, b = (torch.full((len(z),), 1 / len(z), device=z.device) for z in (x, y))
        if options["backend"] == "multiscale":  # it has a tolerance in place of a count
            options |= {"blur": reg**0.5, "tol": 2 * TOL / steps}
        else:
            options |= {"eps": reg, "n_iters": steps, "use_epsilon_scaling": False}
        loss = SamplesLoss("sinkhorn", debias=False, potentials=True, **options)
        return [self.cupy.from_dlpack(each.detach()) for each in loss(a, x, b, y)]

    def peers(self, axes):
        """Those that are installed."""
        yield "plain CuPy", self.plain_cupy, {}
        if importlib.util.find_spec("flash_sinkhorn"):
            if axes == 3:
                yield "flash-sinkhorn multiscale", self.flash, {"backend": "multiscale"}
            for backend in ("alternating", "symmetric"):
                for tf32 in (False, True):
                    name = f"flash-sinkhorn {backend}{' TF32' * tf32}"
                    yield name, self.flash, {"backend": backend, "allow_tf32": tf32}

    def peer_time(self, solve, options, x, y, reg):
        """At the first effort that passes the check: an iteration count, growing by a half."""
        steps, last = 2, math.inf
        while True:
            seconds, potentials = self.timed(lambda k=steps: solve(x, y, reg, k, **options), 1)
            error = self.error(x, y, *potentials, reg, sampled=5000)
            if error <= TOL:
                return f"{seconds:.3g} s, at effort {steps}"
            if seconds > PATIENCE / 3 or not error < 0.99 * last:
                return f"missed: error {error:.1e} after {seconds:.3g} s"
            steps, last = steps * 3 // 2, error if steps > 100 else math.inf

    def race(self, axes, reg):
        """Target: half the time of flash-sinkhorn's best."""
        print(f"| d = {axes}, reg {reg} | Solver | Time to {TOL} |\n|---|---|---|")
        for n in (5000,) if self.rehearse else (5000, 50_000, 200_000):
            x, y = self.clouds(n, axes)
            for tensor_cores in "01" if axes > 8 else "0":
                os.environ["GPUOT_TENSOR_CORES"] = tensor_cores
                seconds, r = self.timed(lambda x=x, y=y: gpuot.solve_sample(x, y, reg=reg, tol=TOL))
                figures = f"{r.n_iter} iterations, error {self.error(x, y, *r.potentials, reg):.1e}"
                name = "gpuot" + " with tensor cores" * int(tensor_cores)
                print(f"| {len(x)} | {name} | {seconds:.3g} s, {figures} |", flush=True)
            for name, solve, options in self.peers(axes):
                try:
                    outcome = self.peer_time(solve, options, x, y, reg)
                except Exception as error:  # noqa: BLE001  # a peer's fault must not cost the run
                    outcome = f"failed: {error!r}"
                print(f"| {len(x)} | {name} | {outcome} |", flush=True)

    def low(self):
        """The race in three dimensions."""
        self.race(3, 1e-1 if self.rehearse else 1e-3)

    def high(self):
        """The race in 64 dimensions."""
        self.race(64, 1e-1 if self.rehearse else 2e-3)

    def grids(self):
        """Two images, checked on the host."""
        work = GridWork(64.0, TOL, *waves((12, 12) if self.rehearse else (1024, 1024)))
        a, b = map(self.cupy.asarray, (work.a, work.b))
        seconds, r = self.timed(lambda: gpuot.solve_grid(a, b, reg=work.reg, tol=TOL))
        error = work.error(*(potential.get() for potential in r.potentials))
        print(f"- {a.shape} images: {seconds:.3g} s (target 0.1), error {error:.1e}")

    def flows(self):
        """The staggered kernels, beside the CPU's answers."""
        sides = waves((6, 6) if self.rehearse else (512, 512))
        solvers = {
            "Benamou-Brenier": partial(gpuot.solve_dynamic, steps=2 if self.rehearse else 32),
            "W1": partial(gpuot.solve_grid, metric="euclidean"),
        }
        for name, solve in solvers.items():
            seconds, r = self.timed(partial(solve, *map(self.cupy.asarray, sides)), 1)
            print(f"- {name}: {seconds:.3g} s, value {r.value:.6g} (CPU {solve(*sides).value:.6g})")

    def loss(self):
        """The Sinkhorn divergence through torch, forward and backward, beside flash-sinkhorn's."""
        if self.rehearse or not importlib.util.find_spec("torch"):
            print("- Skipped: it needs torch on a GPU")
            return
        import torch

        from gpuot.torch import SamplesLoss

        def gradient(make, x, y):
            moving = x.clone().requires_grad_()
            make()(moving, y).backward()
            return moving.grad

        makers = {"gpuot": partial(SamplesLoss, blur=0.05)}
        if importlib.util.find_spec("flash_sinkhorn"):
            flash = importlib.import_module("flash_sinkhorn").SamplesLoss
            for scaling in (0.5, 0.9, 0.98):
                options = {"blur": 0.05, "half_cost": True, "debias": True, "scaling": scaling}
                makers[f"flash-sinkhorn at {scaling}"] = partial(flash, "sinkhorn", **options)
        for n in (5000, 50_000):
            x, y = map(torch.from_dlpack, self.clouds(n, 3))
            truth = gradient(partial(SamplesLoss, blur=0.05, tol=1e-7), x, y)
            for name, make in makers.items():
                seconds, found = self.timed(partial(gradient, make, x, y))
                error = float((found - truth).norm() / truth.norm())
                print(f"- {n} points, {name}: {seconds:.3g} s, gradient error {error:.1e}")

    def passes(self):
        """Single passes, and a million points."""
        x, y = (side.astype(np.float64)[None] for side in self.clouds(50_000, 3))
        h = self.cupy.zeros(y.shape[:2])
        cloud = CloudGeometry(Points(x, y, 2, 2.0), self.backend)
        seconds, _ = self.timed(lambda: cloud.softmin(h, 1.0, np.float32), 10)
        print(f"- One whole pass, n = {h.size}, d = 3: {1000 * seconds:.3g} ms (target 0.9)")

        table = self.backend.tabulate(cloud.cost, np.float32)
        copy = self.timed(table.copy, 10)[0] / 2  # it reads and writes
        for name, cost in [("rows", Dense(table)), ("columns", Dense(table).T)]:
            seconds, _ = self.timed(lambda c=cost: self.backend.softmin(c, h, 1.0, np.float32), 10)
            print(f"- Stored cost, by {name}: {copy / seconds:.0%} of copy bandwidth (target 80%)")
        del table, cost

        pool, (x, y) = self.cupy.get_default_memory_pool(), self.clouds(10**6, 3)
        pool.free_all_blocks()
        seconds, r = self.timed(lambda: gpuot.solve_sample(x, y, reg=1e-3, tol=TOL), 1)
        memory, error = pool.total_bytes() / 2**30, self.error(x, y, *r.potentials, 1e-3, 20_000)
        print(
            f"- {len(x)} points: {seconds:.3g} s (target 5), {memory:.2f} GiB (target 2),", end=" "
        )
        print(f"{r.n_iter} iterations, error {error:.1e} on 20,000 points of each side")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["passes", "grids", "flows", "low", "high", "loss"])
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        from tests.cuda import switch

        switch.use_standin()
    getattr(Bench(arguments.rehearse), arguments.stage)()
