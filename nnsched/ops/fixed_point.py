"""The fixed-point arithmetic of integer LSTMs, bit for bit, on int64 arrays.

A cell state feeds back on itself in steps as fine as 2**-15, so the definition has to round where
Android and LiteRT do. Qm.n is a signed number with m whole and n fractional bits.
"""

import math

import numpy as np

from nnsched.graph.types import Array

ONE = 2**15 - 1
"""As near as Q0.15 comes."""


def saturate(values: Array, bits: int = 16) -> Array:
    return np.clip(values, -(1 << bits - 1), (1 << bits - 1) - 1)


def shift_right(values: Array, bits: int) -> Array:
    """Divides by a power of two. Halves go away from zero."""
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << bits >> 1)) >> bits))


def multiply(first: Array, second: Array | int, bits: int = 16) -> Array:
    """The product of two numbers of that width, whose whole bits add up. Halves go up."""
    return saturate(np.right_shift(first * second + (1 << bits - 2), bits - 1), bits)


def rescale(values: Array, factor: float) -> Array:
    """32-bit values times a real factor, which becomes a Q0.31 multiplier and a shift."""
    fraction, exponent = math.frexp(min(factor, 2**30) if factor >= 2**-32 else 0)
    widened = saturate(saturate(values, 32) << max(exponent, 0), 32)
    return shift_right(multiply(widened, int(fraction * 2**31 + 0.5), 32), max(-exponent, 0))


def divide_by_root(values: Array, square: int) -> Array:
    """32-bit values over the square root of a whole number, by five rounds of Newton's method in Q3.28."""
    if square <= 1:
        return values
    pairs = (29 - square.bit_length()) // 2
    half = shift_right(np.asarray(int(square * 4.0**pairs) >> 1), 1)
    root = np.asarray(1 << 28)
    for _ in range(5):
        cube = saturate(multiply(multiply(root, root, 32), root, 32) << 6, 32)
        root = saturate((multiply(root, 3 << 27, 32) - multiply(half, cube, 32)) << 3, 32)
    root = multiply(root, round(math.sqrt(0.5) * 2**31), 32)
    return shift_right(multiply(values, root << max(pairs - 11, 0), 32), max(11 - pairs, 0))


def sigmoid(values: Array) -> Array:
    """From Q3.12 to Q0.15."""
    upper = saturate(_two_over_one_plus(_decay(np.abs(values), 3)) << 1)
    return np.select([values > 0, values < 0], [upper, ONE - upper], 1 << 14)


def tanh(values: Array, whole_bits: int = 3) -> Array:
    """To Q0.15."""
    doubled = _decay(np.abs(values), whole_bits + 1)
    return np.asarray(np.sign(values) * saturate((_two_over_one_plus(doubled) - (1 << 13)) << 2))


def _decay(values: Array, whole_bits: int) -> Array:
    """exp(-x) in Q0.15, for x > 0: a series for the last quarter, and a factor for each bit above it."""
    quarter = 1 << 13 - whole_bits
    quarters, rest = np.divmod(values - 1, quarter)
    x = (1 << 12) - ((rest + 1) << whole_bits)  # The series is centred on -1/8.
    square = multiply(x, x)
    higher = shift_right(multiply(square, square), 2) + multiply(square, x)
    series = x + shift_right(multiply(higher, _q15(1 / 3)) + square, 1)
    result = saturate(_q15(math.exp(-1 / 8)) + multiply(series, _q15(math.exp(-1 / 8))))
    for bit in range(whole_bits + 2):
        result = np.where(quarters >> bit & 1, multiply(result, _q15(math.exp(-(2**bit) / 4))), result)
    return result


def _two_over_one_plus(values: Array) -> Array:
    """From Q0.15 to Q2.13, by three rounds of Newton's method."""
    half = (values + ONE + 1) >> 1
    result = round(48 / 17 * 2**13) + multiply(half, round(-32 / 17 * 2**13))
    for _ in range(3):
        result = result + saturate(multiply(result, (1 << 13) - multiply(half, result)) << 2)
    return result


def _q15(value: float) -> int:
    return round(value * 2**15)
