"""Folds constant arithmetic into weights, and drops operations that change nothing."""

import numpy as np

from nnsched.graph.types import Array, Kind
from nnsched.model.optimize.movement import RESHAPES, reshaped
from nnsched.model.optimize.shapes import ELEMENTWISE, inferred_dims
from nnsched.model.optimize.values import Node, Value, constant_operand
from nnsched.ops.calls import make_call
from nnsched.ops.reference import run_call
from nnsched.ops.registry import kinds_with, signature_of
from nnsched.ops.signature import Trait

_LAYERS = kinds_with(Trait.LAYER) - {"BATCH_MATMUL", "BLOCKWISE_FULLY_CONNECTED"}
"""Those whose inputs are data, weights and a bias."""
NORMALIZATIONS = ("LAYER_NORMALIZATION", "RMS_NORMALIZATION")
"""Those that have a scale for each channel."""
_LARGEST_AMOUNT = 2.0**20
"""Beyond this a constant is a mask or a trick of rounding. Inside a sum it would overflow or cancel."""


def ahead_of_reshape(node: Node) -> Value | None:
    """Does arithmetic before a reshaping that keeps the channels last, which brings it next to its layer."""
    variables = [value for value in node.operands if value.array is None]
    reshapes = [each for value in variables if (each := value.made_by(*RESHAPES))]
    if node.kind not in ELEMENTWISE or not reshapes or len(reshapes) < len(variables):
        return None
    before, after = reshapes[0].source.known_dims, variables[0].known_dims
    if not before or not after or before[-1] != after[-1] or node.types[0].rank != len(after):
        return None
    if any(
        (each.source.known_dims, value.known_dims) != (before, after)
        for each, value in zip(reshapes, variables, strict=True)
    ):
        return None
    inputs = []
    for value in node.operands:
        if value.array is None:
            inputs.append(reshapes[variables.index(value)].source)
        elif (
            set(value.dims[:-1]) - {1} or value.dims[-1:] not in ((), (1,), after[-1:]) or value.type.channels
        ):
            return None
        else:
            inputs.append(reshaped(value, value.dims[-1:]))
    result = node.redone(*inputs)
    return reshapes[0].redone(result, to=result.type)


def affine(node: Node) -> Value | None:
    """Arithmetic with a constant for each channel, of which batch normalisation is two steps."""
    if node.kind not in ("ADD", "SUB", "MUL", "DIV") or node["activation"] or not node.types[0].kind.is_float:
        return None
    operands = constant_operand(node)
    if not operands or operands[0].uses > 1:
        return None
    result, constant = operands
    layer = result.made_by(*_LAYERS, *NORMALIZATIONS)
    if not layer or constant.ndim > (result.type.rank or 1) or layer["nchw"]:
        return None
    weights, bias = layer.operands[1], layer.inputs[2] if len(layer.inputs) > 2 else None
    if weights.array is None or (bias and bias.array is None):
        return None
    if layer.kind == "RMS_NORMALIZATION" and node.kind in ("ADD", "SUB"):
        return None
    last = layer.kind in ("DEPTHWISE_CONV_2D", *NORMALIZATIONS)
    channels = weights.array.shape if layer.kind in NORMALIZATIONS else (weights.array.shape[-last],)
    if (amounts := _by_channel(constant, channels)) is None:
        return None
    with np.errstate(all="ignore"):
        amounts = 1 / amounts if node.kind == "DIV" else -amounts if node.kind == "SUB" else amounts
    if not (np.abs(amounts) <= _LARGEST_AMOUNT).all():
        return None
    offsets = np.zeros(channels) if bias is None or bias.array is None else bias.array.astype(np.float64)
    if node.kind in ("ADD", "SUB"):
        shifted = _faithful(result, offsets + amounts)
        return shifted and layer.redone(layer.source, weights, shifted)
    if not weights.kind.is_float or not result.builder.allowance.take(weights.array.nbytes):
        return None
    with np.errstate(invalid="ignore"):
        factors = amounts if last else amounts.reshape(-1, *[1] * (weights.rank - 1))
        scaled, shifted = _faithful(weights, weights.array * factors), _faithful(result, offsets * amounts)
    return scaled and shifted and layer.redone(layer.source, scaled, *([shifted] if bias else []))


def _faithful(like: Value, numbers: Array) -> Value | None:
    """A finite constant. In float16 it must be exact, since kernels would do the arithmetic in float32."""
    constant = like.like(numbers)
    assert constant.array is not None
    is_close = like.kind is not Kind.FLOAT16 or np.array_equal(constant.array, numbers)
    return constant if is_close and np.isfinite(constant.array).all() else None


def _by_channel(constant: Array, channels: tuple[int, ...]) -> Array | None:
    """Its values along the last axes, if it varies along no other."""
    shape = (1,) * len(channels) + constant.shape
    leading, trailing = shape[: -len(channels)], shape[-len(channels) :]
    if set(leading) - {1} or any(
        own not in (1, extent) for own, extent in zip(trailing, channels, strict=True)
    ):
        return None
    return np.broadcast_to(constant.reshape(trailing).astype(np.float64), channels)


def neutral(node: Node) -> Value | None:
    """Multiplication by one."""
    operands = constant_operand(node) if node.kind in ("MUL", "DIV") and not node["activation"] else None
    if not operands or node.types[0].kind.is_quantized or operands[1].ndim > (operands[0].type.rank or 0):
        return None
    return operands[0] if operands[1].size == 1 and operands[1].item() == 1 else None


def foregone_selection(node: Node) -> Value | None:
    """A choice whose condition is a constant that is the same throughout."""
    condition = node.source.array if node.kind == "SELECT" else None
    if condition is None or condition.any() != condition.all():
        return None
    chosen = node.operands[1 if condition.all() else 2]
    (dims,) = inferred_dims(node)
    fits = dims is not None and chosen.known_dims == dims and not chosen.kind.is_quantized
    return chosen if fits else None


def real_weights(node: Node) -> Value | None:
    """A device may round the input of a hybrid layer, so only one whose input is rounded already stays so."""
    if node.kind not in _LAYERS or not node.source.kind.is_float or not node.operands[1].kind.is_quantized:
        return None
    if node.kind == "FULLY_CONNECTED" and node.source.made_by("ROUND_TO_8_BITS"):
        return None
    return node.redone(node.source, node.operands[1].apply("DEQUANTIZE", to=node.source.kind))


def real_matrix(node: Node) -> Value | None:
    """Blockwise weights that no product or look-up took as they were, and that each run would widen again."""
    if node.kind != "BLOCKWISE_GATHER" or node.inputs[0] or any(each.array is None for each in node.operands):
        return None
    builder, signature = node.source.builder, signature_of(node.kind)
    call = make_call(signature, [each.type if each else None for each in node.inputs], node.types, node.attrs)
    if not builder.allowance.take(call.output.nbytes):
        return None
    (matrix,) = run_call(signature, call, [each.array if each else None for each in node.inputs])
    return builder.constant(matrix, call.output)
