"""How each builtin operator becomes operations of the graph."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nnsched.core.errors import require
from nnsched.graph.types import Kind, Rounding, TensorType
from nnsched.model.tflite import blockwise, control, recurrent, spectra
from nnsched.model.tflite.node import Node
from nnsched.ops.families.hashing import Projection
from nnsched.ops.registry import signature_of
from nnsched.ops.windows import Padding

Converter = Callable[[Node], None]

_PADDINGS = {0: Padding.SAME, 1: Padding.VALID}
_PROJECTIONS = {1: Projection.SPARSE, 2: Projection.DENSE}
_WEIGHTS = ("filter", "weights", "values")


def _convert(node: Node, kind: str = "", operands: str = "", **fixed: Any) -> None:
    """The usual case: one operation, of the operator's own name unless `kind` gives another.

    `operands` says what each of the operator's inputs is to that operation, an input or an attribute,
    where that is not just its own inputs in order. Options become the attributes of the same name.
    `fixed` overrules attributes and inputs, by name.
    """
    kind = kind or node.name
    signature, count = signature_of(kind), len(node.operator.inputs)
    attrs = {name: value for name, value in node.operator.options.items() if name in signature.attrs}
    attrs["activation"] = node.option("activation")
    if "padding" in attrs:
        require(attrs["padding"] in _PADDINGS, f"there is no padding scheme {attrs['padding']}")
        attrs["padding"] = _PADDINGS[attrs["padding"]]
    if "to_scalar" in signature.attrs:
        attrs["to_scalar"] = True
    if signature.is_variadic:
        node.finish(kind, [node.input(slot) for slot in range(count)], **attrs)
        return
    names = operands.split() or signature.input_names
    require(count <= len(names), f"it takes {len(names)} inputs, not {count}")
    inputs: dict[str, int] = {}
    for slot, name in enumerate(names):
        if name in signature.attrs:
            attrs[name] = node.attribute(kind, name, node.input(slot))
        elif name in signature.input_names and (node.has(slot) or name not in signature.optional):
            inputs[name] = node.weights(slot) if name in _WEIGHTS else node.input(slot)
    inputs |= {name: fixed.pop(name) for name in signature.input_names if name in fixed}
    node.finish(kind, [inputs.get(name) for name in signature.input_names], **attrs | fixed)


def _as(kind: str = "", operands: str = "", **fixed: Any) -> Converter:
    return partial(_convert, kind=kind, operands=operands, **fixed)


def _depths(node: Node) -> tuple[int, int]:
    """The channels of a convolution's input and of its filter, or 0 where the file does not tell."""
    image, filter_ = node.stored(0).shape, node.stored(1).shape
    is_known = len(image) == len(filter_) == 4 and -1 not in node.stored(0).shape_signature[3:]
    return (image[3], filter_[3]) if is_known else (0, 0)


