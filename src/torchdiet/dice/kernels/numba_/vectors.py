"""A vector type for numba: `LANES` numbers that the CPU works on at once.

LLVM vectorises a plain loop only if it is simple enough, and never if it prefetches. With this type
a kernel says what it wants. `load` gives a vector, Python's operators work on each lane, and a
plain number stands for a vector full of it. LLVM maps a vector to the registers that the CPU has:
in float32, two with AVX-512, four with AVX2, and eight on ARM.

Only compiled code can call these functions. None of them checks any bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Two registers with AVX-512, so that two independent chains of instructions are under way at once.
LANES = 32

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """numba's type for `LANES` numbers of the type `dtype`."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        number = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(number, LANES))


def _first_vector(kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """The values as vectors. A plain number is cast to the vectors' type and put in every lane."""
    like, results = _first_vector(kinds), []
    for kind, value in zip(kinds, values, strict=True):
        if not isinstance(kind, Vector):
            number = context.cast(builder, value, kind, like.dtype)
            first = builder.insert_element(context.get_value_type(like)(None), number, _INT32(0))
            value = _shuffle(builder, first, [0] * LANES)
        results.append(value)
    return results


def _call(builder: Any, name: str, vector: Vector, args: Any) -> Any:
    """Call one of LLVM's own functions, whose arguments and result are all of one type."""
    kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
    name = f"llvm.{name}.v{LANES}f{vector.dtype.bitwidth}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _define(function: Callable, emit: Callable[..., Any], compares: bool = False) -> None:
    """Make a Python function of two arguments take vectors. `emit` generates its instructions."""

    def result_type(a: Any, b: Any) -> Any:
        vector = _first_vector((a, b))
        return Vector(types.boolean) if vector and compares else vector

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, args))

    type_callable(function)(lambda _: result_type)
    for pair in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *pair)(generate)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    # "contract" lets LLVM fuse a multiplication and an addition.
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _arithmetic(_instruction))
    _define(getattr(operator, f"i{_name}"), _arithmetic(_instruction))
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), compares=True)
# Both give their second argument if either is NaN, which is what one x86 instruction does.
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b` in each lane. At least one of `a` and `b` must be a vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_as_vectors(context, builder, (a, b), args[1:]))

    return _first_vector((a, b))(condition, a, b), generate


@intrinsic
def full(_: Any, like: Any, number: Any) -> Any:
    """A vector with this number in every lane, in the type of an array or another vector."""
    vector = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vectors(context, builder, (vector, number), args)[1]

    return vector(like, number), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (rest,) = args
        while half := rest.type.count // 2:
            low, high = (_shuffle(builder, rest, [*range(i, i + half)]) for i in (0, half))
            rest = builder.fadd(low, high)
        return builder.extract_element(rest, _INT32(0))

    return vector.dtype(vector), generate


def _address(context: Any, builder: Any, kind: Any, matrix: Any, row: Any, column: Any) -> Any:
    """A pointer to the vector that starts at `matrix[row, column]`."""
    matrix = context.make_array(kind)(context, builder, matrix)
    first = cgutils.get_item_pointer(context, builder, kind, matrix, [row, column])
    return builder.bitcast(first, context.get_value_type(Vector(kind.dtype)).as_pointer())


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`, of a contiguous matrix."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, matrix, *args), align=4)

    return Vector(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """`matrix[row, column : column + LANES] = vector`, of a contiguous matrix."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, matrix, *args[:3]), align=4)

    return types.void(matrix, types.intp, types.intp, Vector(matrix.dtype)), generate


@intrinsic
def load_at(_: Any, address: Any, like: Any) -> Any:
    """The vector at this address, in the type of the array `like`."""
    vector = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], context.get_value_type(vector).as_pointer())
        return builder.load(pointer, align=4)

    return vector(types.intp, like), generate


@intrinsic
def store_at(_: Any, address: Any, vector: Any) -> Any:
    """Write a vector to this address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=4)

    return types.void(types.intp, vector), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c in one instruction. LLVM does not fuse a product that is used twice."""
    vector = _first_vector((a, b, c))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", vector, _as_vectors(context, builder, (a, b, c), args))

    return vector(a, b, c), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the memory at this address into the cache. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # read data, into L2

    return types.void(types.intp), generate


def llvm_function(name: str) -> Any:
    """One of LLVM's own functions of a float, such as "fabs" or "exp", for each lane."""

    def typed(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _call(builder, name, x, args)

        return x(x), generate

    typed.__name__ = name
    return intrinsic(typed)


absolute, truncate = llvm_function("fabs"), llvm_function("trunc")
