"""Operations on one element at a time."""

import math

from nnsched.graph.types import Extents, Kind, TensorType
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.native.formulas import FORMULAS
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.places import Places, Rule, Site, is_real
from nnsched.kernels.cpu.strided import View, coding_of, mapping
from nnsched.ops.numeric import activation_range

CLAMPS = {
    "RELU": (0.0, math.inf),
    "RELU1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")
_VARIANTS = ("IDENTITY", "SHIFT", "NONZERO", "CLAMP_TO_BYTE", "GELU_TANH", "SWISH", "TRUNCATED_DIV")
"""The formulas that are not operations themselves."""


def formula_of(site: Site) -> str:
    kind, result = site.operation.kind, site.call.output.kind
    if kind == "CAST" and result in (Kind.BOOL, Kind.QUINT8):
        return "NONZERO" if result is Kind.BOOL else "CLAMP_TO_BYTE"
    if kind == "DIV" and _is_exact(site):
        return "TRUNCATED_DIV" if site.call["truncate"] else "FLOOR_DIV"
    if kind in CLAMPS or kind in _CONVERSIONS:
        return "IDENTITY"
    return "GELU_TANH" if kind == "GELU" and site.call["approximate"] else kind


def _parameter(site: Site) -> float:
    if site.operation.kind == "RIGHT_SHIFT":
        return 8 * site.call.output.dtype.itemsize - 1
    return float(site.call.attrs.get("alpha", 0))


def _operands(site: Site) -> list[TensorType]:
    return [*filter(None, site.call.inputs), site.call.output]


def _is_whole(type_: TensorType) -> bool:
    return not (type_.kind.is_float or type_.kind.is_quantized)


def _is_exact(site: Site) -> bool:
    """Whether the stored elements are used as they are. A CAST ignores scales."""
    if site.operation.kind == "CAST":
        return not all(type_.kind.is_float for type_ in _operands(site))
    return all(map(_is_whole, _operands(site)))


def _accepts(site: Site) -> bool:
    """Kernels take 32-bit integers as signed, and have no integer power."""
    types = _operands(site)
    if any(type_.kind is Kind.UINT32 for type_ in types):
        return False
    if site.operation.kind == "POW":
        return all(map(is_real, types))
    return all(is_real(type_) or _is_whole(type_) for type_ in types)


def _changes_only_sign(site: Site) -> bool:
    source, result = site.call.input(), site.call.output
    kinds, shift = {source.kind, result.kind}, 128 if result.kind is Kind.QUINT8 else -128
    same_values = (source.scale, source.zero_point + shift) == (result.scale, result.zero_point)
    return site.operation.kind == "QUANTIZE" and kinds == {Kind.QUINT8, Kind.QINT8} and same_values


def _emit(places: Places, site: Site) -> None:
    call, shape = site.call, site.call.output.extents
    sources = [places.view(index, len(shape)) for index in site.operation.reads]
    bounds = CLAMPS.get(site.operation.kind) or activation_range(call)
    result = places.view(site.result)._replace(coding=coding_of(call.output, bounds))
    if _changes_only_sign(site):
        mapping("SHIFT", shape, result, sources, exact=True, alpha=128).emit(places.assembler)
        return
    exact, alpha = _is_exact(site), _parameter(site)
    mapping(formula_of(site), shape, result, sources, exact=exact, alpha=alpha).emit(places.assembler)
    if exact:
        _clamp_integers(places.assembler, shape, result, bounds)


def _clamp_integers(assembler: Assembler, shape: Extents, view: View, bounds: tuple[float, float]) -> None:
    for formula, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        if math.isfinite(bound):
            limit = View(assembler.numbers([bound], "int64"), (0,) * len(shape), Storage("int64"))
            mapping(formula, shape, view, [view, limit], exact=True).emit(assembler)


_KINDS = FORMULAS.keys() - {*_VARIANTS} | {*CLAMPS, *_CONVERSIONS}
RULES = dict.fromkeys(_KINDS, Rule(_emit, _accepts))
