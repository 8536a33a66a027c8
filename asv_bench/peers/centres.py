"""POT's barycenters with no entropy."""

import numpy as np


def pot(work, threshold):
    """The free support starts where gpuot's does."""
    import ot

    def solve():
        if work.M is not None:
            return ot.lp.barycenter(work.inputs.T, work.M, solver="highs")
        weights = [np.full(len(cloud), 1 / len(cloud)) for cloud in work.inputs]
        return ot.lp.free_support_barycenter(list(work.inputs), weights, work.inputs[0])

    return solve, lambda centre: (centre,)


def suited(work):
    """There is only one."""
    return {"POT": pot}
