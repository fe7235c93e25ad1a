"""Elementary functions on vectors of float32, good to a few units in the last place."""

import math
from collections.abc import Sequence
from typing import Any

from nnsched.kernels.simd.value import F32, I32, Value, at_least, clamp, intrinsic, multiply_add, select

ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which it leaves in the low bits."""

_LN2_HEAD = 355 / 512  # Few bits, so that its multiples are exact.


def rounded(x: Value) -> Value:
    """The nearest integer, for magnitudes below 2**22. Halves go to the even one."""
    return (x + ROUNDER) - ROUNDER


def rounded_away(x: Value) -> Value:
    """The nearest int32. Halves go away from zero."""
    return (x + intrinsic("copysign", 0.49999997, x)).to(I32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(x, total, coefficient)
    assert isinstance(total, Value)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(F32)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """m and n, such that exp(x) is m * 2**n."""
    shifted = multiply_add(x, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    rest = multiply_add(n, _LN2_HEAD - math.log(2), multiply_add(n, -_LN2_HEAD, x))
    series = polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    return series, (shifted.bits_as(I32) << 16) >> 16


def exp(x: Value) -> Value:
    series, n = _exp_parts(clamp(x, -110.0, 90.0))
    half = n >> 1  # Two factors reach zero and infinity, where one exponent would wrap.
    return series * _power_of_two(half) * _power_of_two(n - half)


def decay(x: Value) -> Value:
    """exp(x) for x that is not positive, in fewer steps."""
    series, n = _exp_parts(at_least(x, -88.0))
    return series * _power_of_two(n)


def logistic(x: Value) -> Value:
    tail = decay(-intrinsic("fabs", x))
    return select(x < 0, tail, 1.0) / (1 + tail)


def tanh(x: Value) -> Value:
    size = intrinsic("fabs", x)
    tail = decay(-2 * size)
    near_zero = size * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])  # 1 - tail would cancel.
    return intrinsic("copysign", select(size < 0.25, near_zero, (1 - tail) / (1 + tail)), x)


def hard_swish(x: Value) -> Value:
    return x * clamp(multiply_add(x, 1 / 6, 0.5), 0.0, 1.0)


def softplus(x: Value) -> Value:
    tail = decay(-intrinsic("fabs", x))
    ratio = tail / (2 + tail)  # log(1 + tail) is twice its inverse hyperbolic tangent.
    return at_least(x, 0.0) + ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 15, 2)])


def _normal_tail(x: Value) -> Value:
    """The share of a normal distribution beyond x or -x, by Abramowitz and Stegun's formula 7.1.26."""
    t = 1 / multiply_add(intrinsic("fabs", x), 0.3275911 / math.sqrt(2), 1.0)
    series = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return 0.5 * series * decay(-0.5 * x * x)


def erf(x: Value) -> Value:
    near_zero = x * polynomial(x * x, [2 / math.sqrt(math.pi) / each for each in (1, -3, 10, -42)])
    beyond = intrinsic("copysign", 1 - 2 * _normal_tail(x * math.sqrt(2)), x)
    return select(intrinsic("fabs", x) < 0.25, near_zero, beyond)


def gelu(x: Value) -> Value:
    tail = _normal_tail(x)
    return x * select(x < 0, tail, 1 - tail)


def gelu_tanh(x: Value) -> Value:
    return x * logistic(x * multiply_add(x * x, 0.044715, 1.0) * (2 * math.sqrt(2 / math.pi)))
