"""Finds a good low-rank coupling: it grows the rank on a sample, then refines on all the points."""

import math
from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import KL, BuiltIn, Partial
from gpuot.solvers.lowrank.manifold import Factors, Manifold, Point
from gpuot.solvers.lowrank.objectives import Objective
from gpuot.solvers.lowrank.optimisers import Optimiser, Visit, conjugate_gradients

WINDOW = 4  # steps whose gain is the residual
GROWING_TOL, GROWING_STEPS, SAMPLE_TOL, SAMPLE_STEPS = 3e-3, 30, 1e-3, 100
SAMPLED, SAMPLED_PER_HUB, THINNING = 800, 40, 20  # points a side
WORTH_A_HUB = 3e-3  # of all that has been gained
LIGHTEST = 1e-100  # stands in for a weight of zero, so that such a point still picks its hub
HUBS_PER_SPLIT = 4  # that there must be, for each more split in one round
SPLIT_SOFTNESS, EXTENSION_SOFTNESS = 0.3, 0.3  # of the usual difference between two hubs' costs
USUAL_STEP = 10.0  # in the logarithm of a share


class Found(NamedTuple):
    """For the problem's own mass."""

    factors: Factors
    shares: tuple[Array, Array]  # each point's among the hubs, even if it has no mass
    potentials: tuple[Array, Array]
    value: float
    residual: float


@dataclass(frozen=True)
class Problem:
    """The weights are host vectors."""

    objective: Objective
    a: Array
    b: Array
    marginals: tuple[BuiltIn, BuiltIn]
    backend: Backend
    balance: float = 1e-10  # see `Manifold`

    @cached_property
    def mass(self) -> float:
        """The manifold's unit."""
        return float(self.a.sum() + self.b.sum()) / 2

    @cached_property
    def weights(self) -> Array:
        """The manifold's."""
        return self.backend.asarray(np.maximum(np.append(self.a, self.b) / self.mass, LIGHTEST))

    def manifold(self, rank: int, spread: float) -> Manifold:
        """`spread` is about how much a point's hubs differ in cost."""
        source, target = (
            max(spread / (spread + USUAL_STEP * side.rho), 1e-9) if isinstance(side, KL) else 0.0
            for side in self.marginals
        )
        staying = None
        if isinstance(partial := self.marginals[1], Partial):
            left = (
                max(float(side.sum()) - partial.mass, 0.0) / self.mass for side in (self.a, self.b)
            )
            from_a, from_b = (share * (share > 1e-12) for share in left)
            staying = (from_a, from_b) if from_a or from_b else None
        return Manifold(self.weights, len(self.a), rank, (source, target), staying, self.balance)

    def cost(self, Z: Array, rank: int) -> tuple[float, Array]:
        """The objective alone, for each unit of mass, and its gradient."""
        hubs, n = Z[:rank] if self.mass == 1 else self.mass * Z[:rank], len(self.a)
        value, by = self.objective(Factors(hubs[:, :n], hubs[:, n:], hubs.sum(axis=1) / 2))
        slopes = np.empty_like(Z)
        np.add(by.U, by.g[:, None] / 2, out=slopes[:rank, :n])
        np.add(by.V, by.g[:, None] / 2, out=slopes[:rank, n:])
        slopes[rank:] = 0
        return value / self.mass, slopes

    def __call__(self, Z: Array) -> tuple[float, Array]:
        """With the penalties."""
        manifold = self._shape
        value, slopes = self.cost(Z, len(Z) - (manifold.staying is not None))
        for marginal, (side, _, _) in zip(self.marginals, manifold.sides, strict=True):
            if isinstance(marginal, KL):
                totals, weights = Z[:, side].sum(axis=0), self.weights[side]
                value += float(marginal.penalty(totals[None], weights[None])[0])
                slopes[:, side] += marginal.rho * np.log(totals / weights)
        return value, slopes

    @cached_property
    def _shape(self) -> Manifold:
        return self.manifold(1, 1.0)

    def sample(self, size: int, random: np.random.Generator) -> tuple[Self, Array] | None:
        """About so many points of each side, drawn by weight; and their columns in a point."""
        drawn = []
        for weights in (self.a, self.b):
            order = random.permutation(len(weights))
            marks = (np.arange(size) + 0.5) / size * weights.sum()
            points, counts = np.unique(
                order[np.searchsorted(np.cumsum(weights[order]), marks)], return_counts=True
            )
            kept = np.arange(len(weights)), weights
            drawn.append((points, counts / size * weights.sum()) if len(weights) > size else kept)
        (rows, a), (columns, b) = drawn
        objective = self.objective.part(rows, columns)
        if objective is None:
            return None
        return replace(self, objective=objective, a=a, b=b, balance=1e-6), np.append(
            rows, len(self.a) + columns
        )


