"""exp and log of vectors. In float32 they are polynomials, as libm takes one lane at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from torchdiet.dice.kernels.numba_.vectors import LANES, llvm_function, multiply_add, where

LOWEST_NORMAL = -87.0  # about the logarithm of the smallest normal float32

_BITS = ir.VectorType(ir.IntType(32), LANES)
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127  # of float32
_BITS_OF_ROOT_HALF = int(np.float32(0.5**0.5).view(np.int32))
_LOG2_E, _LOG_2 = float(np.log2(np.e)), float(np.log(2))


@intrinsic
def _low_bits_as_exponent(_: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.shl(builder.bitcast(args[0], _BITS), _BITS(_FRACTION_BITS))
        return builder.bitcast(bits, args[0].type)

    return x(x), generate


@intrinsic
def _split(_: Any, x: Any) -> Any:
    """m and a whole number n, for which x = m·2ⁿ and √½ <= m < √2."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, floats, places = builder.bitcast(args[0], _BITS), args[0].type, _BITS(_FRACTION_BITS)
        n = builder.ashr(builder.sub(bits, _BITS(_BITS_OF_ROOT_HALF)), places)
        m = builder.bitcast(builder.sub(bits, builder.shl(n, places)), floats)
        return context.make_tuple(builder, signature.return_type, [m, builder.sitofp(n, floats)])

    return types.UniTuple(x, 2)(x), generate


def _exp_float32(x: Any, lowest: float) -> Any:
    # eˣ = 2ⁿ·2ᶠ with n whole and |f| <= ½. Adding 1.5·2²³ rounds, and leaves n in the low bits.
    round_off = 1.5 * 2**_FRACTION_BITS + _EXPONENT_BIAS
    shifted = multiply_add(x, _LOG2_E, round_off)
    f = multiply_add(x, _LOG2_E, round_off - shifted)
    # A minimax fit to 2ᶠ.
    series = ((0.00132647272 * f + 0.00967151281) * f + 0.0555073374) * f + 0.240222421
    two_to_f = (series * f + 0.693146978) * f + 1
    return where(x < lowest, 0, two_to_f * _low_bits_as_exponent(shifted))


def _log_float32(x: Any) -> Any:
    # log x = log m + n·log 2, and log m = 2·atanh(s) for s = (m - 1) / (m + 1).
    m, n = _split(x)
    s = (m - 1) / (m + 1)
    z = s * s
    return s * ((((2 / 9 * z + 2 / 7) * z + 2 / 5) * z + 2 / 3) * z + 2) + n * _LOG_2


# `exp` and `log` exist only in compiled code, where an `overload` picks their body by type.
# `strict=False` lets that body's signature differ from the overload's in its annotations.
_INLINED: dict[str, Any] = {"strict": False, "jit_options": {"forceinline": True}}
_exact_exp, _exact_log = llvm_function("exp"), llvm_function("log")


def exp(x: Any, lowest: float) -> Any:
    """eˣ, for x <= 0. In float32 the error is below 2e-7, and it is 0 below `lowest` >= -87."""


@overload(exp, **_INLINED)
def _exp(x: Any, lowest: Any) -> Callable:
    return _exp_float32 if x.dtype == types.float32 else lambda x, lowest: _exact_exp(x)


def log(x: Any) -> Any:
    """The natural logarithm, for a normal x > 0. In float32 its relative error is below 3e-7."""


@overload(log, **_INLINED)
def _log(x: Any) -> Callable:
    return _log_float32 if x.dtype == types.float32 else lambda x: _exact_log(x)
