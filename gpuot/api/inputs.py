"""Turns what users pass into checked arrays, or says what is wrong with it."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpuot.api.memory import require
from gpuot.api.placement import adopt, on_device
from gpuot.backends import load_backend
from gpuot.backends.costs import Array

LARGE = 2**23  # entries
SAME_MASS = 1e-6  # totals this close are one mass, however precise their dtype


def as_array(value: Any, name: str) -> Array:
    """A NumPy array, or a CuPy array if it is on a device. It may be the caller's own."""
    if on_device(value):
        return adopt(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has no regular shape: {error}") from None


def as_numbers(value: Any, name: str) -> Array:
    """A float32 or float64 array, which may be the caller's own: never write to it."""
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in or leave those points out")
    array = as_array(value, name)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    narrow = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    if (
        array.size > LARGE
        and (array.dtype.kind != "f" or not array.flags.c_contiguous)
        and not on_device(array)
    ):
        require(
            8 * array.size,
            f"a copy of {name}",
            "pass less, or C-ordered floats",
            load_backend("numpy"),
        )
    try:
        return array.astype(np.float32 if narrow else np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold real numbers, with no NaN or missing value: {error}"
        ) from None


def first(mask: Array) -> str:
    """Where a mask is first true, for a message."""
    return "[" + ", ".join(map(str, np.unravel_index(int(mask.argmax()), mask.shape))) + "]"


def as_finite(value: Any, name: str) -> Array:
    """As `as_numbers`, with no NaN or infinity."""
    array = as_numbers(value, name)
    if not np.isfinite(array).all():
        kind, bad = (
            ("NaN", np.isnan(array)) if np.isnan(array).any() else ("infinite", np.isinf(array))
        )
        raise ValueError(f"{name} must be finite, but {name}{first(bad)} is {kind}")
    return array


def stacked(value: Any, name: str) -> Array:
    """As `as_finite`, for what may be a list of arrays that are on a device."""
    if isinstance(value, list | tuple) and value:
        arrays = [as_numbers(each, name) for each in value]
        odd = next((at for at, each in enumerate(arrays) if each.shape != arrays[0].shape), None)
        if odd is not None:
            raise ValueError(
                f"{name}[0] has shape {arrays[0].shape}, "
                f"but {name}[{odd}] has shape {arrays[odd].shape}"
            )
        value = np.stack(arrays)
    return as_finite(value, name)


def positive(value: Any, name: str, *, infinite: bool = False) -> float:
    """A number above zero."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if math.isnan(number):
        raise ValueError(f"{name} is NaN")
    if number <= 0:
        raise ValueError(
            f"{name} must be positive, not {'negative' if number else 'zero'}: {number:g}"
        )
    if number == math.inf and not infinite:
        raise ValueError(f"{name} must be finite")
    return number


def count(value: Any, name: str, least: int) -> int:
    """A whole number, such as 1000 or 1e3."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if float(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(float(value))


def share_of_way(t: float) -> float:
    """A time between two ends."""
    if not 0 <= t <= 1:
        raise ValueError(f"t must be between 0 and 1, not {t}")
    return float(t)


class Weights(NamedTuple):
    """The weights of one side."""

    array: Array  # float64, ours, with or without a batch axis
    single: bool  # given in float32, or not given at all
    rounding: float  # how far its total may be from what the caller meant
    uniform: bool = False  # made by `even`
    totals: Array | None = None  # that `normalize` divided by

    @classmethod
    def even(cls, size: int, weight: float) -> "Weights":
        """Equal weights, which take no memory."""
        return cls(np.ndarray(size, float, np.array(weight), 0, (0,)), True, SAME_MASS, True)

    @property
    def batch(self) -> int | None:
        """The length of the batch axis, if it has one."""
        return len(self.array) if self.array.ndim == 2 else None

    def repeated(self, problems: int, *, shared: bool = False) -> Array:
        """One row for each problem. With `shared`, equal weights may share their memory."""
        rows = self.array.reshape(-1, self.array.shape[-1])
        if len(rows) == problems and (shared or not self.uniform):
            return rows
        return np.repeat(rows, problems // len(rows), axis=0)


def as_weights(value: Any, name: str, size: int, points: str) -> Weights:
    """Uniform if missing. `points` says what they are the weights of."""
    if value is None:
        return Weights.even(size, 1 / size)
    array = as_finite(value, name)
    if array.ndim not in (1, 2) or array.shape[-1] != size or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}, but {points}: "
            f"it needs shape ({size},), or (batch, {size})"
        )
    return checked_weights(array, value, name, 1)


def checked_weights(array: Array, value: Any, name: str, axes: int) -> Weights:
    """`array` is `as_finite(value)`. Its last `axes` axes list the points, and are flattened."""
    if (least := float(array.min())) < 0:
        raise ValueError(
            f"{name} has a negative weight: {name}{first(array == least)} is {least:g}"
        )
    array = array.reshape(*array.shape[:-axes], -1)
    empty = ~array.any(axis=-1)
    if empty.any():
        raise ValueError(
            f"{name}{first(empty) if empty.ndim else ''} has no mass: all its weights are zero"
        )
    single = array.dtype == np.float32
    half = getattr(value, "dtype", None) == np.float16
    rounding = 2e-3 if half else 2e-5 if single else SAME_MASS
    return Weights(array.astype(np.float64, order="C"), single, rounding)


def batch_size(**sizes: int | None) -> int | None:
    """The common length of the arguments' batch axes; None if no argument has one."""
    given = {name: size for name, size in sizes.items() if size is not None}
    if len(set(given.values()) - {1}) > 1:
        listed = ", ".join(f"{name} has {size}" for name, size in given.items())
        raise ValueError(f"the shapes disagree on the number of problems in the batch: {listed}")
    return max(given.values(), default=None)
