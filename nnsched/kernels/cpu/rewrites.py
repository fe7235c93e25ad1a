"""Restates operations that have no kernel of their own in terms of those that do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.types import Array, ChannelScales, Extents, Kind, TensorType
from nnsched.kernels.cpu.layers.layer import CONVOLUTIONS, is_layer
from nnsched.kernels.cpu.places import Site, is_real
from nnsched.kernels.cpu.rules.statistics import NORMALIZATIONS, POOLS
from nnsched.ops.calls import is_concrete, make_call, output_types
from nnsched.ops.families import transposed_convolution
from nnsched.ops.families.dense import dense_geometry
from nnsched.ops.registry import signature_of
from nnsched.ops.windows import Sweep


class Draft:
    """Each operation that is added may be rewritten in its turn."""

    def __init__(self, graph: Graph) -> None:
        self.tensors, self.operations = list(graph.tensors), list[Operation]()
        self._graph = replace(graph, tensors=self.tensors)  # type: ignore[arg-type]

    def keep(self, operation: Operation) -> None:
        inputs = [None if index is None else self.type(index) for index in operation.inputs]
        call = make_call(
            signature_of(operation.kind), inputs, list(map(self.type, operation.outputs)), operation.attrs
        )
        self._origin, rewrite = operation.origin, REWRITES.get(operation.kind)
        workable = is_concrete(call) and all(
            type_.is_static and type_.size for type_ in (*call.inputs, *call.outputs) if type_
        )
        if not (rewrite and workable and rewrite(self, Site(self._graph, operation, call))):
            self.operations.append(operation)

    def type(self, index: int) -> TensorType:
        return self.tensors[index].type

    def tensor(self, type_: TensorType, value: Array | None = None) -> int:
        self.tensors.append(Tensor(type_, value=value))
        return len(self.tensors) - 1

    def number(self, value: float) -> int:
        return self.tensor(_FLOAT.with_shape(()), np.array(value, np.float32))

    def add(self, kind: str, *inputs: int | None, to: int | TensorType | None = None, **attrs: Any) -> int:
        """`to` is the output, or its type apart from the shape; by default that of the first input."""
        types = [None if index is None else self.type(index) for index in inputs]
        if not isinstance(to, int):
            signature, like = signature_of(kind), to or types[0]
            assert like
            to = self.tensor(output_types(signature, make_call(signature, types, [like], attrs))[0])
        self.keep(Operation(kind, inputs, (to,), attrs, self._origin))
        return to

    def convert(self, index: int, to: int | TensorType) -> int:
        source, result = self.type(index), self.type(to) if isinstance(to, int) else to
        kind = (
            "QUANTIZE" if result.kind.is_quantized else "DEQUANTIZE" if source.kind.is_quantized else "CAST"
        )
        return (
            self.add(kind, index, to=to) if isinstance(to, int) or source.kind is not result.kind else index
        )


_FLOAT = TensorType(Kind.FLOAT32, None)


def rewritten(graph: Graph) -> Graph:
    draft = Draft(graph)
    for operation in graph.operations:
        draft.keep(operation)
    return replace(graph, tensors=tuple(draft.tensors), operations=tuple(draft.operations))


def _between_transposes(draft: Draft, site: Site, order: Sequence[int], **changed: Any) -> bool:
    operation = site.operation
    turned = draft.add("TRANSPOSE", site.source(), perm=tuple(order))
    result = draft.tensor(
        site.call.output.with_shape(tuple(site.call.output.extents[axis] for axis in order))
    )
    draft.add(operation.kind, turned, *operation.inputs[1:], to=result, **{**operation.attrs, **changed})
    draft.add("TRANSPOSE", result, to=site.result, perm=tuple(np.argsort(order).tolist()))
    return True


def _channels_last(draft: Draft, site: Site) -> bool:
    if not site.call["nchw"]:
        return False
    order, shape = (0, 2, 3, 1), site.call.attrs.get("output_shape")
    changed = {"output_shape": tuple(shape[axis] for axis in order)} if shape else {}
    return _between_transposes(draft, site, order, nchw=False, **changed)


def _axis_last(draft: Draft, site: Site) -> bool:
    *others, last = axes = range(len(site.call.shape()))
    axis = axes[site.call["axis"]]
    return axis != last and _between_transposes(
        draft, site, [*others[:axis], *axes[axis + 1 :], axis], axis=-1
    )


def _transposed_convolution(draft: Draft, site: Site) -> bool:
    """A plain convolution gives each input pixel's block of outputs as channels, to be spread out."""
    if _channels_last(draft, site):
        return True
    call, filter_, bias = site.call, site.constant(1), site.constant(2)
    shape = transposed_convolution.geometry(call)
    down, across, weights = shape.down, shape.across, call.input(1)
    if (
        filter_ is None
        or not site.are_constant([2])
        or down.stride > down.taps
        or across.stride > across.taps
    ):
        return False
    (height, top, bottom), (width, left, right) = _blocks(down), _blocks(across)
    margins = (0, 0), (0, height * down.stride - down.taps), (0, width * across.stride - across.taps), (0, 0)
    split = np.pad(filter_, margins, constant_values=weights.zero_point)
    split = split.reshape(shape.outputs, height, down.stride, width, across.stride, shape.inputs)[
        :, ::-1, :, ::-1
    ]
    filter_, phases = (
        split.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, shape.inputs),
        down.stride * across.stride,
    )
    channels = weights.channels and ChannelScales(0, weights.channels.scales * phases)
    blocks = draft.add(
        "CONV_2D",
        site.source(),
        draft.tensor(replace(weights, shape=filter_.shape, channels=channels), filter_),
        None
        if bias is None
        else draft.tensor(call.input(2).with_shape((len(filter_),)), np.tile(bias, phases)),
        to=call.output,
        activation=call["activation"],
        pad_top=top,
        pad_bottom=bottom,
        pad_left=left,
        pad_right=right,
    )
    batch, rows, columns, _ = draft.type(blocks).extents
    spread = draft.add(
        "RESHAPE", blocks, shape=(batch, rows, columns, down.stride, across.stride * shape.outputs)
    )
    spread = draft.add("TRANSPOSE", spread, perm=(0, 1, 3, 2, 4))
    whole: Extents = batch, rows * down.stride, columns * across.stride, shape.outputs
    if whole == shape.output_shape and down.before == across.before == 0:
        draft.add("RESHAPE", spread, to=site.result, shape=whole)
    else:
        begin = 0, down.before, across.before, 0
        draft.add(
            "SLICE",
            draft.add("RESHAPE", spread, shape=whole),
            to=site.result,
            begin=begin,
            size=shape.output_shape,
        )
    return True


