"""The rows of the race against the peers."""

from functools import partial

from . import centres, couplings, images, programs
from .clouds import Work, histograms, patches, pixels, stored, vertices
from .programs import ExactWork

# Each name's description, target speed-up and maker.
WORKLOADS = {
    "pixels": (
        "8,000 x 8,000 pixels, reg 1e-2, tol 1e-3",
        20,
        lambda rng: Work(1e-2, 1e-3, *pixels(rng, 8000)),
    ),
    "pixels-sharp": (
        "8,000 x 8,000 pixels, reg 1e-3, tol 1e-3",
        25,
        lambda rng: Work(1e-3, 1e-3, *pixels(rng, 8000)),
    ),
    "meshes": (
        "3,000 x 3,000 mesh vertices, reg 1e-3, tol 1e-8",
        25,
        lambda rng: Work(1e-3, 1e-8, *vertices(rng, 3000)),
    ),
    "patches": (
        "4,000 x 4,000 patches, d = 64, reg 1e-2, tol 1e-3",
        10,
        lambda rng: Work(1e-2, 1e-3, *patches(rng, 4000)),
    ),
    "stored": ("stored 4,000 x 4,000 distances, reg 5e-3, tol 1e-4", 15, stored),
    "small": (
        "100 x 100 points, reg 1e-2, tol 1e-6",
        3,
        lambda rng: Work(1e-2, 1e-6, *rng.random((2, 100, 2))),
    ),
    "unbalanced": (
        "4,000 x 4,000 pixels, rho 1, reg 1e-2, tol 1e-4",
        2,
        lambda rng: Work(1e-2, 1e-4, *pixels(rng, 4000), rho=1.0),
    ),
    "histograms": ("256 digits over one 784 x 784 cost, reg 1e-2, tol 1e-6", 2, histograms),
    "many": (
        "500 problems of 64 x 64 points, reg 1e-2, tol 1e-6",
        2,
        lambda rng: Work(1e-2, 1e-6, *rng.random((2, 500, 64, 2))),
    ),
}
for kind, name in images.CLASSES.items():
    WORKLOADS[f"grid-{name}"] = (
        f"two 256 x 256 {kind} images, reg 32, tol 1e-3",
        15,
        partial(images.pair, kind),
    )
for kind, name in images.CLASSES.items():
    WORKLOADS[f"barycenter-{name}"] = (
        f"barycenter of four 128 x 128 {kind} images, reg 32, tol 1e-4",
        25,
        partial(images.four, kind),
    )

WORKLOADS |= {
    "exact-meshes": (
        "exact, 5,000 x 5,000 mesh vertices",
        10,
        lambda rng: ExactWork("points", tuple(vertices(rng, 5000))),
    ),
    "exact-stored": (
        "exact, stored 4,000 x 4,000 distances",
        5,
        lambda rng: ExactWork("matrix", (stored(rng).M,)),
    ),
    "exact-digits": ("exact, all pairs of 50 MNIST digits", 4, programs.digits),
    "roads": ("W1 on the Minnesota roads", 50, programs.roads),
    "centre-free": ("free-support barycenter of four clouds of 1,000", 2, centres.free),
    "centre-fixed": ("exact barycenter of four 14 x 14 digits", 2, centres.fixed),
    "exact-line": (
        "exact, 2,000,000 points a side on a line",
        5,
        lambda rng: ExactWork("line", tuple(rng.normal(size=(2, 2_000_000)))),
    ),
    "exact-tiny": (
        "exact, 10 x 10 with weights",
        1,
        lambda rng: ExactWork("matrix", (rng.random((10, 10)), *rng.dirichlet([1] * 10, 2))),
    ),
}
for kind, name in images.CLASSES.items():
    WORKLOADS[f"exact-{name}"] = (
        f"exact, two 64 x 64 {kind} images",
        150,
        partial(programs.images, kind, 64),
    )
for n in (10, 100, 300, 2000):
    WORKLOADS[f"assignment-{n}"] = f"random {n} x {n} assignment", 1, partial(programs.noise, n)

for name, options in {
    "linear": {},
    "unbalanced": {"rho": 1.0},
    "GW": {"alpha": 1.0},
    "fused": {"alpha": 0.5},
}.items():
    WORKLOADS[f"rank-{name.lower()}"] = (
        f"rank 10, 10,000 x 10,000 points, d = 10, {name}",
        5,
        partial(couplings.low_rank, **options),
    )
for n in (500, 2000):
    WORKLOADS[f"gromov-{n}"] = f"Gromov-Wasserstein, {n} nodes", 2, partial(couplings.full_rank, n)
