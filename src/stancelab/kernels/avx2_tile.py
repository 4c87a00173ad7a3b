"""The innermost loop of the AVX2 int8 matrix multiplication, as a Numba intrinsic that emits LLVM vector code.

A tile is the dot products of `TILE_ROW_COUNT` inputs with `TILE_COLUMN_COUNT` weight rows. Each has one register of
`LANE_COUNT` 16-bit sums, to each of which a step adds two products.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from stancelab.kernels.simd import intrinsic

TILE_ROW_COUNT = 4
TILE_COLUMN_COUNT = 2
LANE_COUNT = 16
# The number of input channels in one step.
STEP_SIZE = 2 * LANE_COUNT

_INT8_VECTOR = ir.VectorType(ir.IntType(8), STEP_SIZE)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT // 2)
_TILE_CELLS = list(product(range(TILE_ROW_COUNT), range(TILE_COLUMN_COUNT)))


def _emit_call(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _emit_increment(builder: Any, pointer: Any, increment: Any) -> None:
    builder.store(builder.add(builder.load(pointer), increment), pointer)


def _emit_lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector whose lane `i` is the sum of the lanes of `vectors[i]`. There must be eight."""
    # AVX2 shuffles are fastest within each half of a register, so only the last round crosses the halves.
    within_halves = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    across_halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for masks in (within_halves, within_halves, across_halves):
        vectors = [
            builder.add(*(builder.shuffle_vector(left, right, _INT32_VECTOR(mask)) for mask in masks))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    inputs, weight, initial_sums, output = (
        (array_type, context.make_array(array_type)(context, builder, value))
        for array_type, value in zip(signature.args[:4], arguments[:4], strict=True)
    )
    first_row, first_column, block_size = arguments[4:]
    constant = first_row.type
    rows = [builder.add(first_row, constant(offset)) for offset in range(TILE_ROW_COUNT)]
    columns = [builder.add(first_column, constant(offset)) for offset in range(TILE_COLUMN_COUNT)]

    def get_pointer(array: Any, *indices: Any) -> Any:
        array_type, array_struct = array
        return cgutils.get_item_pointer(context, builder, array_type, array_struct, indices)

    def load_vector(vector_type: Any, array: Any, *indices: Any) -> Any:
        return builder.load(builder.bitcast(get_pointer(array, *indices), vector_type.as_pointer()), align=1)

    channel_count = builder.extract_value(inputs[1].shape, 1)
    totals = {cell: cgutils.alloca_once_value(builder, _INT32_VECTOR(None)) for cell in _TILE_CELLS}
    with cgutils.for_range_slice(builder, constant(0), channel_count, block_size) as (block_start, block_index):
        sums = {}
        for row, column in _TILE_CELLS:
            initial_vector = load_vector(_INT16_VECTOR, initial_sums, columns[column], block_index, constant(0))
            sums[row, column] = cgutils.alloca_once_value(builder, initial_vector)
        block_end = _emit_call(builder, "llvm.smin.i64", constant, builder.add(block_start, block_size), channel_count)
        with cgutils.for_range_slice(builder, block_start, block_end, constant(STEP_SIZE)) as (channel, _):
            for row, column in _TILE_CELLS:
                input_vector = load_vector(_INT8_VECTOR, inputs, rows[row], channel)
                weight_vector = load_vector(_INT8_VECTOR, weight, columns[column], channel)
                products = _emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _INT16_VECTOR, input_vector, weight_vector)
                _emit_increment(builder, sums[row, column], products)
        for cell in _TILE_CELLS:
            # Multiplying by one adds adjacent 16-bit lanes in 32 bits.
            operands = [builder.load(sums[cell]), _INT16_VECTOR([1] * LANE_COUNT)]
            widened_sums = _emit_call(builder, "llvm.x86.avx2.pmadd.wd", _INT32_VECTOR, *operands)
            _emit_increment(builder, totals[cell], widened_sums)
    dot_products = _emit_lane_sums(builder, [builder.load(totals[cell]) for cell in _TILE_CELLS])
    for lane, (row, column) in enumerate(_TILE_CELLS):
        dot_product = builder.extract_element(dot_products, constant(lane))
        builder.store(dot_product, get_pointer(output, rows[row], columns[column]))


@intrinsic
def multiply_tile(
    typing_context: Any, inputs: Any, weight: Any, initial_sums: Any, output: Any, row: Any, column: Any, size: Any
) -> Any:
    """Write the tile of `inputs @ weight.T` that starts at `output[row, column]`, without a bounds check.

    Each block of `size` channels is summed in 16 bits, which wrap around, starting from
    `initial_sums[column, block_index]`. The blocks are then added in 32 bits.
    """
    return types.void(inputs, weight, initial_sums, output, types.intp, types.intp, types.intp), _emit_tile
