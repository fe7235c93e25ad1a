"""Recognises the activations and normalisations that exporters spell out in arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.graph.types import Kind
from nnsched.model.optimize.extents import product
from nnsched.model.optimize.movement import RESHAPES
from nnsched.model.optimize.values import Node, Value, constant_operand

_MAX_DEPTH = 4
_TANH_SLOPE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True, slots=True)
class _Product:
    """A number times whole powers of values, however its multiplications were grouped."""

    factor: float
    powers: Counter[Value]

    def times(self, other: "_Product") -> "_Product":
        return _Product(self.factor * other.factor, self.powers + other.powers)

    def equals(self, factor: float, other: "_Product") -> bool:
        same_powers = self.powers == other.powers
        return same_powers and _is_close(self.factor, factor * other.factor, next(iter(other.powers)))


def _is_close(number: float, exact: float, beside: Value) -> bool:
    """Within the rounding of a constant that was written with five digits, or stored in float16."""
    return math.isclose(number, exact, rel_tol=2**-11 if beside.kind is Kind.FLOAT16 else 2e-5)


def scalar(value: Value, beside: Value) -> float | None:
    """The number in a constant that broadcasts to the other value without raising its rank."""
    return value.number if value.array is not None and value.rank <= (beside.type.rank or 0) else None


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """The value that the node multiplies by a number, and that number."""
    if not node or node.kind not in ("MUL", "DIV") or node["activation"] or not node.types[0].kind.is_float:
        return None
    for value, other in (node.operands, node.operands[::-1])[: 2 if node.kind == "MUL" else 1]:
        if (number := scalar(other, value)) and math.isfinite(number):
            return value, number if node.kind == "MUL" else 1 / number
    return None


def _product(value: Value, keeping: Value | None = None, depth: int = _MAX_DEPTH) -> _Product:
    factors = value.node and value is not keeping and depth and _factors(value.node, keeping, depth - 1)
    return factors or _Product(1.0, Counter([value]))


def _factors(node: Node, keeping: Value | None, depth: int) -> _Product | None:
    if scaled := scaling(node):
        return _product(scaled[0], keeping, depth).times(_Product(scaled[1], Counter()))
    if node.kind == "MUL" and not node["activation"]:
        first, second = (_product(value, keeping, depth) for value in node.operands)
        return first.times(second)
    if node.kind == "SQUARE" or (node.kind == "POW" and scalar(node.operands[1], node.source) == 2):
        base = _product(node.source, keeping, depth)
        return base.times(base)
    return None


def _shifted(value: Value, amount: float) -> Value | None:
    """The value to which this amount was added."""
    node = value.made_by("ADD")
    for first, second in (node.operands, node.operands[::-1]) if node else ():
        if scalar(second, first) == amount:
            return first
    return None


def gated_activation(node: Node) -> Value | None:
    """GELU and hard swish are each x times a gate of x."""
    whole = _factors(node, None, _MAX_DEPTH) if node.types[0].kind.is_float else None
    for gate in whole.powers if whole else ():
        assert whole
        rest = _Product(whole.factor, whole.powers - Counter([gate]))
        for x, factor, kind, attrs in _gates(gate):
            if rest.equals(factor, _product(x)):
                return x.apply(kind, **attrs)
    return None


def _gates(gate: Value) -> list[tuple[Value, float, str, dict[str, Any]]]:
    """Each way in which `factor * x * gate` would be an activation of x."""
    if (node := gate.made_by("RELU6")) and (x := _shifted(node.source, 3)):
        return [(x, 1 / 6, "HARD_SWISH", {})]
    curve = _shifted(gate, 1)
    node = curve.made_by("ERF", "TANH") if curve else None
    inner = scaling(node.source.node) if node else None
    if not node or not inner:
        return []
    argument, slope = inner
    if node.kind == "ERF":
        return [(argument, 0.5, "GELU", {})] if _is_close(slope, math.sqrt(0.5), gate) else []
    sum_ = argument.made_by("ADD") if _is_close(slope, _TANH_SLOPE, gate) else None
    return [
        (x, 0.5, "GELU", {"approximate": True})
        for x, cubic in ((sum_.operands, sum_.operands[::-1]) if sum_ else ())
        if _product(cubic, keeping=x).equals(_TANH_CUBIC, _Product(1.0, Counter({x: 3})))
    ]


def softmax(node: Node) -> Value | None:
    """`exp(z) / sum(exp(z))` or its logarithm, where z is x less its maximum along one axis."""
    if node.kind not in ("DIV", "SUB") or node["activation"]:
        return None
    first, second = node.operands
    logarithm = second.made_by("LOG") if node.kind == "SUB" else None
    sum_ = (logarithm.source if logarithm else second).made_by("REDUCE_SUM")
    odds = sum_.source.made_by("EXP") if sum_ else None
    difference = odds.source.made_by("SUB") if odds else None
    peak = difference.operands[1].made_by("REDUCE_MAX") if difference else None
    if not (sum_ and odds and difference and peak) or (node.kind == "SUB" and not logarithm):
        return None
    along = sum_.attrs == peak.attrs and sum_["keep_dims"] and not sum_.parameters and len(sum_["axes"]) == 1
    if not along or peak.source is not difference.source or first is not (odds if logarithm else sum_).source:
        return None
    return peak.source.apply("LOG_SOFTMAX" if logarithm else "SOFTMAX", axis=sum_["axes"][0])


def layer_normalization(node: Node) -> Value | None:
    """Finds `(x - mean) / sqrt(variance + epsilon)`. Its scale and bias are folded in afterwards."""
    if node.kind not in ("DIV", "MUL") or node["activation"] or not node.types[0].kind.is_float:
        return None
    for centred, spread in (node.operands, node.operands[::-1])[: 2 if node.kind == "MUL" else 1]:
        difference, root = centred.made_by("SUB"), spread.made_by("SQRT" if node.kind == "DIV" else "RSQRT")
        shifted = constant_operand(root.source.made_by("ADD")) if root else None
        if not difference or not shifted or shifted[1].size != 1:
            continue
        (x, mean), (variance, epsilon) = difference.operands, shifted
        first, second = _trailing_mean(mean), _trailing_mean(variance)
        if not first or not second or first != (x, second[1]) or epsilon.ndim > x.rank:
            continue
        extents = [dim for dim in x.dims[-first[1] :] if isinstance(dim, int)]
        squares = _product(second[0]).equals(1.0, _Product(1.0, Counter({centred: 2})))
        if squares and len(extents) == first[1] and x.builder.allowance.take(4 * math.prod(extents)):
            return x.apply("LAYER_NORMALIZATION", np.ones(extents), epsilon=float(epsilon.item()))
    return None


def rms_normalization(node: Node) -> Value | None:
    """Finds `x / sqrt(mean square + epsilon)`. Its scale is folded in afterwards.

    In float16 the file's squares overflow from 256 on, which the operation's do not, so that stays as it is.
    """
    if node.kind not in ("DIV", "MUL") or node["activation"] or node.types[0].kind is not Kind.FLOAT32:
        return None
    for x, spread in (node.operands, node.operands[::-1])[: 2 if node.kind == "MUL" else 1]:
        radicand = _base(spread, 0.5 if node.kind == "DIV" else -0.5)
        shifted = constant_operand(radicand.made_by("ADD")) if radicand else None
        mean = _trailing_mean(shifted[0]) if shifted and shifted[1].size == 1 else None
        if not shifted or not mean or spread.type.rank != x.type.rank or mean[0].known_dims != x.known_dims:
            continue
        extents = [dim for dim in x.dims[-mean[1] :] if isinstance(dim, int)]
        squares = _product(mean[0], keeping=x).equals(1.0, _Product(1.0, Counter({x: 2})))
        if squares and len(extents) == mean[1] and x.builder.allowance.take(4 * math.prod(extents)):
            return x.apply("RMS_NORMALIZATION", np.ones(extents), epsilon=float(shifted[1].item()))
    return None


def centred_rms(node: Node) -> Value | None:
    """A layer normalisation whose second half was found before its first could be seen."""
    difference = node.source.made_by("SUB") if node.kind == "RMS_NORMALIZATION" else None
    if not difference or _trailing_mean(difference.operands[1]) != (
        difference.source,
        node.operands[1].type.rank,
    ):
        return None
    return difference.source.apply("LAYER_NORMALIZATION", node.operands[1], epsilon=node["epsilon"])


def _base(value: Value, exponent: float) -> Value | None:
    """What this is a power of, for an exponent of plus or minus a half."""
    if node := value.made_by("SQRT" if exponent > 0 else "RSQRT"):
        return node.source
    if (node := value.made_by("POW")) and scalar(node.operands[1], node.source) == exponent:
        return node.source
    if (node := value.made_by("DIV")) and exponent < 0 and scalar(*node.operands) == 1:
        return _base(node.operands[1], -exponent)
    return None


def _trailing_mean(value: Value) -> tuple[Value, int] | None:
    """What this is the mean of, and over how many of the last axes, which it keeps.

    LiteRT's converter writes it as a scaled sum, and may put the axes back by reshaping.
    """
    inner, factor = value, 1.0
    for _ in range(_MAX_DEPTH):
        if scaled := scaling(inner.node):
            inner, factor = scaled[0], factor * scaled[1]
        elif reshaping := inner.made_by(*RESHAPES):
            inner = reshaping.source
    node = inner.made_by("MEAN", "REDUCE_SUM")
    if not node or node.parameters or not (dims := node.source.known_dims):
        return None
    axes = sorted({axis % len(dims) for axis in node["axes"]})
    first = len(dims) - len(axes)
    if not axes or axes[0] != first or value.known_dims != (*dims[:first], *[1] * len(axes)):
        return None
    count = product(dims[first:]) if node.kind == "REDUCE_SUM" else 1
    is_mean = isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-6)
    return (node.source, len(axes)) if is_mean else None
