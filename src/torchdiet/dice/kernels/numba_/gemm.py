"""A small matrix multiplication (GEMM) for `head_kernels`.

A BLAS library would start its own threads, and at these sizes would spend most of its time
rearranging the operands.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchdiet.dice.kernels.numba_.compiling import subroutine

# One block of the result stays in registers: 6×16 float32 values fill 12 of AVX2's 16 registers.
ROWS, COLUMNS = 6, 16


@intrinsic
def _add_block(_: Any, a: Any, b: Any, out: Any, row: Any, column: Any, depth: Any) -> Any:
    """out[row:row+ROWS, column:column+COLUMNS] += a[those rows, :depth] @ b[:depth, those columns].

    LLVM would not keep the block in registers by itself, so this emits the vector instructions.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, column, depth = args[3:]
        number = context.get_value_type(out.dtype)
        vector, align = ir.VectorType(number, COLUMNS), out.dtype.bitwidth // 8
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), COLUMNS), None)

        def address(which: int, i: Any, j: Any, kind: Any) -> Any:
            array = context.make_array(signature.args[which])(context, builder, args[which])
            offset = builder.add(builder.mul(i, builder.extract_value(array.shape, 1)), j)
            return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

        rows = [builder.add(row, row.type(r)) for r in range(ROWS)]
        places = [address(2, i, column, vector) for i in rows]
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, depth) as k:
            right = builder.load(address(1, k.index, column, vector), align=align)
            for i, total in zip(rows, totals, strict=True):
                left = builder.load(address(0, i, k.index, number))
                left = builder.insert_element(vector(ir.Undefined), left, ir.IntType(32)(0))
                left = builder.shuffle_vector(left, left, lanes)  # broadcast to every lane
                product = builder.fmul(left, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, place in zip(totals, places, strict=True):
            result = builder.fadd(builder.load(place, align=align), builder.load(total))
            builder.store(result, place, align=align)

    return types.void(a, b, out, types.intp, types.intp, types.intp), generate


@subroutine
def add_product(a: np.ndarray, b: np.ndarray, out: np.ndarray, depth: int, width: int) -> None:
    """out[:, :width] += a[:, :depth] @ b[:depth, :width], in whole blocks.

    All three are contiguous and of one type, and padded to multiples of ROWS and COLUMNS.
    """
    for column in range(0, width, COLUMNS):
        for row in range(0, len(out), ROWS):
            _add_block(a, b, out, row, column, depth)
