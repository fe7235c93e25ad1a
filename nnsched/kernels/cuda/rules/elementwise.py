"""Operations on one element at a time."""

from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.views import apply, storage_of, view_of
from nnsched.kernels.lowering.coding import UNBOUNDED
from nnsched.kernels.lowering.elementwise import KINDS, bounds_of, formula_with_parameter, has_formula
from nnsched.kernels.lowering.sites import Site


def _objection(site: Site) -> str | None:
    kind, result = site.operation.kind, site.call.output.kind
    if not has_formula(site):
        return f"the GPU's kernel for {kind} does not take these types"
    if not (result.is_float or result.is_quantized) and bounds_of(site) != UNBOUNDED:
        return "the GPU's kernels apply no activation to integers"
    return None


def _emit(assembler: Assembler, site: Site) -> None:
    kind, result = site.operation.kind, site.call.output
    views = [view_of(assembler, index, len(result.extents)) for index in (site.result, *site.operation.reads)]
    storages = [each.type.dtype.name if kind == "CAST" else storage_of(each.type) for each in views]
    formula, alpha = formula_with_parameter(site)
    apply(assembler, formula, result.extents, views, storages, bounds_of(site), alpha)


RULES = dict.fromkeys(KINDS, Rule(_emit, _objection))
