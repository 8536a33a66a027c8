"""Transport as a PyTorch loss. Tensors are read where they lie, on the CPU or on a GPU.

Gradients come from the potentials and the plan, so no iteration is stored. With a batch axis, a
loss has one value for each problem. Other keywords go to the solve function of the same inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gpuot.api.clouds import Metric
from gpuot.api.discrepancy import Discrepancy, Kernel
from gpuot.api.posing import Reg
from gpuot.api.solve import solve, solve_grid, solve_sample

NEARLY_ONE_MASS = 1e-3


def _view(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    tensor = tensor.detach() if tensor.element_size() >= 4 else tensor.detach().float()
    return tensor if tensor.is_cuda else tensor.numpy()


def _like(array: Any, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.is_floating_point() else torch.float64
    return torch.as_tensor(array, dtype=dtype, device=tensor.device)


class _Value(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, solver: Callable[..., Any], names: tuple[str, ...], *tensors: Any
    ) -> Tensor:
        ctx.result, ctx.names = solver(**dict(zip(names, map(_view, tensors), strict=True))), names
        ctx.save_for_backward(*tensors)
        return _like(ctx.result.value, tensors[0])

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def gradient(name: str, tensor: Tensor) -> Tensor:
            slopes = _like(ctx.result.gradient(name), tensor)
            scales = upstream.reshape(upstream.shape + (1,) * (slopes.ndim - upstream.ndim))
            return (slopes * scales).sum_to_size(tensor.shape)

        inputs = zip(ctx.names, ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *(gradient(name, tensor) if needed else None for name, tensor, needed in inputs),
        )


def _value(solver: Callable[..., Any], **tensors: Tensor | None) -> Tensor:
    return _Value.apply(solver, tuple(tensors), *tensors.values())


def _of_one_mass(
    a: Tensor | None, b: Tensor | None, options: dict[str, Any], axes: int = 1
) -> dict[str, Any]:
    """Weights that are learnt may stray a little in total. Scaling them is part of the graph."""
    sides = {"a": a, "b": b}
    if any(options.get(name) for name in ("unbalanced", "mass", "marginals", "normalize")):
        return sides
    for name, own, other in [("b", b, a), ("a", a, b)]:
        if own is not None and any(each is not None and each.requires_grad for each in (a, b)):
            total = partial(torch.sum, dim=tuple(range(-axes, 0)), keepdim=True)
            ratio = (1.0 if other is None else total(other)) / total(own)
            return (
                sides | {name: own * ratio}
                if bool(((ratio - 1).abs() < NEARLY_ONE_MASS).all())
                else sides
            )
    return sides


def sample_loss(
    x: Tensor,
    y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    metric: Metric = "sqeuclidean",
    reg: Reg = None,
    **options: Any,
) -> Tensor:
    """The `value` of `solve_sample`."""
    return _value(
        partial(solve_sample, metric=metric, reg=reg, **options),
        X_a=x,
        X_b=y,
        **_of_one_mass(a, b, options),
    )


def grid_loss(
    a: Tensor, b: Tensor, metric: Any = "sqeuclidean", reg: Reg = None, **options: Any
) -> Tensor:
    """The `value` of `solve_grid`."""
    axes = max(a.ndim, b.ndim) - bool(options.get("batch"))
    return _value(
        partial(solve_grid, metric=metric, reg=reg, **options), **_of_one_mass(a, b, options, axes)
    )


def cost_loss(
    M: Tensor, a: Tensor | None = None, b: Tensor | None = None, reg: Reg = None, **options: Any
) -> Tensor:
    """The `value` of `solve`."""
    return _value(partial(solve, reg=reg, **options), M=M, **_of_one_mass(a, b, options))


def mmd_loss(
    x: Tensor,
    y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    kernel: Kernel = "energy",
    *,
    sigma: float | None = None,
) -> Tensor:
    """`gpuot.divergences.mmd`."""
    moving = tuple(
        name
        for name, each in (("X_a", x), ("X_b", y))
        if each.requires_grad and torch.is_grad_enabled()
    )
    solver = partial(Discrepancy, kernel=kernel, sigma=sigma, backend=None, moving=moving)
    return _value(solver, X_a=x, X_b=y, **_of_one_mass(a, b, {"unbalanced": kernel != "energy"}))


class _Plan(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, solver: Callable[..., Any], *tensors: Any) -> Tensor:
        ctx.result = solver(*map(_view, tensors))
        ctx.save_for_backward(*tensors)
        return _like(ctx.result.plan, tensors[0])

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(
            ctx.result.plan_gradient(_view(upstream)),
            ctx.saved_tensors,
            ctx.needs_input_grad[1:],
            strict=True,
        )
        return None, *(
            _like(slopes, tensor).sum_to_size(tensor.shape) if needed else None
            for slopes, tensor, needed in inputs
        )


def plan(
    M: Tensor, a: Tensor | None = None, b: Tensor | None = None, reg: Reg = "auto", **options: Any
) -> Tensor:
    """The entropic `plan` of `solve`, differentiated implicitly. `"auto"` counts as a constant."""
    return _Plan.apply(partial(solve, reg=reg, **options), M, *_of_one_mass(a, b, options).values())


def from_geomloss(blur: float = 0.05, reach: float | None = None, p: int = 2) -> dict[str, Any]:
    """The options for `sample_loss` under which its value is `p` times GeomLoss's."""
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p!r}")
    return {
        "metric": float(p),
        "reg": p * blur**p,
        "unbalanced": None if reach is None else p * reach**p,
    }


