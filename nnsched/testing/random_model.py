"""A random model while it grows. Weights and scales are chosen so that values stay near 1."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nnsched.graph.quantization import quantize
from nnsched.graph.types import Array, Extents, Kind
from nnsched.model.builder import ModelBuilder, Value

_T = TypeVar("_T")


class RandomModel:
    def __init__(self, name: str, rng: np.random.Generator, kind: Kind) -> None:
        self.b = ModelBuilder(name)
        self.rng, self.kind = rng, kind
        self.inputs: list[Array] = []
        self.values: list[Value] = []
        """Those that later operations may read. All have rank 4."""
        self.unread: dict[Value, None] = {}

    def pick(self, *options: _T) -> _T:
        return options[self.between(0, len(options) - 1)]

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def offer(self, *values: Value) -> None:
        self.values += values
        self.unread.update(dict.fromkeys(values))

    def take(self, candidates: Sequence[Value]) -> Value:
        value = self.pick(*candidates)
        self.unread.pop(value, None)
        return value

    def quantization(self) -> dict[str, Any]:
        """Keywords for a tensor that holds about -4 to 4."""
        if not self.kind.is_quantized:
            return {}
        return self.fixed(self.rng.uniform(0.025, 0.04), self.between(108, 148))

    def fixed(self, scale: float, unsigned_zero: int) -> dict[str, Any]:
        if not self.kind.is_quantized:
            return {}
        return {"scale": scale, "zero_point": unsigned_zero + int(np.iinfo(self.kind.dtype).min)}

    def new_input(self, shape: Extents) -> Value:
        value = self.b.input(f"input_{len(self.inputs)}", shape, self.kind, **self.quantization())
        real = self.rng.standard_normal(shape)
        self.inputs.append(
            quantize(real, value.type) if self.kind.is_quantized else real.astype(self.kind.dtype)
        )
        return value

    def constant(self, shape: Extents, spread: float = 1.0) -> Value:
        return self.b.constant(self.rng.normal(0, spread, shape), self.kind, **self.quantization())

    def weights(self, data: Value, shape: Extents, axis: int, *, per_channel: bool) -> tuple[Value, Value]:
        """With their bias. `axis` is that of the output channels."""
        spread = 1 / math.sqrt(math.prod(shape) / shape[axis])
        real, bias = self.rng.normal(0, spread, shape), self.rng.normal(0.1, 0.3, shape[axis])
        if not self.kind.is_quantized:
            return self.b.constant(real, self.kind), self.b.constant(bias, self.kind)
        if per_channel:
            scales = spread * self.rng.uniform(0.02, 0.04, shape[axis])
            sums = np.round(bias / (data.type.scale * scales))
            return self.b.constant(real, np.int8, scale=scales, axis=axis), self.b.constant(sums, np.int32)
        zero = 128 if self.kind is Kind.QINT8 and self.chance(0.7) else self.between(118, 138)
        weights = self.b.constant(real, self.kind, **self.fixed(0.03 * spread, zero))
        return weights, self.b.constant(bias, np.int32, scale=data.type.scale * weights.type.scale)
