"""Time and peak memory of large exact solves."""

import numpy as np

from . import programs


class Large:
    """DOTmark photos, and points in a cube."""

    params, param_names, timeout = ["128x128", "256x256", "512x512", "50000"], ("size",), 900

    def setup(self, size):
        rng, side = np.random.default_rng(0), int(size.partition("x")[0])
        if "x" not in size:
            x, y = rng.random((2, side, 3))
            self.work = programs.ExactWork("points", (x, y**1.5))
            return
        try:
            self.work = programs.images("ClassicImages", side, rng)
        except FileNotFoundError as error:
            raise NotImplementedError(error) from None

    def time_solve(self, _):
        self.work.solve()

    def peakmem_solve(self, _):
        self.work.solve()
