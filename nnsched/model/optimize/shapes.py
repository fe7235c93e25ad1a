"""The shapes of outputs while some extents or attributes are unknown.

Signatures need all of them known. These rules check little: the signatures do that when a step is
specialised.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nnsched.core.errors import require
from nnsched.graph.limits import MAX_RANK
from nnsched.model.optimize.extents import (
    Dim,
    Dims,
    Unknown,
    at_most,
    broadcast,
    exact_quotient,
    product,
    total,
    unknown,
)
from nnsched.model.optimize.values import Items, Node, Value
from nnsched.ops.numeric import normalized_axis
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait
from nnsched.ops.windows import Padding

ELEMENTWISE = kinds_with(Trait.ELEMENTWISE)
REDUCTIONS = kinds_with(Trait.REDUCTION)
ALONG_ONE_AXIS = kinds_with(Trait.ALONG_AXIS)
CONVOLUTIONS = kinds_with(Trait.CONVOLUTION)
POOLS = kinds_with(Trait.POOL)
PADS = kinds_with(Trait.PAD)


def inferred_dims(node: Node) -> Sequence[Dims | None]:
    if node.kind in _WITHOUT_RANKS or all(value.known_dims is not None for value in node.operands):
        if node.kind in ("SPLIT", "SPLIT_V"):
            return _split(node)
        if rule := _RULES.get(node.kind):
            return [rule(node)] * len(node.types)
    return [None] * len(node.types)


def listed(attribute: Any) -> Items | None:
    """What is known of a list of integers, if its length is."""
    if attribute is None:
        return None
    if not isinstance(attribute, Value):
        require(not any(isinstance(each, tuple) for each in attribute), "it needs a list, not a table")
        return tuple(attribute)
    short = attribute.type.is_static and attribute.type.size <= 2 * MAX_RANK
    return attribute.items or ((None,) * attribute.type.size if short else None)


def reshaped_dims(source: Dims | None, target: Items, copy_zeros: bool) -> Dims:
    """Resolves the 0s and the -1 in the target of a RESHAPE."""
    negative = [item for item in target if isinstance(item, int) and item < 0]
    require(negative in ([], [-1]), "the shape may have one extent of -1, and no other below zero")
    dims = [unknown() if item is None else item for item in target]
    if copy_zeros:
        require(source is None or 0 not in dims[len(source) :], "a 0 in the shape has no extent to copy")
        dims = [(source[at] if source else unknown()) if dim == 0 else dim for at, dim in enumerate(dims)]
    if negative:
        at = dims.index(-1)
        rest = (
            None if source is None else exact_quotient(product(source), product(dims[:at] + dims[at + 1 :]))
        )
        dims[at] = unknown() if rest is None else rest
    return tuple(dims)


def _fresh(rank: int) -> Dims:
    return tuple(unknown() for _ in range(rank))


def _dim(attribute: Any) -> Dim:
    (item,) = attribute.items or [None] if isinstance(attribute, Value) else [attribute]
    return unknown() if item is None else item


def _with(dims: Dims, axis: int, *extents: Dim) -> Dims:
    axis = normalized_axis(axis, len(dims))
    return (*dims[:axis], *extents, *dims[axis + 1 :])


def _stated(node: Node) -> Dims | None:
    items = listed(node["shape"])
    return None if items is None else tuple(map(_dim, items))


def _reshape(node: Node) -> Dims | None:
    items = listed(node["shape"])
    return None if items is None else reshaped_dims(node.source.known_dims, items, node["copy_zeros"])


def _squeeze(node: Node) -> Dims | None:
    if node.parameters or not node["axes"]:
        return None
    axes = {normalized_axis(axis, node.source.rank) for axis in node["axes"]}
    return tuple(dim for axis, dim in enumerate(node.source.dims) if axis not in axes)


def _expand_dims(node: Node) -> Dims:
    dims = node.source.dims
    if node.parameters:
        return _fresh(len(dims) + 1)
    axis = normalized_axis(node["axis"], len(dims) + 1)
    return (*dims[:axis], 1, *dims[axis:])


def _transpose(node: Node) -> Dims | None:
    dims, perm = node.source.known_dims, node["perm"]
    if dims is None or node.parameters:
        return _fresh(len(perm)) if isinstance(perm, tuple) else None
    return dims[::-1] if perm is None else tuple(dims[axis] for axis in perm)


def _concatenation(node: Node) -> Dims:
    columns = list(zip(*(value.dims for value in node.operands), strict=True))
    shared = tuple(next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns)
    return _with(shared, node["axis"], total(columns[normalized_axis(node["axis"], len(columns))]))


def _split(node: Node) -> list[Dims | None]:
    dims, axis, count = node.source.dims, node["axis"], len(node.types)
    equal = [exact_quotient(dims[normalized_axis(axis, len(dims))], count) or unknown()] * count
    sizes = equal if node.kind == "SPLIT" else listed(node["size_splits"]) or [None] * count
    return [_with(dims, axis, _dim(None if size == -1 else size)) for size in sizes]


def _strided_slice(node: Node) -> Dims | None:
    rank = node.source.rank
    begins, ends, strides = (listed(node[name] or (1,) * rank) for name in ("begin", "end", "strides"))
    if any(node[name] for name in ("shrink_axis_mask", "ellipsis_mask", "new_axis_mask", "offset")):
        return None
    if not (begins and ends and strides and len(begins) == len(ends) == len(strides) == rank):
        return _fresh(rank)
    dims = []
    for axis, (dim, begin, end, stride) in enumerate(
        zip(node.source.dims, begins, ends, strides, strict=True)
    ):
        start = "edge" if node["begin_mask"] >> axis & 1 else begin
        stop = "edge" if node["end_mask"] >> axis & 1 else end
        bounds: list[Any] = [None if each == "edge" else each for each in (start, stop, stride)]
        if None in (start, stop, stride):
            dims.append(_dim(None))
        elif isinstance(dim, int) and all(isinstance(each, int | None) for each in bounds):
            dims.append(len(range(dim)[slice(*bounds)]))
        elif isinstance(dim, int) and isinstance(stop, Unknown) and start in ("edge", 0) and stride == 1:
            dims.append(at_most(stop, dim))
        else:
            to_the_end = stop in ("edge", dim) or (isinstance(stop, int) and stop >= 2**31 - 1)
            whole = start in ("edge", 0) and to_the_end and stride == 1
            dims.append(dim if whole else unknown("slice", dim, *bounds))
    return tuple(dims)


def _pad(node: Node) -> Dims:
    if isinstance(node["paddings"], Value):
        return _fresh(node.source.rank)
    return tuple(total((dim, *pair)) for dim, pair in zip(node.source.dims, node["paddings"], strict=True))


def _tile(node: Node) -> Dims:
    multiples = listed(node["multiples"]) or [None] * node.source.rank
    return tuple(product((dim, _dim(times))) for dim, times in zip(node.source.dims, multiples, strict=True))


def _reduction(node: Node) -> Dims | None:
    dims, axes, keep = node.source.dims, node["axes"], node["keep_dims"]
    if isinstance(axes, Value):
        return _fresh(len(dims)) if keep else None
    named = [node["axis"]] if axes is None else axes
    gone = {normalized_axis(axis, len(dims)) for axis in named} if dims else set()
    left = tuple(1 if at in gone else dim for at, dim in enumerate(dims) if keep or at not in gone)
    return left if left or node["to_scalar"] else (1,)


def _swept(node: Node, dim: Dim, axis: str, taps: Dim) -> Dim:
    stride: int = node[f"stride_{axis}"]
    dilation: int = node[f"dilation_{axis}"] or 1
    padding = node["pad_top"] + node["pad_bottom"] if axis == "h" else node["pad_left"] + node["pad_right"]
    if not isinstance(taps, int):
        return unknown()
    growth: int = 0 if node["padding"] == Padding.SAME else padding - (taps - 1) * dilation
    if isinstance(dim, int):
        return (dim + growth - 1) // stride + 1
    return dim if (growth, stride) == (0, 1) else unknown("window", dim, growth, stride)


def _window(node: Node) -> Dims:
    batch, height, width, channels = node.source.known_dims or _fresh(4)
    rows, columns = node["filter_h"], node["filter_w"]
    if node.kind in CONVOLUTIONS:
        first, rows, columns, last = node.operands[1].known_dims or _fresh(4)
        channels = last if node.kind == "DEPTHWISE_CONV_2D" else first
    return batch, _swept(node, height, "h", rows), _swept(node, width, "w", columns), channels


def _resize(node: Node) -> Dims:
    def side(name: str, dim: Dim) -> Dim:
        scale = node[f"{name}_scale"]
        whole = isinstance(scale, float) and scale.is_integer()
        return product((dim, int(scale))) if whole else _dim(node[name])

    batch, height, width, channels = node.source.dims
    return batch, side("height", height), side("width", width), channels


def _depth_to_space(node: Node) -> Dims:
    (batch, *plane, channels), size = node.source.dims, node["block_size"]
    return batch, *(product((dim, size)) for dim in plane), _dim(exact_quotient(channels, size * size))


def _space_to_depth(node: Node) -> Dims:
    (batch, *plane, channels), size = node.source.dims, node["block_size"]
    return batch, *(_dim(exact_quotient(dim, size)) for dim in plane), product((channels, size, size))


def _dense(node: Node) -> Dims | None:
    dims, (units, depth) = node.source.known_dims, node.operands[1].dims
    if not node["keep_dims"]:
        return (dims and exact_quotient(product(dims), depth)) or unknown(), units
    return None if dims is None else (*dims[:-1], units)


def _matmul(node: Node) -> Dims:
    x, y = (value.dims for value in node.operands)
    return (*broadcast(x[:-2], y[:-2]), x[-1 if node["adj_x"] else -2], y[-2 if node["adj_y"] else -1])


def _attention(node: Node) -> Dims:
    query, key, value, *masks = (each.dims for each in node.inputs[:4] if each)
    require(all(len(each) in (3, 4) for each in (query, key, value)), "its inputs must have 3 or 4 axes")
    mask, heads = (1, 1, 1, 1, *(masks[0] if masks else ())), _dim(node["heads"])
    rows = broadcast((query[0], query[-2]), (key[0], 1), (value[0], 1), mask[-4::2])
    side_by_side = 1 if len(value) == 4 else _dim(node["key_heads"] or node["heads"])
    return *rows, _dim(exact_quotient(product((heads, value[-1])), side_by_side))


def _gather_nd(node: Node) -> Dims | None:
    data, indices = (value.dims for value in node.operands)
    return (*indices[:-1], *data[indices[-1] :]) if isinstance(indices[-1], int) else None


def _range(node: Node) -> Dims:
    counts = (node["start"], node["delta"]) == (0, 1) and isinstance(node["limit"], Value)
    return (_dim(node["limit"] if counts else None),)


def _fourier(node: Node) -> Dims:
    length, halves = _dim(node["length"]), node["onesided"] and not node["inverse"]
    bins = length if not halves else length // 2 + 1 if isinstance(length, int) else unknown()
    late = isinstance(node["axis"], Value)
    dims = _fresh(node.source.rank) if late else _with(node.source.dims, node["axis"], bins)
    return *dims[:-1], 1 if node["onesided"] and node["inverse"] else 2


def _channels_last(rule: Callable[[Node], Dims]) -> Callable[[Node], Dims]:
    return lambda node: _fresh(4) if node["nchw"] else rule(node)


_KEEPING = (
    *ALONG_ONE_AXIS,
    "LAYER_NORMALIZATION",
    "RMS_NORMALIZATION",
    "CHANNEL_SHUFFLE",
    "ROUND_TO_8_BITS",
    "REVERSE",
    "REVERSE_SEQUENCE",
    "SCATTER_ELEMENTS",
    "UPDATE_ND",
)
_WITHOUT_RANKS = ("SHAPE", "RESHAPE", "BROADCAST_TO", "TRANSPOSE", "FULLY_CONNECTED", *CONVOLUTIONS, *POOLS)
"""Their rules need not know the ranks of the inputs."""
_RULES: dict[str, Callable[[Node], Dims | None]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: broadcast(*(value.dims for value in node.operands))),
    **dict.fromkeys(_KEEPING, lambda node: node.source.dims),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys((*CONVOLUTIONS, *POOLS), _channels_last(_window)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _channels_last(_resize)),
    **dict.fromkeys(("FILL", "BROADCAST_TO", "RANDOM"), _stated),
    **dict.fromkeys(PADS, _pad),
    "TRANSPOSE_CONV_2D": _channels_last(
        lambda node: (node.source.dims[0], *_fresh(2), node.operands[1].dims[0])
    ),
    "DEPTH_TO_SPACE": _channels_last(_depth_to_space),
    "SPACE_TO_DEPTH": _channels_last(_space_to_depth),
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "FULLY_CONNECTED": _dense,
    "BLOCKWISE_FULLY_CONNECTED": lambda node: (*node.source.dims[:-1], node.operands[1].dims[0]),
    "BLOCKWISE_GATHER": lambda node: (
        *node.source.dims[: None if node.inputs[0] else 1],
        _dim(node["depth"]),
    ),
    "BATCH_MATMUL": _matmul,
    "DETERMINANT": lambda node: node.source.dims[:-2],
    "ATTENTION": _attention,
    "APPEND_ROWS": lambda node: _with(node.source.dims, 2, unknown()),
    "ROTARY_EMBEDDING": lambda node: broadcast(
        node.source.dims, *((*each.dims[:-1], 1) for each in node.operands[1:])
    ),
    "GATHER": lambda node: _with(
        node.source.dims, node["axis"], *node.operands[1].dims[node["batch_dims"] :]
    ),
    "GATHER_ND": _gather_nd,
    "GATHER_ELEMENTS": lambda node: node.operands[1].dims,
    "SHAPE": lambda node: (_dim(node.source.type.rank),),
    "RANGE": _range,
    "WHERE": lambda node: (unknown(), node.source.rank),
    "TOPK_V2": lambda node: _with(node.source.dims, -1, _dim(node["k"])),
    "RESAMPLE": lambda node: _with(node.source.dims, node["axis"], _dim(node["size"])),
    "DFT": _fourier,
    "POOL_1D": lambda node: _with(node.source.dims, node["axis"], unknown()),
}
