"""Benamou and Brenier's problem on a grid: the path of least kinetic energy between two densities.

Masses lie in the cells of each frame, and fluxes on the faces between two frames. A flux `m` costs
`m^2 / rho`, where `rho` is the mean of the four masses round it. The unit of length is the typical
distance moved. The unit of mass is that of a typical cell, which sets the splitting's step.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.backends.staggered import Staggered
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.transfer import GridTransfer
from gpuot.solvers.driver import Monitor
from gpuot.solvers.flows.mesh import Mesh, precision_for

COARSEST_CELLS, FEWEST_STEPS, COARSE_ITERATIONS = 12, 8, 600
FIRST_CHECK, LONGEST_CHECK = 10, 50
STEP_CHANGE, ADAPTING_ITERATIONS = 1.5, 2000


class Path(NamedTuple):
    """For a total mass of one. The velocity is the slope of the potential."""

    masses: Array  # (steps + 1, cells)
    potential: Array  # (steps, cells)
    value: float
    continuity: float  # its error in the norm of H^-1, over that of the masses
    slackness: float  # the error of the Hamilton-Jacobi equation, over the value

    @property
    def residual(self) -> float:
        """The worse of the two optimality conditions."""
        return max(self.continuity, self.slackness)


@dataclass(frozen=True)
class Journey:
    """`a`, `b` and `caps` are host vectors. The first two have mass one."""

    lattice: Lattice
    steps: int
    a: Array
    b: Array
    caps: Array
    walls: Array | None
    backend: Backend

    def mesh(self, length: float = 1.0) -> Mesh:
        """With this as the unit of length."""
        lattice = replace(self.lattice, spacing=tuple(h / length for h in self.lattice.spacing))
        return Mesh(lattice, self.steps, self.backend, self.walls)

    def cut_off(self) -> float:
        """The mass that walls keep from its targets."""
        from scipy.ndimage import label

        if self.walls is None:
            return 0.0
        return float(np.abs(np.bincount(label(~self.walls)[0].ravel(), self.a - self.b)).sum()) / 2

    def finish(self, path: Path) -> tuple[Array, Array]:
        """The frames, each with all the mass and under the caps, and the momenta."""
        mesh, masses, caps = self.mesh(), path.masses, self.backend.asarray(self.caps)
        if self.walls is not None:
            masses *= self.backend.asarray(~self.walls.ravel())
        for frame in masses[1:-1]:
            for _ in range(50):  # what a cap cuts off goes to the other cells
                np.minimum(frame, caps, out=frame)
                missing, growing = 1 - float(frame.sum()), frame * (frame < caps)
                if abs(missing) < 1e-14:
                    break
                shares = (
                    frame if missing < 0 else growing if growing.any() else caps.clip(max=1) - frame
                )
                frame += shares * (missing / shares.sum())
        momenta = np.zeros((*path.potential.shape, len(self.lattice.shape)), like=masses)
        for axis, stride in mesh.axes:
            momenta[:, :-stride, axis] = flux(
                masses, mesh.slope(path.potential, axis, stride), stride
            )
        return masses, momenta.reshape(self.steps, *self.lattice.shape, -1)

    def coarser(self) -> Self | None:
        """Unless it would be tiny, or its thicker walls would close a way."""
        from scipy.ndimage import distance_transform_edt

        lattice = self.lattice.coarser()
        if lattice is None or max(lattice.shape) < COARSEST_CELLS:
            return None
        restrict = GridTransfer(self.lattice, lattice, load_backend("numpy")).restrict
        a, b, caps = restrict(np.stack([self.a, self.b, np.minimum(self.caps, 2.0)]))
        walls = None
        if self.walls is not None:
            blocked = restrict(1.0 * self.walls.reshape(1, -1)).reshape(lattice.shape)
            walls = blocked > 0.3 * self.lattice.size / lattice.size
            if walls.all():
                return None
            _, nearest = distance_transform_edt(walls, return_indices=True)
            places = np.ravel_multi_index(tuple(nearest), lattice.shape).ravel()
            a, b, caps = (np.bincount(places, each, lattice.size) for each in (a, b, caps))
        steps = min(self.steps, max(-(-self.steps // 2), FEWEST_STEPS))
        coarse = replace(self, lattice=lattice, steps=steps, a=a, b=b, caps=caps, walls=walls)
        return coarse if coarse.cut_off() < 1e-9 else None


def solve_journey(journey: Journey, tol: float, monitor: Monitor) -> Path:
    """Coarse to fine."""
    backend, path = journey.backend, _start(journey, tol)
    caps = backend.asarray(journey.caps)
    if not path.value:
        return path
    length, typical = math.sqrt(path.value), float(np.square(path.masses).sum()) / len(path.masses)
    mesh, count = journey.mesh(length), FIRST_CHECK
    # The potential is as large as the box is wide, and its rise in one step must keep some digits.
    width = max(np.multiply(mesh.lattice.shape, mesh.lattice.spacing))
    precision = precision_for(tol / max(1.0, width * journey.steps / 500))
    state = mesh.state(path.potential / length**2, path.masses / typical, caps / typical, precision)
    while True:
        count = min(count, monitor.left)
        del path
        potential = mesh.iterate(state, count).astype(np.float64)
        masses = state.pressure.astype(np.float64) * typical
        masses[0], masses[-1] = map(backend.asarray, (journey.a, journey.b))
        path = _assess(mesh, masses, potential, state.pressure[1:-1] >= state.caps)
        for _ in range(count):
            monitor.record(0.0, path.residual)
        if path.residual <= tol or monitor.left <= 0:
            potential *= length**2
            return path._replace(value=path.value * length**2)
        count = min(max(monitor.used // 4, FIRST_CHECK), LONGEST_CHECK)
        # A longer step trades the error of the one condition for that of the other.
        balance = path.slackness / max(path.continuity, 1e-300)
        if not 1 / 3 < balance < 3 and monitor.used < ADAPTING_ITERATIONS:
            change = STEP_CHANGE if balance > 1 else 1 / STEP_CHANGE
            typical *= change
            _rescale(mesh, state, change)


def _rescale(mesh: Mesh, state: Staggered, change: float) -> None:
    """Count mass in a unit that is so much larger, and keep the projections as they are."""
    pressure = state.pressure / change
    ratio = (1 + pressure) / (1 + state.pressure) - 1
    for copy, (axis, stride, behind, _) in enumerate(mesh.backend.to_host(state.copies).tolist()):
        state.slopes[:, copy] *= 1 + ratio * (np.roll(state.faces[axis], behind * stride) > 0)
    state.rises[:] += pressure - state.pressure
    state.pressure[:], state.caps[:] = pressure, state.caps / change


def _start(journey: Journey, tol: float) -> Path:
    backend, coarse = journey.backend, journey.coarser()
    a, b = map(backend.asarray, (journey.a, journey.b))
    times = np.arange(journey.steps + 1, like=a)[:, None] / journey.steps
    # Too small a move would not show on the coarse grid, but a cross-fade is then nearly right.
    gains = (b - a) * (np.abs(journey.a - journey.b).sum() > 1e-14)
    differences = Mesh(journey.lattice, 0, backend).poisson(gains[None].copy())
    linearised = float((differences * gains).sum() / (np.square(a + b).sum() / 4))
    solved = None
    if coarse is not None:
        solved = solve_journey(coarse, max(tol, 1e-3), Monitor(COARSE_ITERATIONS))
    if coarse is None or solved is None or not solved.value > linearised / 4 > 0:
        potential = np.zeros((journey.steps, len(a)), like=a)
        return Path((1 - times) * a + times * b, potential, linearised, 0.0, 0.0)
    transfer = GridTransfer(journey.lattice, coarse.lattice, backend)
    masses = transfer.prolong(_at(solved.masses, times[:, 0] * coarse.steps))
    masses /= masses.sum(axis=1, keepdims=True)
    masses[0], masses[-1] = a, b
    between = (times[1:, 0] + times[:-1, 0]) / 2 * coarse.steps - 0.5
    return solved._replace(
        masses=masses, potential=transfer.prolong(_at(solved.potential, between), smooth=True)
    )


def _at(frames: Array, places: Array) -> Array:
    """Linear in time, also a little past the ends."""
    before = np.clip(np.floor(places), 0, max(len(frames) - 2, 0)).astype(np.int64)
    shares, after = (places - before)[:, None], np.minimum(before + 1, len(frames) - 1)
    return (1 - shares) * frames[before] + shares * frames[after]


def flux(masses: Array, slope: Array, stride: int) -> Array:
    """Through the faces along one axis."""
    between = masses[1:] + masses[:-1]
    carried = between[:, stride:] + between[:, :-stride]
    carried *= slope
    carried /= 4
    return carried


def _assess(mesh: Mesh, masses: Array, potential: Array, full: Array) -> Path:
    """The optimality conditions, in float64, from nothing but the masses and the potential."""
    leak, speeds = mesh.steps * np.diff(masses, axis=0), np.zeros_like(potential)
    for axis, stride in mesh.axes:
        slope = mesh.slope(potential, axis, stride)
        mesh.drain(leak, flux(masses, slope, stride), axis, stride)
        np.square(slope, out=slope)
        speeds[:, stride:] += slope
        speeds[:, :-stride] += slope
    energy = float(np.vdot(masses[1:], speeds) + np.vdot(masses[:-1], speeds)) / (4 * mesh.steps)
    work = float(np.vdot(potential, leak)) / mesh.steps
    excess = mesh.steps * np.diff(potential, axis=0) + (speeds[1:] + speeds[:-1]) / 8
    del speeds, slope
    excess = np.abs(np.where(full, np.minimum(excess, 0), excess))  # a full cell may push back
    slackness = 2 * float(np.vdot(masses[1:-1], excess)) / mesh.steps / max(energy, 1e-300)
    leak = leak.astype(np.float32)  # it is small, so this loses nothing
    continuity = np.vdot(mesh.poisson(leak.copy()), leak) / np.vdot(masses, masses)
    # This is the Lagrangian, whose error is of second order in the two residuals.
    return Path(
        masses, potential, max(energy + 2 * work, 0.0), math.sqrt(abs(float(continuity))), slackness
    )
