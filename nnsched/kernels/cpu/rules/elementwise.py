"""Operations on one element at a time."""

import math

from nnsched.graph.types import Extents, Kind
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copy_bytes, mapping
from nnsched.kernels.lowering.coding import coding_of
from nnsched.kernels.lowering.elementwise import (
    KINDS,
    bounds_of,
    formula_with_parameter,
    has_formula,
    is_exact,
)
from nnsched.kernels.lowering.sites import Site


def _changes_only_sign(site: Site) -> bool:
    source, result = site.call.input(), site.call.output
    kinds, shift = {source.kind, result.kind}, 128 if result.kind is Kind.QUINT8 else -128
    same_values = (source.scale, source.zero_point + shift) == (result.scale, result.zero_point)
    return site.operation.kind == "QUANTIZE" and kinds == {Kind.QUINT8, Kind.QINT8} and same_values


def _emit(places: Places, site: Site) -> None:
    call, shape = site.call, site.call.output.extents
    if site.operation.kind == "CAST" and call.input().kind is call.output.kind:
        copy_bytes(places.assembler, places[site.result], places[site.source()], call.output.nbytes)
        return
    sources = [places.stretched(index, shape) for index in site.operation.reads]
    bounds = bounds_of(site)
    result = places.view(site.result)._replace(coding=coding_of(call.output, bounds))
    if _changes_only_sign(site):
        mapping("SHIFT", shape, result, sources, exact=True, alpha=128).emit(places.assembler)
        return
    exact, (formula, alpha) = is_exact(site), formula_with_parameter(site)
    mapping(formula, shape, result, sources, exact=exact, alpha=alpha).emit(places.assembler)
    if exact:
        _clamp_integers(places.assembler, shape, result, bounds)


def _clamp_integers(assembler: Assembler, shape: Extents, view: View, bounds: tuple[float, float]) -> None:
    for formula, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        if math.isfinite(bound):
            limit = View(assembler.numbers([bound], "int64"), (0,) * len(shape), Storage("int64"))
            mapping(formula, shape, view, [view, limit], exact=True).emit(assembler)


RULES = dict.fromkeys(KINDS, Rule(_emit, has_formula))
