"""Reading and writing 16-bit floats, for which numba has no type on a CPU.

They arrive as bits: bfloat16 as uint16, and float16 as int16. float32 has 8 exponent bits with a
bias of 127, and 23 fraction bits. float16 has 5 with a bias of 15, and 10, so its bits lie 13
places lower. bfloat16 is the upper half of a float32.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

f32, u32 = np.float32, np.uint32


@njit
def _from_float16(stored: np.int16) -> np.float32:
    sign, rest = u32((stored & 0x8000) << 16), u32((stored & 0x7FFF) << 13)
    normal = u32(rest + u32((127 - 15) << 23)).view(f32)
    subnormal = f32(stored & 0x3FF) * f32(2.0**-24)
    special = u32(rest | u32(0x7F800000)).view(f32)
    size = subnormal if rest < u32(1 << 23) else normal if rest < u32(31 << 23) else special
    return u32(f32(size).view(u32) | sign).view(f32)


@njit
def _to_float16(value: np.float32) -> np.int16:
    bits = f32(value).view(u32)
    sign, rest = u32(bits & u32(0x80000000)), u32(bits & u32(0x7FFFFFFF))
    # Just above 0.5, float32 values lie 2⁻²⁴ apart, as float16's subnormals do. So adding 0.5
    # rounds a small value to a float16 subnormal.
    subnormal = u32(f32(abs(value) + f32(0.5)).view(u32) - f32(0.5).view(u32))
    ties_to_even = u32(u32(0xFFF) + ((rest >> u32(13)) & u32(1)))
    normal = u32(u32(rest - u32((127 - 15) << 23) + ties_to_even) >> u32(13))
    special = u32(0x7E00) if math.isnan(value) else u32(0x7C00)
    size = subnormal if rest < u32(113 << 23) else normal if rest < u32(143 << 23) else special
    return np.int16(size | (sign >> u32(16)))


@njit
def _to_bfloat16(value: np.float32) -> np.uint16:
    bits = f32(value).view(u32)
    ties_to_even = u32(u32(0x7FFF) + ((bits >> u32(16)) & u32(1)))
    return np.uint16(0x7FC0 if math.isnan(value) else u32(bits + ties_to_even) >> u32(16))


@njit
def _from_bfloat16(stored: np.uint16) -> np.float32:
    return u32(u32(stored) << u32(16)).view(f32)


# In `get` and `put`, any other type is its own conversion, as calling a numba type is a cast.


def get(array: Any, index: Any) -> Any:
    """`array[index]`, with 16-bit floats widened to float32. Only compiled code can call this."""


@overload(get, strict=False)
def _get(array: Any, index: Any) -> Callable[..., Any]:
    widen = {types.int16: _from_float16, types.uint16: _from_bfloat16}.get(array.dtype, array.dtype)
    return lambda array, index: widen(array[index])


def put(array: Any, index: Any, value: Any) -> None:
    """`array[index] = value`, rounded as torch would. Only compiled code can call this."""


@overload(put)
def _put(array: Any, index: Any, value: Any) -> Callable[..., Any]:
    narrow = {types.int16: _to_float16, types.uint16: _to_bfloat16}.get(array.dtype, array.dtype)

    def implementation(array: Any, index: Any, value: Any) -> None:
        array[index] = narrow(value)

    return implementation
