"""SIMD vectors of floats for Numba, which LLVM maps to whatever registers the processor has.

Numba's own vectorizer cannot keep a tile of sums in registers, which a fast matrix product depends on.
Indices are into one-dimensional float32 arrays and are not checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES.split(",") else 8

_FLOAT = ir.FloatType()
_INDEX = ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_ZERO = _VECTOR([0.0] * LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, array, *arguments)
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return _vector(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector), generate


@intrinsic
def broadcast(typing_context: Any, array: Any, index: Any) -> Any:
    """Load one element into every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, builder.load(_pointer(context, builder, array, *arguments)))

    return _vector(array, types.intp), generate


@intrinsic
def constant(typing_context: Any, value: Any) -> Any:
    return _vector(types.float32), lambda context, builder, signature, arguments: _splat(builder, *arguments)


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, as one fused instruction where the processor has it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "fmuladd", _VECTOR, arguments)

    return _vector(_vector, _vector, _vector), generate


@intrinsic
def total(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "vector.reduce.fadd", _FLOAT, [_FLOAT(-0.0), *arguments], fastmath=["reassoc"])

    return types.float32(_vector), generate


@intrinsic
def add_totals(typing_context: Any, array: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add the totals of four vectors to four neighbouring elements, in far fewer instructions than one at a time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def shuffled(first: Any, second: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(lanes))(lanes))

        def folded(first: Any, second: Any, low: list[int], high: list[int]) -> Any:
            """Add two selections from each group of four lanes. Lanes from LANES on are those of `second`."""
            picks = ([group + lane for group in range(0, LANES, 4) for lane in selection] for selection in (low, high))
            return builder.fadd(*(shuffled(first, second, lanes) for lanes in picks))

        interleaved = [0, LANES, 1, LANES + 1], [2, LANES + 2, 3, LANES + 3]
        pairs = [folded(arguments[i], arguments[i + 1], *interleaved) for i in (2, 4)]
        sums = folded(pairs[0], pairs[1], [0, 1, LANES, LANES + 1], [2, 3, LANES + 2, LANES + 3])
        while (half := sums.type.count // 2) >= 4:
            sums = builder.fadd(*(shuffled(sums, sums, list(range(start, start + half))) for start in (0, half)))
        pointer = builder.bitcast(_pointer(context, builder, array, *arguments[:2]), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(pointer, align=4), sums), pointer, align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector, _vector, _vector, _vector), generate


@intrinsic
def square_root(typing_context: Any, vector: Any) -> Any:
    return _vector(_vector), lambda context, builder, signature, arguments: _call(builder, "sqrt", _VECTOR, arguments)


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def operation(typing_context: Any, a: Any, b: Any) -> Any:
        return _vector(_vector, _vector), lambda context, builder, signature, pair: emit(builder, *pair)

    return operation


add = _binary(lambda builder, a, b: builder.fadd(a, b))
subtract = _binary(lambda builder, a, b: builder.fsub(a, b))
multiply = _binary(lambda builder, a, b: builder.fmul(a, b))
divide = _binary(lambda builder, a, b: builder.fdiv(a, b))
# A NaN in `a` passes through these two, so that divergence is never hidden.
at_least = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
at_most = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
where_positive = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, _ZERO), b, _ZERO))
# This one gives 0 where the magnitude of `a` is below `b`.
unless_smaller = _binary(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", _call(builder, "fabs", _VECTOR, [a]), b), _ZERO, a)
)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index], inbounds=True)


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)([0] * LANES))


def _call(builder: Any, name: str, result: Any, arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments, **flags)
