"""POT's network simplex, and the assignment solvers of SciPy and lap."""

import numpy as np
from scipy.spatial.distance import cdist


class Value:
    """For a peer that gives no potentials: the optimum's come from POT, untimed."""

    def __init__(self, work):
        self.g = pot(work, 0)[0]()[1]["v"]

    def __call__(self, value):
        return value, self.g


def pot(work, threshold):
    """With no limit on its iterations. The time includes working out the cost matrix."""
    import ot

    a, b, costs = work.dense()

    def solve():
        return ot.emd2(a, b, costs(slice(None)), numItermax=10**9, log=True)

    return solve, lambda output: (output[0], output[1]["v"])


def pot_line(work, threshold):
    """Its closed form."""
    import ot

    return lambda: ot.emd2_1d(*work.arrays), lambda value: (value, None)


def pot_pairs(work, threshold):
    """Each pair once, between the pixels that hold mass."""
    import ot

    (images,) = work.arrays
    sides = [(np.argwhere(image) * 1.0, image[image > 0]) for image in images]

    def solve():
        values = np.zeros((len(sides), len(sides)))
        for i, j in zip(*np.tril_indices(len(sides), -1), strict=True):
            (x, a), (y, b) = sides[i], sides[j]
            values[i, j] = ot.emd2(a, b, cdist(x, y, "sqeuclidean"))
        return values, None

    return solve, tuple


def scipy(work, threshold):
    """`linear_sum_assignment`."""
    from scipy.optimize import linear_sum_assignment

    (M,), value = work.arrays, Value(work)
    return lambda: linear_sum_assignment(M), lambda pairs: value(M[pairs].mean())


def lap(work, threshold):
    """Jonker and Volgenant's method."""
    from lap import lapjv

    (M,), value = work.arrays, Value(work)
    return lambda: lapjv(M), lambda output: value(output[0] / len(M))


def suited(work):
    """The usual winners come first, since a peer is stopped once it is behind."""
    if work.kind == "matrix" and len(work.arrays) == 1:
        return {"POT": pot, "lap": lap, "SciPy": scipy}
    return {"POT": {"line": pot_line, "pairs": pot_pairs}.get(work.kind, pot)}
