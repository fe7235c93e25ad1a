"""Between a tensor's elements and the float32 that kernels compute with."""

from typing import Any, NamedTuple

from nnsched.kernels.simd.access import ELEMENTS, load, size_of, store
from nnsched.kernels.simd.functions import rounded, rounded_away
from nnsched.kernels.simd.value import F32, I32, Value, clamp, select


class Storage(NamedTuple):
    """How elements are kept. Quantised ones may be kept in any type, float32 included."""

    dtype: str
    quantized: bool = False

    @property
    def size(self) -> int:
        return size_of(self.dtype)


def widened(elements: Value, dtype: str) -> Value:
    """The same numbers in at least 32 bits."""
    if size_of(dtype) >= 4:
        return elements
    if dtype == "bfloat16":
        return (elements.to(I32, unsigned=True) << 16).bits_as(F32)
    return elements.to(F32 if elements.is_float else I32, unsigned=dtype.startswith(("u", "b")))


def as_float(elements: Value, dtype: str) -> Value:
    return widened(elements, dtype).to(F32)


def decode(storage: Storage, coding: Any, elements: Value) -> Value:
    value = as_float(elements, storage.dtype)
    return (value - coding.zero) * coding.scale if storage.quantized else value


def encode(storage: Storage, coding: Any, value: Value) -> Value:
    if not storage.quantized:
        return clamp(value, coding.low, coding.high).to(ELEMENTS[storage.dtype])
    steps = select(value.equals(value), value, 0.0) * (1 / coding.scale)  # NaN has no integer.
    steps = clamp(steps, coding.low, coding.high)
    stored: Value = rounded_away(select(coding.ties_to_even > 0, rounded(steps), steps)) + coding.zero
    return stored.to(ELEMENTS[storage.dtype])


def read(storage: Storage, coding: Any, address: Value, count: Value | None = None) -> Value:
    return decode(storage, coding, load(address, storage.dtype, count))


def write(storage: Storage, coding: Any, address: Value, value: Value, count: Value | None = None) -> None:
    store(address, encode(storage, coding, value), count)