@dataclass(frozen=True)
class Search:
    """With `automatic`, the rank is only a budget."""

    rank: int
    automatic: bool
    optimiser: Optimiser
    starts: int
    random: np.random.Generator

    def solve(self, problem: Problem, tol: float, monitor: Monitor) -> Found:
        """The residual is what the last few steps gained, over all that was gained."""
        visit, residual = self._refined(problem, tol, monitor)
        point, n, rank = visit.point, len(problem.a), visit.point.manifold.rank
        _, potentials, prices = point.split(problem(point.Z)[1], np.floor(point.manifold.stiffness))
        f, g = potentials[:n], potentials[n:]
        if point.manifold.staying is not None:  # the sources' is zero where mass stays
            level = prices[-1] if point.manifold.staying[0] else -f.max()
            f, g = f + level, g - level
        f, g = (
            -side.rho * np.log(point.totals[at] / problem.weights[at])
            if isinstance(side, KL)
            else own
            for side, own, (at, _, _) in zip(
                problem.marginals, (f, g), point.manifold.sides, strict=True
            )
        )
        shares = point.Z[:rank] / point.Z[:rank].sum(axis=0)
        factors = point.manifold.factors(point.Z * (problem.mass * (problem.weights > LIGHTEST)))
        return Found(
            factors, (shares[:, :n], shares[:, n:]), (f, g), visit.value * problem.mass, residual
        )

    def _refined(self, problem: Problem, tol: float, monitor: Monitor) -> tuple[Visit, float]:
        independent, spread = self._independent(problem)
        size, fewest = (
            max(len(problem.a), len(problem.b)),
            max(SAMPLED, SAMPLED_PER_HUB * self.rank),
        )
        sampled = (
            problem.sample(max(size // THINNING, fewest), self.random)
            if size > 1.5 * fewest
            else None
        )

        def start() -> Visit:
            if sampled is not None:
                coarse, _ = self._refined(sampled[0], max(tol, SAMPLE_TOL), Monitor(SAMPLE_STEPS))
                if extended := _extended(problem, coarse.point, sampled[1], spread):
                    return extended
            grown = (self._grown(problem, independent, spread) for _ in range(self.starts))
            return min(grown, key=lambda each: each.value)

        # Only the descent holds the start, so its large arrays go after one step.
        return _descend(problem, start(), self.optimiser, independent.value, tol, monitor)

    def _independent(self, problem: Problem) -> tuple[Visit, float]:
        """The best coupling of rank one, and how much the cost varies."""
        n = len(problem.a)
        halves = self._noise(problem, 2) > 0
        halves[1] = ~halves[0]
        weights = problem.weights
        slopes = problem.cost(weights * (halves + 1e-3), 2)[1]
        spread = (
            sum(_deviation(slopes[0, side], weights[side]) for side in (slice(n), slice(n, None)))
            or 1.0
        )
        manifold = problem.manifold(1, spread)
        point = manifold.nearest(
            np.ones_like(weights, shape=(len(manifold.sides[0][1]), len(weights))), weights
        )
        if point is None:
            raise ValueError("the masses are too unlike for a low-rank coupling: rescale a or b")
        return Visit.at(point, problem), spread

    def _noise(self, problem: Problem, rows: int) -> Array:
        return problem.backend.asarray(self.random.standard_normal((rows, len(problem.weights))))

    def _grown(self, problem: Problem, independent: Visit, spread: float) -> Visit:
        visit = Visit.at(independent.point, problem)
        if visit.point.manifold.staying or any(visit.point.manifold.softness):
            visit = _descend(
                problem,
                visit,
                conjugate_gradients,
                independent.value,
                GROWING_TOL,
                Monitor(GROWING_STEPS),
            )[0]
        while (rank := visit.point.manifold.rank) < self.rank:
            count = min(self.rank - rank, 1 + rank // HUBS_PER_SPLIT)
            split = Visit.at(self._split(problem, visit.point, count, spread), problem)
            split, _ = _descend(
                problem,
                split,
                conjugate_gradients,
                independent.value,
                GROWING_TOL,
                Monitor(GROWING_STEPS),
            )
            gain, gained = visit.value - split.value, independent.value - split.value
            if self.automatic and not gain > count * WORTH_A_HUB * gained + 1e-12 * abs(
                visit.value
            ):
                break
            visit = split
        return visit

    def _split(self, problem: Problem, point: Point, count: int, spread: float) -> Point:
        """Try halving every hub, with each side answering the other. Keep the best few splits."""
        rank, n = point.manifold.rank, len(problem.a)
        # A soft marginal may have given up points that one more hub could serve.
        totals = problem.weights
        hubs, rest = point.Z[:rank] * (totals / point.totals), point.Z[rank:]
        odds = self._noise(problem, rank)
        for side in (slice(n, None), slice(n)) * 4:
            share = 1 / (1 + np.exp(-odds))
            slopes = problem.cost(np.concatenate([hubs * share, hubs * (1 - share)]), 2 * rank)[1]
            scores, masses = (slopes[rank:] - slopes[:rank])[:, side], hubs[:, side]
            masses = masses / masses.sum(axis=1, keepdims=True)
            scores = scores - (masses * scores).sum(axis=1, keepdims=True)
            sizes = (masses * np.abs(scores)).sum(axis=1, keepdims=True)
            odds[:, side] = np.clip(scores / (SPLIT_SOFTNESS * sizes + 1e-12 * spread), -4, 4)
        # A half takes as much of one side as of the other, so that its value means something.
        share = 1 / (1 + np.exp(-odds))
        halves = [_evened(hubs * part, n) for part in (share, 1 - share)]
        values = [
            problem.cost(
                np.concatenate(
                    [hubs[:k], hubs[k + 1 :], halves[0][k : k + 1], halves[1][k : k + 1]]
                ),
                rank + 1,
            )[0]
            for k in range(rank if count < rank else 0)
        ]
        chosen = np.argsort(values or [0] * rank, kind="stable")[:count]
        # A little of every hub goes to every point, so that all can still move.
        hubs = hubs + 1e-3 * hubs.sum(axis=1, keepdims=True) * totals / totals.sum()
        rest = rest + 1e-3 * totals
        manifold = problem.manifold(rank + count, spread)
        for sharpness in (1.0, 0.0):
            share, kept = 1 / (1 + np.exp(-sharpness * odds[chosen])), hubs.copy()
            kept[chosen] *= share
            if split := manifold.nearest(
                np.concatenate([kept, hubs[chosen] * (1 - share), rest]), totals
            ):
                return split
        raise ValueError("the weights are too uneven for a low-rank coupling in float64")


def _evened(hubs: Array, n: int) -> Array:
    sent, received = hubs[:, :n].sum(axis=1, keepdims=True), hubs[:, n:].sum(axis=1, keepdims=True)
    mean = (sent + received) / 2
    return np.concatenate([hubs[:, :n] * (mean / sent), hubs[:, n:] * (mean / received)], axis=1)


def _deviation(values: Array, weights: Array) -> float:
    shares = weights / weights.sum()
    return float(shares @ np.abs(values - shares @ values))


def _extended(problem: Problem, coarse: Point, columns: Array, spread: float) -> Visit | None:
    """Every point leans to the hubs that the sample makes cheapest for it."""
    rank, weights = coarse.manifold.rank, problem.weights
    manifold, Z = (
        problem.manifold(rank, spread),
        np.zeros((len(coarse.Z), len(weights)), like=weights),
    )
    Z[:, columns] = coarse.Z
    slopes = problem.cost(Z, rank)[1]
    del Z
    _, _, prices = coarse.split(slopes[:, columns], np.ones_like(coarse.totals))
    totals = weights.copy()
    for side, signs, _ in manifold.sides:
        slopes[:, side] -= (signs * prices)[:, None]
    best = np.sort(slopes[:, columns], axis=0)
    heat = (
        EXTENSION_SOFTNESS
        * float(coarse.totals @ (best[min(1, len(best) - 1)] - best[0]) / coarse.totals.sum())
        + 1e-9 * spread
    )
    for marginal, (side, _, _), (own, _, _) in zip(
        problem.marginals, manifold.sides, coarse.manifold.sides, strict=True
    ):
        if isinstance(marginal, KL):
            least = slopes[:, side].min(axis=0)
            totals[side] *= np.exp(np.maximum((least.min() - least) / marginal.rho, -30))
            totals[side] *= coarse.totals[own].sum() / totals[side].sum()
    slopes -= slopes.min(axis=0)
    slopes /= -heat
    point = manifold.nearest(np.exp(np.maximum(slopes, -60.0, out=slopes), out=slopes), totals)
    return Visit.at(point, problem) if point else None


def _descend(
    problem: Problem,
    visit: Visit,
    optimiser: Optimiser,
    reference: float,
    tol: float,
    monitor: Monitor,
) -> tuple[Visit, float]:
    values, residual = deque([visit.value], WINDOW + 1), math.inf
    for visit in optimiser(visit, problem):  # noqa: B020
        values.append(visit.value)
        residual = (values[0] - visit.value) / max(
            reference - visit.value, 1e-12 * abs(reference), 1e-300
        )
        monitor.record(0.0, residual)
        if monitor.left <= 0 or (residual <= tol and len(values) > WINDOW):
            return visit, residual if len(values) > WINDOW else math.inf
    return visit, 0.0