class SamplesLoss(torch.nn.Module):  # type: ignore[misc]
    """GeomLoss's class of this name, with its conventions. Call it with `(x, y)` or `(a, x, b, y)`.

    A Sinkhorn solve starts from the last call's potentials, if the targets have hardly moved.
    """

    def __init__(
        self,
        loss: Literal["sinkhorn", "gaussian", "energy"] = "sinkhorn",
        p: int = 2,
        blur: float = 0.05,
        reach: float | None = None,
        debias: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if loss not in ("sinkhorn", "gaussian", "energy"):
            raise ValueError(f"loss must be 'sinkhorn', 'gaussian' or 'energy', not {loss!r}")
        if loss != "sinkhorn" and (options or reach is not None):
            raise ValueError(f"loss={loss!r} takes no reach and no options of a solve")
        if "scaling" in options:
            raise ValueError(
                "scaling has no meaning here, since a solve stops at tol: leave it out"
            )
        self.loss, self.p, self.blur = loss, p, blur
        self.options: dict[str, Any] = from_geomloss(blur, reach, p) | {"debias": debias} | options
        self._last: tuple[Tensor, Any] | None = None

    def forward(self, *tensors: Tensor) -> Tensor:
        """The loss."""
        if len(tensors) not in (2, 4):
            raise TypeError("call the loss with (x, y), or with (a, x, b, y)")
        a, x, b, y = tensors if len(tensors) == 4 else (None, tensors[0], None, tensors[1])
        if self.loss != "sinkhorn":
            return (
                mmd_loss(
                    x, y, a, b, self.loss, sigma=self.blur if self.loss == "gaussian" else None
                )
                / 2
            )

        def solver(**arrays: Any) -> Any:
            result = solve_sample(**arrays, **self.options, potentials_init=self._start(x, y))
            self._last = y.detach().clone(), result.potential_b
            return result

        return _value(solver, X_a=x, X_b=y, **_of_one_mass(a, b, self.options)) / self.p

    def _start(self, x: Tensor, y: Tensor) -> tuple[Any, Any] | None:
        if self._last is None:
            return None
        last, g = self._last
        same = (last.shape, last.device, g.shape[:-1]) == (y.shape, y.device, x.shape[:-2])
        return (
            (np.zeros(x.shape[-2] if x.ndim > 1 else len(x)), g)
            if same and (last - y).abs().max() < self.blur
            else None
        )
