"""What every solver needs settled first: the batch, the masses, the tolerance and the start."""

from typing import Literal, NamedTuple

import numpy as np

from gpuot.api.feasibility import settle_masses
from gpuot.api.inputs import Weights, as_finite, batch_size
from gpuot.api.matrices import Given
from gpuot.api.memory import require
from gpuot.api.options import Settings
from gpuot.api.placement import on_host
from gpuot.api.result import Context
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.solvers.entropic.marginals import Marginal

type Reg = float | Literal["auto"] | None


BYTES_PER_POINT = 120  # the least that any solver takes


class Call(NamedTuple):
    """A call's checked arguments."""

    cost: Given
    weights: tuple[Weights, Weights]
    space: Space
    settings: Settings


class Posed(NamedTuple):
    """(problems, points) weights of matching mass, and a guess of the column potential."""

    a: Array
    b: Array
    marginals: tuple[Marginal, Marginal]
    g: Array | None
    context: Context

    @property
    def aim(self) -> float:
        """What the solver may use of the tolerance."""
        return self.context.tol - self.context.mass_mismatch


def pose(call: Call, *, host: bool = False, default_tol: float | None = None) -> Posed:
    """The arrays are the backend's; or with `host` NumPy's, and not to be written to."""
    cost, (given_a, given_b), space, settings = call
    batch = batch_size(**{"the cost": cost.batch}, a=given_a.batch, b=given_b.batch)
    points = (batch or 1) * (given_a.array.shape[-1] + given_b.array.shape[-1])
    way_out = "split the batch, use fewer points or cells, or see gpuot.distributed"
    require(BYTES_PER_POINT * points, f"a solve on {points:,} points", way_out, settings.backend)
    place = on_host if host else settings.backend.asarray
    a, b = (place(given.repeated(batch or 1, shared=host)) for given in call.weights)
    marginals, ratio, mismatch = settings.marginals, None, 0.0
    tol = (
        settings.tol
        or default_tol
        or (1e-4 if cost.single and given_a.single and given_b.single else 1e-6)
    )
    if not (given_a.uniform and given_b.uniform and settings.balanced):
        marginals, ratio = settle_masses(marginals, a, b, max(given_a.rounding, given_b.rounding))
    if ratio is not None:
        b, mismatch = b * ratio[:, None], float(np.abs(ratio - 1).max())
        # It counts as error, unless no plan could then meet the tolerance.
        mismatch *= mismatch < 0.9 * tol
    g = None
    if settings.potentials_init is not None:
        # The rows answer the column potential at once, so theirs is only checked.
        _, g = (_potential(call, side, weights.shape) for side, weights in enumerate((a, b)))
        g = np.zeros_like(b, order="C") + place(g)
    context = Context(
        settings, tol, batch is not None, ratio, mismatch, space, cost.loan, call.weights
    )
    return Posed(a, b, marginals, g, context)


def _potential(call: Call, side: int, weights: tuple[int, ...]) -> Array:
    name, (problems, size) = f"potentials_init[{side}]", weights
    potential = as_finite((call.settings.potentials_init or ())[side], name)
    shape = call.space.shape(size)
    if potential.shape not in ((problems, *shape), shape):
        wanted = (problems, *shape) if problems > 1 else shape
        raise ValueError(f"{name} has shape {potential.shape}, but its weights have shape {wanted}")
    return potential.reshape(-1, size)
