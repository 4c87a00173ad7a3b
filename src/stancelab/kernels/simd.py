"""Numba decorators, and a SIMD vector type of 16 floats that LLVM maps to the processor's vector registers.

Numba auto-vectorizes a reduction only if it may reorder the terms, and the order would differ between processors.
Explicit vectors have one order everywhere.
"""

import operator
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model


def jit_kernel(function: Callable[..., Any], fastmath: Collection[str] = ()) -> Any:
    """Compile `function` on its first call and cache the machine code on disk. It runs without the GIL."""
    kernel = njit(function, nogil=True, fastmath=set(fastmath), error_model="numpy")
    with suppress(RuntimeError):  # Without a writable cache directory, each process compiles the kernel again.
        kernel.enable_caching()
    return kernel


def jit_inline(function: Callable[..., Any], fastmath: Collection[str] = ()) -> Any:
    """Compile `function` inline into the kernels that call it."""
    return njit(function, forceinline=True, fastmath=set(fastmath), error_model="numpy")


# Callers omit an intrinsic's first parameter, the typing context, which a type checker cannot know.
intrinsic: Any = extending.intrinsic

SIMD_WIDTH = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_LLVM_INT32_VECTOR = ir.VectorType(ir.IntType(32), SIMD_WIDTH)
_LLVM_BF16_VECTOR = ir.VectorType(ir.IntType(16), SIMD_WIDTH)


class _VectorType(types.Type):
    """The Numba type of `SIMD_WIDTH` fp32 values."""


_vector_type = _VectorType("simd_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that represents `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _get_stored_type(array_type: Any) -> Any:
    """Return the LLVM type of a vector in an array. NumPy has no bf16 dtype, so a uint16 array represents bf16."""
    return _LLVM_BF16_VECTOR if array_type.dtype == types.uint16 else _LLVM_VECTOR


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a vector pointer to `array[row, column]`, where these are the first three `arguments`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    element_pointer = cgutils.get_item_pointer(context, builder, signature.args[0], array, arguments[1:3])
    return builder.bitcast(element_pointer, _get_stored_type(signature.args[0]).as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Load `array[row, column : column + SIMD_WIDTH]`, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments), align=4)

    return _vector_type(array, types.intp, types.intp), generate_code


@intrinsic
def store(typing_context: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Store `vector` in `array[row, column : column + SIMD_WIDTH]`, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _get_vector_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, types.intp, _vector_type), generate_code


