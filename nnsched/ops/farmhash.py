"""FarmHash's Fingerprint64, for many keys of one length at once.

The packages that wrap Google's code lack wheels for some of our platforms and would need a C++ compiler.
"""

from collections.abc import Callable

import numpy as np

from nnsched.graph.types import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_Reader = Callable[[int], Array]
"""The 64-bit word at a byte offset into each key. A negative offset counts from the end."""


def fingerprint64(keys: Array) -> Array:
    """A uint64 for each row of bytes. Rows are at least 4 bytes long."""
    length = keys.shape[1]

    def word(offset: int, size: int = 8) -> Array:
        start = offset % length
        return np.ascontiguousarray(keys[:, start : start + size]).view(f"<u{size}")[:, 0].astype(np.uint64)

    factor = _K2 + 2 * length
    if length < 8:
        return _pair(length + (word(0, 4) << 3), word(-4, 4), factor)
    if length <= 16:
        first, last = word(0) + _K2, word(-8)
        return _pair(_rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor, factor)
    if length <= 32:
        return _quartet(word(0) * _K1, word(8), word(-8) * factor, word(-16) * _K2, _K2, factor)[1]
    if length <= 64:
        first = word(0) * _K2
        y, z = _quartet(first, word(8), word(-8) * factor, word(-16) * _K2, _K2, factor)
        tail = (y + word(-32)) * factor, (z + word(-24)) * factor
        return _quartet(word(16) * factor, word(24), *tail, first, factor)[1]
    return _long(word, length)


def _long(word: _Reader, length: int) -> Array:
    """Takes blocks of 64 bytes. The last one ends with the key, and is mixed in differently."""
    zero = np.zeros_like(word(0))
    x, y = (zero + 81) * _K2 + word(0), (zero + 81) * _K1 + 113
    z = _fold(y * _K2 + 113) * _K2
    v, w = (zero, zero), (zero, zero)
    factor, weight = zero + _K1, 1
    for at in (*range(0, length - 64, 64), -64):
        if at < 0:
            factor, weight = _K1 + ((z & 0xFF) << 1), 9
            low = w[0] + (length - 1) % 64
            v = v[0] + low, v[1]
            w = low + v[0], w[1]
        x = (_rotate(x + y + v[0] + word(at + 8), 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + word(at + 48), 42) * factor + v[0] * weight + word(at + 40)
        z = _rotate(z + w[0], 33) * factor
        v = _half_block(word, at, v[1] * factor, x + w[0])
        w = _half_block(word, at + 32, z + w[1], y + word(at + 16))
        x, z = z, x
    return _pair(_pair(v[0], w[0], factor) + _fold(y) * _K0 + z, _pair(v[1], w[1], factor) + x, factor)


def _half_block(word: _Reader, at: int, first: Array, second: Array) -> tuple[Array, Array]:
    start, last = first + word(at), word(at + 24)
    total = start + word(at + 8) + word(at + 16)
    return total + last, _rotate(second + start + last, 21) + _rotate(total, 44) + start


def _quartet(a: Array, b: Array, c: Array, d: Array, salt: Array | int, factor: int) -> tuple[Array, Array]:
    """A rough mix of four words, and their hash."""
    rough = _rotate(a + b, 43) + _rotate(c, 30) + d
    return rough, _pair(rough, a + _rotate(b + salt, 18) + c, factor)


def _pair(first: Array, second: Array, factor: Array | int) -> Array:
    return _fold((second ^ _fold((first ^ second) * factor)) * factor) * factor


def _fold(words: Array) -> Array:
    return np.asarray(words ^ (words >> 47))


def _rotate(words: Array, bits: int) -> Array:
    return np.asarray(words >> bits | words << 64 - bits)
