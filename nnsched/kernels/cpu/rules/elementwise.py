"""Operations on one element at a time."""

from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cpu.native.formulas import FORMULAS
from nnsched.kernels.cpu.places import Places, Rule, Site, is_real
from nnsched.kernels.cpu.strided import coding_of, mapping
from nnsched.ops.numeric import activation_range

CLAMPS = {
    "RELU": (0.0, float("inf")),
    "RELU1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_ON_INTEGERS = (
    *_COMPARISONS,
    *("ADD", "SUB", "MUL", "NEG", "ABS", "SQUARE", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"),
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "SELECT"),
)
_INTEGERS = (Kind.INT32, Kind.INT64, Kind.BOOL)


def formula_of(site: Site) -> str:
    kind = site.operation.kind
    if kind in CLAMPS or kind in _CONVERSIONS:
        return "IDENTITY"
    return "GELU_TANH" if kind == "GELU" and site.call["approximate"] else kind


def _operands(site: Site) -> list[TensorType]:
    return [*filter(None, site.call.inputs), site.call.output]


def _is_exact(site: Site) -> bool:
    """Whether the stored elements can be used as they are."""
    kind, source, result = site.operation.kind, site.call.input(), site.call.output
    if kind == "CAST":  # Only those that neither saturate nor test for zero.
        widens = result.kind in (Kind.FLOAT32, Kind.INT32, Kind.INT64) and not source.kind.is_float
        return widens and source.kind is not Kind.UINT32
    plain = not site.call.attrs.get("activation")
    return kind in _ON_INTEGERS and plain and all(type_.kind in _INTEGERS for type_ in _operands(site))


def _accepts(site: Site) -> bool:
    if site.operation.kind == "CAST":
        return _is_exact(site) or all(type_.kind.is_float and is_real(type_) for type_ in _operands(site))
    return _is_exact(site) or all(is_real(type_) or type_.kind is Kind.BOOL for type_ in _operands(site))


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
        walk = mapping("SHIFT", shape, result, sources, exact=True, alpha=128)
    else:
        alpha = call.attrs.get("alpha", 0)
        walk = mapping(formula_of(site), shape, result, sources, exact=_is_exact(site), alpha=alpha)
    walk.emit(places.assembler)


_KINDS = FORMULAS.keys() - {"IDENTITY", "SHIFT", "GELU_TANH"} | {*CLAMPS, *_CONVERSIONS}
RULES = dict.fromkeys(_KINDS, Rule(_emit, _accepts))
