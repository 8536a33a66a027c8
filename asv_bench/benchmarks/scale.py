"""How a solve grows with the points in three dimensions, at reg 1e-3 and tol 1e-3."""

import numpy as np

from .clouds import DATA, Work, _photos


def cloud_pair(kind, n, rng):
    """Points near the surfaces of two meshes, or colours of two photos, in the unit box."""
    if kind == "colours":
        return [
            rng.choice(image.reshape(-1, 3), n) + rng.random((n, 3)) / 255 for image in _photos()
        ]
    clouds = []
    for name in ("spot", "koala"):
        mesh = np.load(DATA / f"mesh_{name}.npz")
        vertices = mesh["vertices"].astype(float) - mesh["vertices"].min(axis=0)
        corners = vertices[rng.choice(mesh["faces"], n)] / vertices.max()
        points = np.einsum("nk,nkd->nd", rng.dirichlet([1, 1, 1], n), corners)
        clouds.append(points + 2e-3 * rng.normal(size=(n, 3)))
    return clouds


class Growth:
    """The marginal error is checked in float64 on 300 points of each side."""

    params = ["meshes", "colours"], [40_000, 100_000, 400_000, 1_000_000]
    param_names, timeout = ("kind", "points"), 900

    def setup(self, kind, points):
        try:
            self.work = Work(1e-3, 1e-3, *cloud_pair(kind, points, np.random.default_rng(0)))
        except FileNotFoundError as error:
            raise NotImplementedError(error) from None

    def time_solve(self, *_):
        self.work.solve()

    def peakmem_solve(self, *_):
        self.work.solve()

    def error(self, f, g):
        """Estimated from the first points, which are in random order."""
        work, total = self.work, 0.0
        for own, other, p, q in [(work.x, work.y, f, g), (work.y, work.x, g, f)]:
            sums = [
                np.exp((p[i] + q - np.square(other - own[i]).sum(axis=1)) / work.reg).mean()
                for i in range(300)
            ]
            total += np.abs(np.subtract(sums, 1)).mean()
        return total

    def track_error(self, *_):
        return self.error(*self.work.solve().potentials)

    track_error.unit = "relative L1"
