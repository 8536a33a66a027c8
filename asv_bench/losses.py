"""Times torch losses, forward and backward, beside GeomLoss, and prints Markdown.

It needs torch and geomloss, and pykeops for 10,000 points. Gradients are compared with a float64
solve at tol 1e-9. GeomLoss's `scaling` is raised until it is within 1% too, or takes over 20 s.
"""

import time

import geomloss
import numpy as np
import torch
from benchmarks.clouds import pixels

from gpuot.torch import SamplesLoss

BLUR, WANTED = 0.05, 0.01


def timed(make, x, y):
    """The best time after a warm-up, and the gradient. A new loss each time has no warm start."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 1 and len(times) < 50):
        moving, start = x.clone().requires_grad_(), time.perf_counter()
        make()(moving, y).backward()
        times.append(time.perf_counter() - start)
        if times[0] > 20:
            break
    return min(times), moving.grad


def rows(n):
    """The divergence and both discrepancies, between the colours of two photos."""
    x, y = (torch.tensor(side, dtype=torch.float32) for side in pixels(np.random.default_rng(1), n))
    truth = timed(lambda: SamplesLoss(blur=BLUR, tol=1e-9), x.double(), y.double())[1]
    ours, gradient = timed(lambda: SamplesLoss(blur=BLUR), x, y)
    ours_error = float((gradient - truth).norm() / truth.norm())
    for scaling in (0.5, 0.8, 0.9, 0.95, 0.98, 0.99):
        theirs, gradient = timed(lambda s=scaling: geomloss.SamplesLoss(blur=BLUR, scaling=s), x, y)
        error = float((gradient - truth).norm() / truth.norm())
        if error <= WANTED or n == 128 or theirs > 10:
            break
    yield f"Sinkhorn (error {ours_error:.0e}; GeomLoss {error:.0e} at {scaling})", theirs, ours
    for kernel in ("gaussian", "energy"):
        makers = (
            lambda k=kernel, kind=kind: kind(k, blur=BLUR)
            for kind in (geomloss.SamplesLoss, SamplesLoss)
        )
        yield kernel, *(timed(make, x, y)[0] for make in makers)


if __name__ == "__main__":
    print("| Points | Loss | GeomLoss | gpuot | Lead |\n|---|---|---|---|---|")
    for n in (128, 1000, 10_000):
        for name, theirs, ours in rows(n):
            print(
                f"| {n} | {name} | {theirs * 1e3:,.1f} ms | {ours * 1e3:,.1f} ms | "
                f"{theirs / ours:.1f}x |",
                flush=True,
            )
