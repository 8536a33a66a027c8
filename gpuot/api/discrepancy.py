"""The maximum mean discrepancy and its gradients, in memory linear in the points."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from gpuot.api.clouds import Cloud, Clouds
from gpuot.api.inputs import as_weights, batch_size, positive
from gpuot.api.options import read_options
from gpuot.backends.costs import Array, Points
from gpuot.geometry.base import Block
from gpuot.geometry.cloud import CloudGeometry
from gpuot.solvers.derivatives import pull

type Kernel = Literal["gaussian", "energy"]


@dataclass(frozen=True)
class _Witness:
    """The kernel's sum over a measure, at some points; and its slope there, if asked for."""

    values: Array
    slopes: Array | None


class Discrepancy:
    """MMD squared. `moving` lists the points whose gradients will be asked for."""

    def __init__(
        self,
        X_a: Any,
        X_b: Any,
        a: Any,
        b: Any,
        kernel: Kernel,
        sigma: float | None,
        backend: str | None,
        moving: tuple[str, ...] = (),
    ) -> None:
        if kernel not in ("gaussian", "energy"):
            raise ValueError(f"kernel must be 'gaussian' or 'energy', not {kernel!r}")
        if (sigma is None) != (kernel == "energy"):
            raise ValueError("the Gaussian kernel needs sigma, and the energy kernel takes none")
        settings = self._settings = read_options({"backend": backend}, X_a, X_b, a, b)
        self._eps = None if sigma is None else 2 * positive(sigma, "sigma") ** 2
        with settings.backend.running():
            sides = self._sides = (
                Cloud.read(X_a, "X_a", settings.backend),
                Cloud.read(X_b, "X_b", settings.backend),
            )
            clouds = Clouds(
                *sides,
                "sqeuclidean" if self._eps else "euclidean",
                settings.backend,
                settings.placement,
            )
            given = [
                as_weights(w, name, each.points.shape[1], f"{each.name} has shape {each.shape}")
                for w, name, each in zip((a, b), "ab", sides, strict=True)
            ]
            batch = self._batch = batch_size(
                X=clouds.read().batch, a=given[0].batch, b=given[1].batch
            )
            a, b = self._weights = [
                settings.backend.asarray(each.repeated(batch or 1)) for each in given
            ]
            if self._eps is None and not np.allclose(
                a.sum(axis=1), b.sum(axis=1), rtol=max(each.rounding for each in given), atol=0
            ):
                raise ValueError("the energy kernel needs a and b of one mass: normalize them")
            cost, wanted = clouds.points(), ["X_a" in moving, "X_b" in moving]
            self._own = [
                self._witness(replace(cost, y=cost.x), a, wanted[0]),
                self._witness(replace(cost, x=cost.y), b, wanted[1]),
            ]
            self._across = [self._witness(cost, b, wanted[0])]
            self._cost, self._moving_b = cost, wanted[1]
            terms = (a * self._own[0].values).sum(axis=1), (b * self._own[1].values).sum(axis=1)
            value = np.maximum(sum(terms) - 2 * (a * self._across[0].values).sum(axis=1), 0.0)
        self.value = self._delivered(value) if batch else float(value[0])

    def _delivered(self, array: Array) -> Array:
        return self._settings.placement.deliver(
            array if self._batch else array[0], self._settings.backend
        )

    def _witness(self, cost: Points, weights: Array, sloped: bool) -> _Witness:
        geometry, x, y = (
            CloudGeometry(cost, self._settings.backend),
            cost.x - cost.centre,
            cost.y - cost.centre,
        )
        if self._eps:
            sorted_ = geometry.for_products(np.ones_like(x[:, :, 0]), np.ones_like(weights))
            softmin, means = sorted_.average(
                self._eps * np.log(weights), y[:, :, : y.shape[2] * sloped], self._eps
            )
            values = np.exp(softmin / -self._eps)
            return _Witness(
                values, 2 / self._eps * values[:, :, None] * (means - x) if sloped else None
            )
        if (sums := self._settings.backend.distance_sums(cost, weights)) is not None:
            return _Witness(-sums[:, :, -1], -sums[:, :, :-1])
        values = np.empty((len(weights), x.shape[1]), like=x)
        slopes = np.empty((*values.shape, x.shape[2]), like=x)

        def add(block: Block) -> None:
            values[:, block.rows] = -(block.costs @ weights[:, :, None])[:, :, 0]
            if sloped:
                slopes[:, block.rows] = -pull(block, weights[:, None], x, y, cost)

        geometry.visit(add)
        return _Witness(values, slopes if sloped else None)

    def gradient(self, name: str) -> Array:
        """In `"a"`, `"b"`, or one of `moving`."""
        side = int(name in ("b", "X_b"))
        with self._settings.backend.running():
            if side == len(self._across):
                self._across.append(self._witness(self._cost.T, self._weights[0], self._moving_b))
            own, across = self._own[side], self._across[side]
            if own.slopes is None or across.slopes is None or name in ("a", "b"):
                return self._delivered(2 * (own.values - across.values))
            slopes = 2 * self._weights[side][:, :, None] * (own.slopes - across.slopes)
        return self._delivered(slopes[..., 0] if len(self._sides[side].shape) == 1 else slopes)
