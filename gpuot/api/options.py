"""The options that the solve functions share. Each is honoured or refused, never ignored."""

import difflib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.inputs import count, positive
from gpuot.api.placement import Placement
from gpuot.backends import NAMES, load_backend
from gpuot.backends.protocol import Backend
from gpuot.solvers.driver import Step
from gpuot.solvers.entropic.marginals import KL, TV, AtMost, Exact, Marginal, Partial

EXACT_METHODS = ("simplex", "hungarian", "auction")
METHODS = ("sinkhorn", "proximal", *EXACT_METHODS)
FLOW_METHODS = ("beckmann", "back_and_forth")
GRID_METHODS = (*METHODS, "fft", *FLOW_METHODS)
DEFAULT_MAX_ITER = 10_000

type Seed = int | np.random.Generator | np.random.RandomState | None


class Options(TypedDict, total=False):
    """The keyword options that the solve functions share."""

    unbalanced: float | tuple[float, float] | None
    unbalanced_type: Literal["KL", "TV"]
    mass: float | None
    marginals: tuple[Marginal | None, Marginal | None] | None
    tol: float | None
    method: str | None
    backend: str | None
    max_iter: int | None
    potentials_init: tuple[ArrayLike, ArrayLike] | None
    progress: bool | Callable[[Step], object] | None
    random_state: Seed
    checkpoint: str | os.PathLike[str] | None


_KNOWN = Options.__optional_keys__


@dataclass(frozen=True)
class Settings:
    """`Options`, checked and with their defaults."""

    marginals: tuple[Marginal, Marginal]
    tol: float | None
    method: str | None
    backend: Backend
    placement: Placement
    max_iter: int
    potentials_init: tuple[Any, Any] | None
    progress: bool | Callable[[Step], object]
    random_state: Seed
    checkpoint: str | os.PathLike[str] | None

    @property
    def balanced(self) -> bool:
        """Whether both marginals are exact."""
        return all(isinstance(side, Exact) for side in self.marginals)


def read_options(
    options: Options, *arrays: Any, methods: tuple[str, ...] = METHODS, resumable: bool = False
) -> Settings:
    """Check the options. Where the call's arrays live sets the default backend."""
    for name in options.keys() - _KNOWN:
        close = difflib.get_close_matches(name, _KNOWN, 1)
        hint = (
            f"did you mean {close[0]!r}?"
            if close
            else "the options are " + ", ".join(sorted(_KNOWN))
        )
        raise TypeError(f"unknown option {name!r}: {hint}")
    if not resumable:
        refuse(options, "this solve", "checkpoint")
    tol, max_iter = options.get("tol"), options.get("max_iter")
    progress, potentials = options.get("progress") or False, options.get("potentials_init")
    if not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress must be True, False or a function of one step, not {progress!r}")
    if (seed := options.get("random_state")) is not None:
        generator(seed)
    method = options.get("method")
    method = None if method is None else _choice(method, "method", methods)
    if method == "proximal" and options.get("marginals") is not None:
        raise ValueError("method='proximal' stops on bounds, which your own marginals do not have")
    placement, backend = Placement.of(*arrays), options.get("backend")
    if backend is None and placement.library is not None:
        backend = "cupy"
    return Settings(
        _marginals(options),
        None if tol is None else positive(tol, "tol"),
        method,
        load_backend(_choice(backend, "backend", NAMES)),
        placement,
        DEFAULT_MAX_ITER if max_iter is None else count(max_iter, "max_iter", 1),
        None if potentials is None else _pair(potentials, "potentials_init"),
        progress,
        seed,
        options.get("checkpoint"),
    )


def refuse(options: Options, call: str, *names: str) -> None:
    """For a call that has no use for some options."""
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"{call} cannot take {name}")


def generator(seed: Seed) -> np.random.Generator:
    """The random numbers of `random_state`. With none, they are the same on every run."""
    try:
        return np.random.default_rng(0 if seed is None else seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"random_state must be a seed or a generator: {error}") from None


def _choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if value is None:
        return choices[0]
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    try:
        source, target = value
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a pair: one for a and one for b") from None
    return source, target


def _marginals(options: Options) -> tuple[Marginal, Marginal]:
    given = [name for name in ("unbalanced", "mass", "marginals") if options.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each set the marginals: give only one of them")
    kind = _choice(options.get("unbalanced_type"), "unbalanced_type", ("KL", "TV"))
    if given == ["unbalanced"]:
        rho = options["unbalanced"]
        pair = _pair(rho, "unbalanced") if np.ndim(rho) else (rho, rho)  # type: ignore[arg-type]
        rhos = (positive(side, "unbalanced", infinite=True) for side in pair)
        source, target = (
            Exact() if r == math.inf else KL(r) if kind == "KL" else TV(r) for r in rhos
        )
        return source, target
    if kind != "KL":
        raise ValueError(f"unbalanced_type={kind!r} needs a penalty: set unbalanced too")
    if given == ["mass"]:
        return AtMost(), Partial(positive(options["mass"], "mass"))
    own = _pair(options["marginals"], "marginals") if given else (None, None)
    if not all(side is None or isinstance(side, Marginal) for side in own):
        raise TypeError("marginals must be instances of gpuot.Marginal, or None for an exact side")
    return own[0] or Exact(), own[1] or Exact()
