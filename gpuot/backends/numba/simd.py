"""An explicit vector type for Numba, so that speed does not hang on the auto-vectoriser.

A vector fills two of the host's widest registers: enough independent work to hide latency, with
the same register pressure on every machine. Arithmetic between a vector and a number broadcasts.
`like` is an array that is never read: its dtype sets the number of lanes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

from gpuot.backends.costs import Array

type Vector = Any

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES) + ","
VECTOR_BYTES = 2 * (64 if "+avx512f," in _FEATURES else 32 if "+avx," in _FEATURES else 16)
_INT32 = ir.IntType(32)


def padded(size: int, dtype: Any) -> int:
    """`size` rounded up to whole vectors."""
    width: int = VECTOR_BYTES // np.dtype(dtype).itemsize
    return -(-size // width) * width


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's name for a vector."""

    def __init__(self, dtype: Any, like: Any) -> None:
        self.dtype = dtype
        self.lanes: int = like.lanes if isinstance(like, VectorType) else _lanes(like)
        super().__init__(f"Vector({dtype} x {self.lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _lanes(like: Any) -> int:
    return int(VECTOR_BYTES * 8 // like.dtype.bitwidth)


class _Emitter:
    """Writes the LLVM instructions of one call whose vectors are all of type `kind`."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        # The vectors are explicit, so LLVM's unrolling would only make a first run slower.
        builder.function.attributes.add("optsize")
        self.arguments = list(zip(values, signature.args, strict=True))
        kinds = (signature.return_type, *signature.args)
        self.kind = next(kind for kind in kinds if isinstance(kind, VectorType))
        self.floats = context.get_value_type(self.kind)
        self.bits = self.kind.dtype.bitwidth
        self.integers = ir.VectorType(ir.IntType(self.bits), self.kind.lanes)
        self.mantissa = 23 if self.bits == 32 else 52
        self.suffix = f"v{self.kind.lanes}f{self.bits}"

    def vector(self, position: int) -> Any:
        """An argument as a vector of this call's type."""
        value, kind = self.arguments[position]
        if not isinstance(kind, VectorType):
            return self.splat(self.context.cast(self.builder, value, kind, self.kind.dtype))
        if kind.dtype == self.kind.dtype:
            return value
        return (self.builder.fpext if self.bits == 64 else self.builder.fptrunc)(value, self.floats)

    def splat(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, self.kind.lanes), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, _INT32(0))
        return self.builder.shuffle_vector(
            first, blank, ir.VectorType(_INT32, self.kind.lanes)(None)
        )

    def number(self, value: float) -> Any:
        return self.floats([float(value)] * self.kind.lanes)

    def integer(self, value: int) -> Any:
        return self.integers([value] * self.kind.lanes)

    def address(self) -> Any:
        """Where the first two arguments, an array and an index, point."""
        (array, array_kind), (index, index_kind) = self.arguments[:2]
        if isinstance(index_kind, types.BaseTuple):
            parts = zip(cgutils.unpack_tuple(self.builder, index), index_kind, strict=True)
        else:
            parts = zip([index], [index_kind], strict=True)
        indices = [self.context.cast(self.builder, *part, types.intp) for part in parts]
        view = self.context.make_array(array_kind)(self.context, self.builder, array)
        element = cgutils.get_item_pointer(self.context, self.builder, array_kind, view, indices)
        return self.builder.bitcast(element, self.floats.as_pointer())

    def call(self, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, values, fastmath=flags)

    def math(self, name: str, *values: Any) -> Any:
        return self.call(f"{name}.{self.suffix}", self.floats, *values)

    def choose(self, left: Any, right: Any, greater: Any, otherwise: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", left, right), greater, otherwise)

    def polynomial(self, x: Any, coefficients: Array) -> Any:
        result = self.number(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = self.math("fmuladd", result, x, self.number(coefficient))
        return result


def _define(
    function: Any, typer: Callable[..., Any], emit: Callable[[_Emitter], Any], *kinds: Any
) -> None:
    type_callable(function)(lambda _context: typer)
    lower_builtin(function, *(kinds or [types.VarArg(types.Any)]))(
        lambda *call: emit(_Emitter(*call))
    )


def _primitive(typer: Callable[..., Any]) -> Callable[[Callable[[_Emitter], Any]], Any]:
    """Turn a function that emits instructions into one that compiled code calls."""

    def register(emit: Callable[[_Emitter], Any]) -> Any:
        _define(emit, typer, emit)
        return emit

    return register


def lanes(like: Array) -> int:
    """The number of lanes in a vector of this array's dtype: a constant once compiled."""
    return VECTOR_BYTES // like.itemsize


type_callable(lanes)(lambda _context: lambda like: types.intp)
lower_builtin(lanes, types.Array)(
    lambda context, _builder, call, _values: context.get_constant(types.intp, _lanes(call.args[0]))
)


@_primitive(lambda array, index, like: VectorType(array.dtype, like))
def load(e: _Emitter) -> Vector:
    """`load(array, index, like)`: consecutive elements, with no bounds check."""
    return e.builder.load(e.address(), align=e.bits // 8)


@_primitive(lambda array, index, like, count: VectorType(array.dtype, like))
def load_part(e: _Emitter) -> Vector:
    """`load_part(array, index, like, count)`: only `count` elements are read; the rest are 0."""
    count = e.builder.trunc(e.arguments[3][0], _INT32)
    positions = ir.VectorType(_INT32, e.kind.lanes)(list(range(e.kind.lanes)))
    mask = e.builder.icmp_signed("<", positions, e.splat(count))
    name = f"masked.load.{e.suffix}.p0"
    return e.call(name, e.floats, e.address(), _INT32(e.bits // 8), mask, e.number(0))


@_primitive(lambda array, index, value: VectorType(array.dtype, value))
def store(e: _Emitter) -> Vector:
    """`store(array, index, value)`: write a vector, and return it in the array's dtype."""
    value = e.vector(2)
    e.builder.store(value, e.address(), align=e.bits // 8)
    return value


@_primitive(lambda array, index, like: VectorType(array.dtype, like))
def prefetch(e: _Emitter) -> Vector:
    """`prefetch(array, index, like)`: start to bring what `load` would read into the L2 cache."""
    first = e.builder.bitcast(e.address(), cgutils.voidptr_t)
    for offset in range(0, e.kind.lanes * e.bits // 8, 64):
        line = e.builder.gep(first, [_INT32(offset)])
        e.call("prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(2), _INT32(1))
    return e.number(0)


@_primitive(lambda value, like: VectorType(like.dtype, like))
def full(e: _Emitter) -> Vector:
    """`full(value, like)`: a number in every lane, in the dtype of an array or a vector."""
    return e.vector(0)


@_primitive(lambda left, right: left)
def maximum(e: _Emitter) -> Vector:
    """`maximum(left, right)`, lane by lane."""
    left, right = e.vector(0), e.vector(1)
    return e.choose(left, right, left, right)


@_primitive(lambda left, right: left)
def minimum(e: _Emitter) -> Vector:
    """`minimum(left, right)`, lane by lane."""
    left, right = e.vector(0), e.vector(1)
    return e.choose(right, left, left, right)


@_primitive(lambda test, floor, value: value)
def above(e: _Emitter) -> Vector:
    """`above(test, floor, value)`: `value` where `test > floor`, and zero elsewhere."""
    return e.choose(e.vector(0), e.vector(1), e.vector(2), e.number(0))


@_primitive(lambda value: value)
def sqrt(e: _Emitter) -> Vector:
    """`sqrt(value)`."""
    return e.math("sqrt", e.vector(0))


@_primitive(lambda value: types.float64)
def total(e: _Emitter) -> Any:
    """`total(value)`: the sum of the lanes."""
    name, element = f"vector.reduce.fadd.{e.suffix}", e.floats.element
    result = e.call(name, element, element(-0.0), e.vector(0), flags=("reassoc",))
    return e.context.cast(e.builder, result, e.kind.dtype, types.float64)


@_primitive(lambda value: types.float64)
def largest(e: _Emitter) -> Any:
    """`largest(value)`: the maximum of the lanes."""
    result = e.call(
        f"vector.reduce.fmax.{e.suffix}", e.floats.element, e.vector(0), flags=("nnan",)
    )
    return e.context.cast(e.builder, result, e.kind.dtype, types.float64)


def _exp2_coefficients(degree: int) -> Array:
    # Fitting (2^x - 1) / x keeps 2^0 exactly one.
    def slope(x: Array) -> Array:
        return np.asarray(
            sum(math.log(2) ** (k + 1) * x**k / math.factorial(k + 1) for k in range(20))
        )

    fit = Chebyshev.interpolate(slope, degree - 1, domain=(-0.5, 0.5))
    return np.append(1.0, fit.convert(kind=Polynomial).coef)


@_primitive(lambda value, floor: value)
def exp2(e: _Emitter) -> Vector:
    """`exp2(value, floor)`: zero at or below `floor`, which keeps denormals out. No overflow."""
    x, build = e.vector(0), e.builder
    # Adding this rounds to a whole number and leaves it in the low bits.
    rounder = e.number(1.5 * 2**e.mantissa)
    shifted = build.fadd(x, rounder)
    fraction = build.fsub(x, build.fsub(shifted, rounder))
    power = e.polynomial(fraction, _exp2_coefficients(5 if e.bits == 32 else 11))
    exponent = build.shl(build.bitcast(shifted, e.integers), e.integer(e.mantissa))
    result = build.bitcast(build.add(build.bitcast(power, e.integers), exponent), e.floats)
    return e.choose(x, e.vector(1), result, e.number(0))


@_primitive(lambda value: value)
def log2(e: _Emitter) -> Vector:
    """`log2(value)` of normal positive numbers."""
    build = e.builder
    bits = build.bitcast(e.vector(0), e.integers)
    root_half = build.bitcast(e.number(math.sqrt(0.5)), e.integers)
    exponent = build.ashr(build.sub(bits, root_half), e.integer(e.mantissa))
    near_one = build.bitcast(build.sub(bits, build.shl(exponent, e.integer(e.mantissa))), e.floats)
    ratio = build.fdiv(build.fsub(near_one, e.number(1)), build.fadd(near_one, e.number(1)))
    atanh_series = 2 / math.log(2) / np.arange(1, 10 if e.bits == 32 else 22, 2)
    series = e.polynomial(build.fmul(ratio, ratio), atanh_series)
    return e.math("fmuladd", ratio, series, build.sitofp(exponent, e.floats))


def _widest(left: Any, right: Any) -> VectorType | None:
    vectors = [kind for kind in (left, right) if isinstance(kind, VectorType)]
    return max(vectors, key=lambda kind: kind.dtype.bitwidth, default=None)


def _define_arithmetic(instruction: str, *functions: Any) -> None:
    def emit(e: _Emitter) -> Vector:
        return getattr(e.builder, instruction)(e.vector(0), e.vector(1), flags=("contract",))

    for function in functions:
        for pair in [(VectorType,) * 2, (VectorType, types.Number), (types.Number, VectorType)]:
            _define(function, _widest, emit, *pair)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
_define(abs, lambda value: _widest(value, None), lambda e: e.math("fabs", e.vector(0)), VectorType)
