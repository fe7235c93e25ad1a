"""Operations on one element at a time."""

from nnsched.kernels.cpu.places import Site
from nnsched.kernels.cpu.rules import elementwise as cpu
from nnsched.kernels.cpu.strided import UNBOUNDED
from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.views import apply, storage_of, view_of
from nnsched.ops.numeric import activation_range


def _bounds(site: Site) -> tuple[float, float]:
    return cpu.CLAMPS.get(site.operation.kind) or activation_range(site.call)


def _objection(site: Site) -> str | None:
    kind, result = site.operation.kind, site.call.output.kind
    if not cpu.RULES[kind].accepts(site):
        return f"the GPU's kernel for {kind} does not take these types"
    if not (result.is_float or result.is_quantized) and _bounds(site) != UNBOUNDED:
        return "the GPU's kernels apply no activation to integers"
    return None


def _emit(assembler: Assembler, site: Site) -> None:
    kind, result = site.operation.kind, site.call.output
    views = [view_of(assembler, index, len(result.extents)) for index in (site.result, *site.operation.reads)]
    storages = [each.type.dtype.name if kind == "CAST" else storage_of(each.type) for each in views]
    alpha = 8 * result.dtype.itemsize - 1 if kind == "RIGHT_SHIFT" else site.call.attrs.get("alpha", 0.0)
    apply(assembler, cpu.formula_of(site), result.extents, views, storages, _bounds(site), alpha)


RULES = dict.fromkeys(cpu.RULES, Rule(_emit, _objection))
