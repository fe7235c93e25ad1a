"""Operators whose weights are quantised in blocks."""

from typing import Any

import numpy as np

from nnsched.core.errors import concerning, require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.tflite.node import Node
from nnsched.model.tflite.reader import FileTensor, Operator, Subgraph

_WEIGHTS_SLOTS = {"FULLY_CONNECTED": 1, "EMBEDDING_LOOKUP": 1, "DEQUANTIZE": 0}
_BITS = {"INT2": 2, "INT4": 4, "INT8": 8}

Operands = list[int | None]


def blockwise_position(subgraph: Subgraph, operator: Operator) -> int | None:
    """That of the operator's weights, if they are a matrix in blocks along its rows."""
    slot = None if operator.is_custom else _WEIGHTS_SLOTS.get(operator.origin.name)
    position = operator.inputs[slot] if slot is not None and slot < len(operator.inputs) else None
    return position if position is not None and _is_blockwise_matrix(subgraph.tensors[position]) else None


def _is_blockwise_matrix(tensor: FileTensor) -> bool:
    blocks = tensor.quantization.blocks
    if not blocks or blocks.shape[:-1] not in ((), (1,)) or not tensor.data or tensor.sparsity:
        return False
    return tensor.type in _BITS and len(tensor.shape) == 2 and tensor.shape[1] * _BITS[tensor.type] % 8 == 0


def _matrix(node: Node, position: int) -> tuple[Operands, dict[str, Any]]:
    scope, stored = node.scope, node.scope.subgraph.tensors[position]
    blocks, (rows, depth), bits = stored.quantization.blocks, stored.shape, _BITS[stored.type]
    assert blocks

    def by_row(source: int, name: str, kind: Kind | None = None) -> int:
        require(0 <= source < len(scope.subgraph.tensors), f"its {name} are in no tensor")
        value = node.value(scope.read(source))
        require(
            value is not None and value.size % rows == 0, f"its {name} must be a constant with {rows} rows"
        )
        assert value is not None
        kind = kind or scope.stored_type(source).kind
        value = np.asarray(value.reshape(rows, -1), kind.dtype)
        return scope.add(TensorType(kind, value.shape), scope.subgraph.tensors[source].name, value)

    with concerning(scope.describe(position)):
        size = rows * depth * bits // 8
        require(min(rows, depth) > 0, "it must not be empty")
        require(len(stored.data) >= size, f"it needs {size:,} bytes, but has {len(stored.data):,}")
        scope.conversion.charge(size)
        data = np.frombuffer(stored.data[:size], np.int8).reshape(rows, -1)
        codes, scales = (
            scope.add(TensorType(Kind.INT8, data.shape), stored.name, data),
            by_row(blocks.scales, "scales"),
        )
        # Converters that have no zero points write -1, or leave the field at 0.
        has_zeros = blocks.zero_points > 0
        zeros = by_row(blocks.zero_points, "zero points", node.type(scales).kind) if has_zeros else None
    return [codes, scales, zeros], {"depth": depth, "bits": bits, "block_size": blocks.shape[-1]}


def convert(node: Node, position: int) -> None:
    operands, attrs = _matrix(node, position)
    if node.name == "FULLY_CONNECTED":
        _product(node, operands, attrs | {"round_input": True})
    else:
        node.finish(
            "BLOCKWISE_GATHER", [node.input(0) if node.name != "DEQUANTIZE" else None, *operands], **attrs
        )


def as_product_of_dequantized(node: Node) -> bool:
    """Converts a FULLY_CONNECTED, if it reads such weights through a DEQUANTIZE. Its input is not rounded."""
    weights = node.input(1)
    if node.value(weights) is not None:
        return False
    maker = next((each for each in reversed(node.scope.operations) if weights in each.outputs), None)
    if not maker or maker.kind != "BLOCKWISE_GATHER" or maker.inputs[0] is not None:
        return False
    _product(node, list(maker.inputs[1:]), dict(maker.attrs))
    return True


def _product(node: Node, operands: Operands, attrs: dict[str, Any]) -> None:
    x = node.input(0)
    if node.option("weights_format"):
        node.lack("FULLY_CONNECTED with shuffled weights")
    if not node.option("keep_dims"):
        x = node.compute("RESHAPE", [x], node.type(x), shape=(-1, attrs["depth"]))
    inputs = [x, *operands, node.optional(2)]
    node.finish("BLOCKWISE_FULLY_CONNECTED", inputs, activation=node.option("activation"), **attrs)
