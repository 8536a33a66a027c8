"""Newton's step for a barycenter, on a sparse sketch of every plan. On the host."""

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Shares
from gpuot.solvers.entropic.barycenter import Barycenter
from gpuot.solvers.entropic.newton import LEAST_DAMPING
from gpuot.solvers.entropic.problem import Iterate
from gpuot.solvers.entropic.sparse_newton import SparseNewton


class JointNewton(SparseNewton):
    """Each plan has its Laplacian, and the mean of their column softmins ties them together."""

    def step(self, iterate: Iterate, from_sweep: Shares | None, reach: Array) -> Array:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        problem, eps, softmin = self.problem, self.eps, iterate.column_softmin
        assert isinstance(problem, Barycenter)
        backend, shared, (_, n, m) = (
            problem.geometry.backend,
            problem.shared,
            problem.geometry.shape,
        )
        sketches = (self.sketch(iterate, index) for index in range(problem.size))
        blocks = [sparse.coo_array((values, pairs), (n, m)) for *pairs, values in sketches]
        shares = sparse.block_diag(blocks, "csr")
        unit = iterate.sent.sum() / problem.size
        sent, wanted, received = (
            backend.to_host(mass / unit).ravel()
            for mass in (iterate.sent, iterate.wanted, iterate.received)
        )
        slope, demand = shared.slope(eps), shares @ (wanted - received)
        coupled = shares * (slope * wanted)
        links = coupled @ shares.T
        links -= sparse.diags_array(links.diagonal())
        soft = (1 - slope) * (shares @ wanted) + sent * (1 / slope - 1)
        damping = np.abs(demand) / float(reach[0]) + LEAST_DAMPING * sent + 1e-30
        diagonal = links.sum(axis=1) + soft + damping

        # The unknowns are the shift of each row, and the shift of the mean that follows from those.
        to_inputs = sparse.vstack([sparse.eye_array(m)] * problem.size)
        influence = backend.to_host(shared.influence(softmin, eps)).ravel()
        scale = sparse.diags_array(1 / (diagonal + sent))
        system = sparse.block_array(
            [
                [scale @ (sparse.diags_array(diagonal) - links), scale @ coupled @ to_inputs],
                [-((shares * influence) @ to_inputs).T, sparse.eye_array(m)],
            ],
            format="csc",
        )
        factors = splu(
            system, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True}
        )
        shift = factors.solve(np.pad(scale @ demand, (0, m)))[: len(sent)]
        moved = softmin + eps * backend.asarray((shares.T @ shift).reshape(-1, m))
        return (
            iterate.plain + problem.target.update(moved, eps) - problem.target.update(softmin, eps)
        )
