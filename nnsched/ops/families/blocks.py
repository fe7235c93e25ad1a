"""Operations that trade blocks of an image's pixels for channels, or for images in the batch.

The `*_view` functions give a view that has the result's elements in the result's order.
"""

import math
from dataclasses import replace

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L2, L3, FeatureLevel
from nnsched.graph.types import Array, Extents
from nnsched.ops.families.padding import zero_padding_level
from nnsched.ops.movement import amounts, moved_types, since, vector, zero_of, zeros
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, resizes_axis
from nnsched.ops.windows import LAYOUT, from_nhwc, layout_shape, nhwc_shape, to_nhwc

_NO_MARGINS = ((0, 0), (0, 0))


def _block_size(call: Call) -> int:
    size: int = call["block_size"]
    require(size > 0, f"block_size must be positive, not {size}")
    return size


def _depth_to_space_shapes(call: Call) -> list[Extents]:
    (batch, height, width, depth), size = nhwc_shape(call), _block_size(call)
    require(depth % size**2 == 0, f"{depth} channels do not divide into blocks of {size} by {size}")
    return [layout_shape(call, (batch, height * size, width * size, depth // size**2))]


def depth_to_space_view(call: Call, image: Array) -> Array:
    if not image.size:
        return image
    size = call["block_size"]
    blocks = to_nhwc(call, image).reshape(*nhwc_shape(call)[:3], size, size, -1)
    return blocks.transpose((0, 5, 1, 3, 2, 4) if call["nchw"] else (0, 1, 3, 2, 4, 5))


def _space_to_depth_shapes(call: Call) -> list[Extents]:
    (batch, height, width, depth), size = nhwc_shape(call), _block_size(call)
    require(height % size == width % size == 0, f"{height} by {width} does not divide into blocks of {size}")
    return [layout_shape(call, (batch, height // size, width // size, depth * size**2))]


def space_to_depth_view(call: Call, image: Array) -> Array:
    if not image.size:
        return image
    (batch, height, width, depth), size = nhwc_shape(call), call["block_size"]
    blocks = to_nhwc(call, image).reshape(batch, height // size, size, width // size, size, depth)
    return blocks.transpose((0, 2, 4, 5, 1, 3) if call["nchw"] else (0, 1, 3, 2, 4, 5))


def _grid(call: Call, margins: str) -> list[tuple[int, int, int, int]]:
    """For each spatial axis: the input's extent, the block's, and the margins before and after."""
    rank = len(call.shape())
    require(rank == 4 or (rank == 3 and not call["nchw"]), f"{call.input()} is not an image")
    block = vector(call, "block_shape", rank - 2)
    require(min(block) > 0, f"block_shape must be positive, but is {list(block)}")
    pairs = _NO_MARGINS[: len(block)] if call[margins] == _NO_MARGINS else amounts(call, margins, len(block))
    return [(n, size, *pair) for n, size, pair in zip(nhwc_shape(call)[1:-1], block, pairs, strict=True)]


def _space_to_batch_shapes(call: Call) -> list[Extents]:
    spatial = []
    for extent, size, before, after in _grid(call, "paddings"):
        padded = before + extent + after
        require(padded % size == 0, f"a padded extent of {padded} does not divide into blocks of {size}")
        spatial.append(padded // size)
    batch, *_, depth = nhwc_shape(call)
    return [layout_shape(call, (batch * math.prod(call["block_shape"]), *spatial, depth))]


def _space_to_batch(call: Call, image: Array) -> Array:
    if not image.size:
        return zeros(call)
    grid, image = _grid(call, "paddings"), to_nhwc(call, image)
    padded = np.pad(image, [(0, 0), *(axis[2:] for axis in grid), (0, 0)], constant_values=zero_of(call))
    batch, *spatial, depth = padded.shape
    split = [
        n for extent, size in zip(spatial, call["block_shape"], strict=True) for n in (extent // size, size)
    ]
    within_block = range(2, len(split) + 1, 2)
    blocks = np.moveaxis(padded.reshape(batch, *split, depth), within_block, range(len(grid)))
    return from_nhwc(call, blocks.reshape(-1, *split[::2], depth))


def _batch_to_space_shapes(call: Call) -> list[Extents]:
    spatial = [extent * size - before - after for extent, size, before, after in _grid(call, "crops")]
    require(
        all(extent >= 0 for extent in spatial), f"crops of {call['crops']} remove more than the whole image"
    )
    (batch, *_, depth), count = nhwc_shape(call), math.prod(call["block_shape"])
    require(batch % count == 0, f"a batch of {batch} does not divide into blocks of {count} pixels")
    return [layout_shape(call, (batch // count, *spatial, depth))]


def _batch_to_space(call: Call, image: Array) -> Array:
    if not image.size:
        return zeros(call)
    grid, image = _grid(call, "crops"), to_nhwc(call, image)
    blocks = image.reshape(*call["block_shape"], -1, *image.shape[1:])
    blocks = np.moveaxis(blocks, range(len(grid)), range(2, 2 * len(grid) + 1, 2))
    whole = blocks.reshape(-1, *(extent * size for extent, size, _, _ in grid), image.shape[-1])
    kept = (slice(before, extent * size - after) for extent, size, before, after in grid)
    return from_nhwc(call, whole[(slice(None), *kept)])


def _space_to_batch_level(call: Call) -> FeatureLevel | None:
    return None if call.input().rank == 3 else zero_padding_level(call)


DEPTH_TO_SPACE = Signature(
    name="DEPTH_TO_SPACE",
    traits=Trait.COPY,
    inputs="input",
    ranks={"input": 4},
    attrs={"block_size": Attr(Param.INT), **LAYOUT},
    types=moved_types(since(L1)),
    forms=[Form("input block_size", L1), Form("input block_size nchw", L3)],
    keeps_quantization=True,
    shapes=_depth_to_space_shapes,
    reference=lambda call, image: depth_to_space_view(call, image).reshape(call.output.extents),
)

SIGNATURES = (
    DEPTH_TO_SPACE,
    replace(
        DEPTH_TO_SPACE,
        name="SPACE_TO_DEPTH",
        traits=Trait.COPY,
        shapes=_space_to_depth_shapes,
        reference=lambda call, image: space_to_depth_view(call, image).reshape(call.output.extents),
    ),
    Signature(
        name="SPACE_TO_BATCH_ND",
        traits=Trait.COPY,
        mixes_rows=resizes_axis,
        inputs="input",
        attrs={"block_shape": Attr(Param.INTS), "paddings": Attr(Param.INTS, _NO_MARGINS), **LAYOUT},
        types=moved_types(since(L2)),
        forms=[Form("input block_shape paddings", L2), Form("input block_shape paddings nchw", L3)],
        keeps_quantization=True,
        level=_space_to_batch_level,
        shapes=_space_to_batch_shapes,
        reference=_space_to_batch,
    ),
    Signature(
        name="BATCH_TO_SPACE_ND",
        traits=Trait.COPY,
        mixes_rows=resizes_axis,
        inputs="input",
        attrs={"block_shape": Attr(Param.INTS), "crops": Attr(Param.INTS, _NO_MARGINS), **LAYOUT},
        types=moved_types(since(L2)),
        forms=[Form("input block_shape", L2), Form("input block_shape nchw", L3)],
        keeps_quantization=True,
        level=lambda call: None if call.input().rank == 3 else L2,
        shapes=_batch_to_space_shapes,
        reference=_batch_to_space,
    ),
)