def _blocks(sweep: Sweep) -> tuple[int, int, int]:
    """Along one axis, the plain convolution's taps and its padding before and after."""
    taps, blocks = (
        math.ceil(sweep.taps / sweep.stride),
        math.ceil((sweep.before + sweep.source) / sweep.stride),
    )
    return taps, taps - 1, max(0, blocks - sweep.target)


def _matmul(draft: Draft, site: Site) -> bool:
    call, (x, y) = site.call, site.operation.reads
    if call["adj_x"]:
        *batch, rows, columns = range(len(call.shape()))
        draft.add(
            "BATCH_MATMUL",
            draft.add("TRANSPOSE", x, perm=(*batch, columns, rows)),
            y,
            to=site.result,
            adj_y=call["adj_y"],
        )
        return True
    if (
        is_layer(site)
        or not all(map(is_real, call.inputs))
        or call.input(0).kind is call.input(1).kind is Kind.FLOAT32
    ):
        return False
    draft.convert(
        draft.add("BATCH_MATMUL", draft.convert(x, _FLOAT), draft.convert(y, _FLOAT), adj_y=call["adj_y"]),
        site.result,
    )
    return True


def _dense_with_late_weights(draft: Draft, site: Site) -> bool:
    if is_layer(site) or any(type_ and type_.kind is not Kind.FLOAT32 for type_ in site.call.inputs):
        return False
    shape, bias = dense_geometry(site.call), site.input(2)
    rows = draft.add("RESHAPE", site.source(), shape=(shape.rows, shape.depth))
    sums = draft.add("BATCH_MATMUL", rows, site.source(1), adj_y=True)
    sums = draft.add(
        "ADD", sums, draft.number(0) if bias is None else bias, activation=site.call["activation"]
    )
    draft.add("RESHAPE", sums, to=site.result, shape=site.call.output.extents)
    return True


def _instance_normalization(draft: Draft, site: Site) -> bool:
    call, image = site.call, draft.convert(site.source(), _FLOAT)
    plane: dict[str, Any] = {"axes": (2, 3) if call["nchw"] else (1, 2), "keep_dims": 1}
    centred = draft.add("SUB", image, draft.add("MEAN", image, **plane))
    variance = draft.add("MEAN", draft.add("SQUARE", centred), **plane)
    deviation = draft.add("SQRT", draft.add("ADD", variance, draft.number(call["epsilon"])))
    scaled = draft.add("MUL", centred, draft.add("DIV", draft.number(call["gamma"]), deviation))
    draft.convert(draft.add("ADD", scaled, draft.number(call["beta"])), site.result)
    return True


REWRITES: dict[str, Callable[[Draft, Site], bool]] = {
    **dict.fromkeys((*CONVOLUTIONS, *POOLS, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _channels_last),
    **dict.fromkeys(NORMALIZATIONS, _axis_last),
    "TRANSPOSE_CONV_2D": _transposed_convolution,
    "BATCH_MATMUL": _matmul,
    "FULLY_CONNECTED": _dense_with_late_weights,
    "INSTANCE_NORMALIZATION": _instance_normalization,
}
