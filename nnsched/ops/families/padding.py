"""Operations that surround a tensor with a constant, or with its own mirror image."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L2, L3, L7, FeatureLevel
from nnsched.graph.graph import FromTensor
from nnsched.graph.sizes import larger
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.movement import amounts, moved_types, since, zero_of
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait


class Mirror(IntEnum):
    """Whether the element at the edge is left out of the mirror image, or is part of it."""

    REFLECT = 0
    SYMMETRIC = 1


def paddings(call: Call) -> tuple[tuple[int, int], ...]:
    """How many elements go before and after each axis."""
    return amounts(call, "paddings", len(call.shape()))


def pad_value(call: Call) -> Array:
    """The stored value with which PAD or PAD_V2 pads, as a scalar of the output's type."""
    with np.errstate(over="ignore"):
        return np.asarray(call.attrs.get("pad_value", zero_of(call)), call.output.dtype)


def zero_padding_level(call: Call) -> FeatureLevel:
    """Before level 3 a driver may pad with a stored 0, whatever stands for zero."""
    return L3 if zero_of(call) else L1


def _padded_shapes(call: Call) -> list[Extents]:
    return [tuple(extent + sum(pair) for extent, pair in zip(call.shape(), paddings(call), strict=True))]


def _pad(call: Call, data: Array) -> Array:
    padded = np.full(call.output.extents, pad_value(call))
    inside = (slice(before, before + n) for n, (before, _) in zip(data.shape, paddings(call), strict=True))
    padded[tuple(inside)] = data
    return padded


def _check_pad_value(call: Call) -> None:
    value, kind = call["pad_value"], call.output.kind
    if not kind.is_float and not isinstance(value, FromTensor):
        low, high = (0, 1) if kind is Kind.BOOL else (np.iinfo(kind.dtype).min, np.iinfo(kind.dtype).max)
        require(low <= value <= high and value == int(value), f"{kind} cannot store the pad value {value}")


def _mirror_shapes(call: Call) -> list[Extents]:
    require(call["mode"] in set(Mirror), f"there is no mirror mode {call['mode']}")
    for extent, pair in zip(call.shape(), paddings(call), strict=True):
        most, wanted = larger(0, extent - (call["mode"] == Mirror.REFLECT)), larger(*pair)
        require(wanted <= most, f"an extent of {extent} mirrors at most {most} elements, not {wanted}")
    return _padded_shapes(call)


def _mirror(call: Call, data: Array) -> Array:
    if not data.ndim:
        return data
    return np.pad(data, paddings(call), "reflect" if call["mode"] == Mirror.REFLECT else "symmetric")


PAD = Signature(
    name="PAD",
    size_attrs=("paddings",),
    traits=Trait.COPY | Trait.PAD,
    inputs="input",
    attrs={"paddings": Attr(Param.INTS)},
    types=moved_types(since(L2)),
    forms=[Form("input paddings", L2)],
    keeps_quantization=True,
    level=zero_padding_level,
    shapes=_padded_shapes,
    reference=_pad,
)

SIGNATURES = (
    PAD,
    replace(
        PAD,
        name="PAD_V2",
        traits=Trait.COPY | Trait.PAD,
        attrs={**PAD.attrs, "pad_value": Attr(Param.NUMBER)},
        types=moved_types(since(L3)),
        forms=[Form("input paddings pad_value", L3)],
        check=_check_pad_value,
    ),
    replace(
        PAD,
        name="MIRROR_PAD",
        size_attrs=("paddings",),
        traits=Trait.COPY | Trait.PAD,
        attrs={**PAD.attrs, "mode": Attr(Param.INT, Mirror.REFLECT)},
        types=moved_types(since(L7, int32=L7)),
        forms=[Form("input paddings mode", L7)],
        nnapi_max_rank=None,
        shapes=_mirror_shapes,
        reference=_mirror,
    ),
)