@intrinsic
def load_lanes(typing_context: Any, array: Any, row: Any, column: Any, lane_count: Any) -> Any:
    """Load up to `lane_count` values of an fp32 or bf16 array, from `array[row, column]`. Other lanes are zero."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, signature, arguments)
        stored_type = _get_stored_type(array)
        result = cgutils.alloca_once(builder, stored_type)
        is_full = builder.icmp_signed(">=", arguments[3], arguments[3].type(SIMD_WIDTH))
        with builder.if_else(is_full, likely=True) as (full_branch, partial_branch):
            with full_branch:
                builder.store(builder.load(pointer, align=2), result)
            with partial_branch:
                lane_counts = _emit_splat(builder, builder.trunc(arguments[3], ir.IntType(32)))
                mask = builder.icmp_signed("<", _LLVM_INT32_VECTOR(list(range(SIMD_WIDTH))), lane_counts)
                operands = [pointer, ir.IntType(32)(2), mask, stored_type(None)]
                function_type = ir.FunctionType(stored_type, [operand.type for operand in operands])
                name = f"llvm.masked.load.v{SIMD_WIDTH}{stored_type.element.intrinsic_name}.p0"
                function = cgutils.get_or_insert_function(builder.module, function_type, name)
                builder.store(builder.call(function, operands), result)
        vector = builder.load(result)
        if stored_type is _LLVM_BF16_VECTOR:
            bits = builder.shl(builder.zext(vector, _LLVM_INT32_VECTOR), _LLVM_INT32_VECTOR([16] * SIMD_WIDTH))
            return builder.bitcast(bits, _LLVM_VECTOR)
        return vector

    return _vector_type(array, types.intp, types.intp, types.intp), generate_code


@intrinsic
def store_lanes(typing_context: Any, array: Any, row: Any, column: Any, lane_count: Any, vector: Any) -> Any:
    """Store up to `lane_count` lanes of `vector` from `array[row, column]`, rounded to nearest if the array is bf16."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, signature, arguments)
        value = arguments[4]
        if _get_stored_type(array) is _LLVM_BF16_VECTOR:
            bits = builder.add(builder.bitcast(value, _LLVM_INT32_VECTOR), _LLVM_INT32_VECTOR([0x8000] * SIMD_WIDTH))
            value = builder.trunc(builder.lshr(bits, _LLVM_INT32_VECTOR([16] * SIMD_WIDTH)), _LLVM_BF16_VECTOR)
        is_full = builder.icmp_signed(">=", arguments[3], arguments[3].type(SIMD_WIDTH))
        with builder.if_else(is_full, likely=True) as (full_branch, partial_branch):
            with full_branch:
                builder.store(value, pointer, align=2)
            with partial_branch:
                # A masked store is microcoded on AMD processors, and slower than this copy.
                source = cgutils.alloca_once_value(builder, value)
                cgutils.raw_memcpy(builder, pointer, source, arguments[3], array.dtype.bitwidth // 8)

    return types.void(array, types.intp, types.intp, types.intp, _vector_type), generate_code


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Start loading the cache line of `array[row, column]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(_get_vector_pointer(context, builder, signature, arguments), cgutils.voidptr_t)
        # The constants select a read, the highest locality and the data cache.
        operands = [pointer, ir.IntType(32)(0), ir.IntType(32)(3), ir.IntType(32)(1)]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands)

    return types.void(array, types.intp, types.intp), generate_code


def _emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, SIMD_WIDTH)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _LLVM_INT32_VECTOR(None))


@intrinsic
def broadcast(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_splat(builder, arguments[0])

    return _vector_type(types.float32), generate_code


@intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute the fused multiply-add `left * right + addend`, which rounds once."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fma.v{SIMD_WIDTH}f32")
        return builder.call(function, arguments)

    return _vector_type(_vector_type, _vector_type, _vector_type), generate_code


def _overload_elementwise(function: Callable[..., Any], emit_instruction: Callable[..., Any]) -> None:
    """Make the binary `function` accept two vectors in compiled code."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_instruction(builder, *arguments)

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return _vector_type(left, right), generate_code

    # Numba requires the same signature, annotations included, of an overload and of its implementation.
    def apply_to_vectors(left: Any, right: Any) -> Any:
        return apply_instruction(left, right)

    @overload(function)
    def select_implementation(left: Any, right: Any) -> Any:
        return apply_to_vectors if left == right == _vector_type else None


def _create_reduction(emit_instruction: Callable[..., Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar, combining its lower and upper halves repeatedly."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        offset = SIMD_WIDTH // 2
        while offset:
            rotation = _LLVM_INT32_VECTOR([(lane + offset) % SIMD_WIDTH for lane in range(SIMD_WIDTH)])
            vector = emit_instruction(builder, vector, builder.shuffle_vector(vector, vector, rotation))
            offset //= 2
        return builder.extract_element(vector, ir.IntType(32)(0))

    @intrinsic
    def reduce_vector(typing_context: Any, vector: Any) -> Any:
        return types.float32(_vector_type), generate_code

    return reduce_vector


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_min(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


_overload_elementwise(operator.add, ir.IRBuilder.fadd)
_overload_elementwise(operator.sub, ir.IRBuilder.fsub)
_overload_elementwise(operator.mul, ir.IRBuilder.fmul)
_overload_elementwise(operator.truediv, ir.IRBuilder.fdiv)
_overload_elementwise(max, _emit_max)
_overload_elementwise(min, _emit_min)
reduce_sum = _create_reduction(ir.IRBuilder.fadd)
reduce_max = _create_reduction(_emit_max)


@jit_inline
def approximate_exp(x: Any) -> Any:
    """Approximate exp(x) by squaring the Taylor series of exp(x / 64) six times. `x` is clipped to ±20."""
    x = min(max(x, broadcast(-20)), broadcast(20)) * broadcast(1 / 64)
    result = fma(x, broadcast(1 / 24), broadcast(1 / 6))
    result = fma(x, result, broadcast(1 / 2))
    result = fma(x, result, broadcast(1))
    result = fma(x, result, broadcast(1))
    for _ in range(6):
        result = result * result
    return result