def _conv(node: Node) -> None:
    depth, filter_depth = _depths(node)
    if 0 < filter_depth < depth:
        _convert(node, "GROUPED_CONV_2D", groups=depth // filter_depth)
    else:
        _convert(node)


def _depthwise_conv(node: Node) -> None:
    """The shapes overrule the stored multiplier, which some converters leave at 0."""
    depth, filter_depth = _depths(node)
    multiplier = filter_depth // depth if depth > 0 else node.option("depth_multiplier") or 1
    _convert(node, depth_multiplier=multiplier)


def _fully_connected(node: Node) -> None:
    if node.option("weights_format"):
        node.lack("FULLY_CONNECTED with shuffled weights")
    if blockwise.as_product_of_dequantized(node):
        return
    source, depth = node.type(node.input(0)), node.stored(1).shape[-1:]
    is_hybrid = source.kind is Kind.FLOAT32 and node.type(node.input(1)).kind.is_quantized
    if is_hybrid and node.stored(0).shape[-1:] == depth and depth:
        _convert(node, input=node.compute("ROUND_TO_8_BITS", [node.input(0)], source, by_row=True))
    else:
        _convert(node)


def _div(node: Node) -> None:
    _convert(node, truncate=node.output_type.kind in (Kind.INT32, Kind.INT64))


def _quantize(node: Node) -> None:
    """LiteRT's default kernels round floats to the even step, but change a scale in fixed point."""
    node.output_positions(1)
    _convert(node)
    if node.type(node.input(0)).kind.is_float:
        tensors, index = node.scope.tensors, node.scope.operations[-1].outputs[0]
        tensors[index] = replace(tensors[index], type=replace(node.type(index), rounding=Rounding.LITERT))


def _reshape(node: Node) -> None:
    """Early converters put the shape in the options, with [0] for a scalar."""
    if node.has(1) and (len(node.stored(1).shape) == 1 or not node.option("shape")):
        _convert(node, operands="input shape")
    else:
        shape = node.option("shape", ())
        _convert(node, operands="input _", shape=() if shape == (0,) else shape)


def _resize(node: Node) -> None:
    height, width = node.pair(1, "the size")
    _convert(node, operands="input _", height=height, width=width)


def _pad(node: Node) -> None:
    kind, operands = ("PAD_V2", "input paddings pad_value") if node.has(2) else ("PAD", "input paddings _")
    _convert(node, kind, operands)


def _select(node: Node) -> None:
    """Unlike SELECT_V2, it lets a vector of conditions pick whole rows."""
    condition, rank = node.input(0), len(node.stored(1).shape)
    if len(node.stored(0).shape) == 1 < rank:
        condition = node.compute("RESHAPE", [condition], node.type(condition), shape=(-1, *[1] * (rank - 1)))
    node.finish("SELECT", [condition, node.input(1), node.input(2)])


def _lsh_projection(node: Node) -> None:
    code = node.option("projection")
    require(code in _PROJECTIONS, f"there is no projection type {code}")
    _convert(node, projection=_PROJECTIONS[code])


def _densify(node: Node) -> None:
    """A sparse constant is already dense once it has been read."""
    (position,) = node.output_positions(1)
    node.scope.bind(position, node.input(0))


def _hashtable_lookup(node: Node) -> None:
    found, hits = node.output_positions(2)
    flags = node.scope.add(TensorType(Kind.QUINT8, None, scale=1.0))
    node.emit(node.name, [node.input(slot) for slot in range(3)], [node.scope.define(found), flags], {})
    node.emit("CAST", [flags], [node.scope.define(hits)], {})


_ALIKE = """
    ABS ADD ADD_N ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BITCAST BITWISE_XOR BROADCAST_ARGS CAST CEIL
    CONCATENATION COS DEPTH_TO_SPACE DEQUANTIZE DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD GATHER GATHER_ND GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D
    LEAKY_RELU LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MATRIX_DIAG MATRIX_SET_DIAG MAX_POOL_2D MAXIMUM MINIMUM MUL NEG
    NOT_EQUAL PACK POW PRELU RANK RELU RELU6 RELU_0_TO_1 REVERSE_SEQUENCE RIGHT_SHIFT ROUND RSQRT
    SEGMENT_SUM SHAPE SIGN SIN SOFTMAX SPACE_TO_DEPTH SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE SUB TANH UNIQUE
    UNPACK WHERE ZEROS_LIKE
"""
"""Operators whose name and inputs are those of an operation."""
_SUPPRESSION = "boxes scores max_output_size iou_threshold score_threshold"

BUILTINS: Mapping[str, Converter] = {
    **dict.fromkeys(_ALIKE.split(), _convert),
    **spectra.CONVERTERS,
    "ARG_MAX": _as("ARGMAX", "input axis"),
    "ARG_MIN": _as("ARGMIN", "input axis"),
    "ASSIGN_VARIABLE": control.convert_assign_variable,
    "BATCH_TO_SPACE_ND": _as(operands="input block_shape crops"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": recurrent.convert,
    "BIDIRECTIONAL_SEQUENCE_RNN": recurrent.convert,
    "BROADCAST_TO": _as(operands="input shape"),
    "CALL_ONCE": control.convert_call_once,
    "CONV_2D": _conv,
    "CUMSUM": _as(operands="input axis"),
    "DENSIFY": _densify,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "DIV": _div,
    "EXPAND_DIMS": _as(operands="input axis"),
    "FILL": _as(operands="shape value"),
    "FULLY_CONNECTED": _fully_connected,
    "HASHTABLE_LOOKUP": _hashtable_lookup,
    "IF": control.convert_if,
    "LSH_PROJECTION": _lsh_projection,
    "LSTM": recurrent.convert,
    "MEAN": _as(operands="input axes"),
    "MIRROR_PAD": _as(operands="input paddings"),
    "NON_MAX_SUPPRESSION_V4": _as("NON_MAX_SUPPRESSION", _SUPPRESSION),
    "NON_MAX_SUPPRESSION_V5": _as("NON_MAX_SUPPRESSION", f"{_SUPPRESSION} sigma"),
    "ONE_HOT": _as(operands="indices depth on_value off_value"),
    "PAD": _pad,
    "PADV2": _pad,
    "QUANTIZE": _quantize,
    "RANGE": _as(operands="start limit delta"),
    "READ_VARIABLE": control.convert_read_variable,
    "REDUCE_ALL": _as(operands="input axes"),
    "REDUCE_ANY": _as(operands="input axes"),
    "REDUCE_MAX": _as(operands="input axes"),
    "REDUCE_MIN": _as(operands="input axes"),
    "REDUCE_PROD": _as(operands="input axes"),
    "RELU_N1_TO_1": _as("RELU1"),
    "RESHAPE": _reshape,
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "REVERSE_V2": _as("REVERSE", "input axes"),
    "RNN": recurrent.convert,
    "SCATTER_ND": _as(operands="indices updates shape"),
    "SELECT": _select,
    "SELECT_V2": _as("SELECT"),
    "SLICE": _as(operands="input begin size"),
    "SPACE_TO_BATCH_ND": _as(operands="input block_shape paddings"),
    "SPARSE_TO_DENSE": _as(operands="indices output_shape values default_value"),
    "SPLIT": _as(operands="axis input"),
    "SPLIT_V": _as(operands="input size_splits axis"),
    "STABLEHLO_COMPOSITE": control.convert_composite,
    "STRIDED_SLICE": _as(operands="input begin end strides"),
    "SUM": _as("REDUCE_SUM", "input axes"),
    "SVDF": recurrent.convert,
    "TILE": _as(operands="input multiples"),
    "TOPK_V2": _as(operands="input k", lower_index_first=True),
    "TRANSPOSE": _as(operands="input perm"),
    "TRANSPOSE_CONV": _as("TRANSPOSE_CONV_2D", "output_shape filter input bias"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.convert,
    "UNIDIRECTIONAL_SEQUENCE_RNN": recurrent.convert,
    "VAR_HANDLE": control.convert_var_handle,
    "WHILE": control.convert_while,
}
