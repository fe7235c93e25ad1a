"""Which formula, parameter and bounds compute an elementwise operation."""

import math

from nnsched.graph.types import Kind, Rounding, TensorType
from nnsched.kernels.lowering.formulas import FORMULAS
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.ops.numeric import activation_range
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait

CLAMPS = {
    "RELU": (0.0, math.inf),
    "RELU1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")


def formula_of(site: Site) -> str:
    kind, result = site.operation.kind, site.call.output.kind
    if kind == "CAST" and result in (Kind.BOOL, Kind.QUINT8):
        return "NONZERO" if result is Kind.BOOL else "CLAMP_TO_BYTE"
    if kind == "DIV" and is_exact(site):
        return "TRUNCATED_DIV" if site.call["truncate"] else "FLOOR_DIV"
    if kind in CLAMPS or kind in _CONVERSIONS:
        return "IDENTITY"
    return "GELU_TANH" if kind == "GELU" and site.call["approximate"] else kind


def formula_with_parameter(site: Site) -> tuple[str, float]:
    """For an operation that runs by itself."""
    kind, result = site.operation.kind, site.call.output
    if kind == "QUANTIZE" and result.rounding is Rounding.ONNX:
        # Kernels store by the reciprocal of the scale, which can put a number on the other side of a tie.
        return "ROUND_TO_MULTIPLE", result.scale
    if kind == "RIGHT_SHIFT":
        return kind, 8 * result.dtype.itemsize - 1
    return formula_of(site), float(site.call.attrs.get("alpha", 0))


def _operands(site: Site) -> list[TensorType]:
    return [*filter(None, site.call.inputs), site.call.output]


def _is_whole(type_: TensorType) -> bool:
    return not (type_.kind.is_float or type_.kind.is_quantized)


def is_exact(site: Site) -> bool:
    """Whether the stored elements are used as they are. A CAST ignores scales."""
    if site.operation.kind == "CAST":
        return not all(type_.kind.is_float for type_ in _operands(site))
    return all(map(_is_whole, _operands(site)))


def has_formula(site: Site) -> bool:
    """Kernels take 32-bit integers as signed, and have no integer power."""
    types = _operands(site)
    if any(type_.kind is Kind.UINT32 for type_ in types):
        return False
    if site.operation.kind == "POW":
        return all(map(is_real, types))
    return all(is_real(type_) or _is_whole(type_) for type_ in types)


def bounds_of(site: Site) -> tuple[float, float]:
    """The real values that the operation lets through."""
    return CLAMPS.get(site.operation.kind) or activation_range(site.call)


KINDS = kinds_with(Trait.ELEMENTWISE) & {*FORMULAS, *CLAMPS, *_CONVERSIONS}
"""An elementwise operation has a kernel on every back end as soon as it has a formula."""
