"""Computes an operation on float16 in float32, between casts, where a back end has no kernel for it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnsched.graph.types import Array, Kind, TensorType
from nnsched.kernels.lowering.constants import once_for_each_array
from nnsched.kernels.lowering.decompositions.decomposer import FLOAT, Decomposer, Decomposition
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.ops.calls import make_call, matching_types
from nnsched.ops.registry import signature_of

_HALF = TensorType(Kind.FLOAT16, None)


def or_widened(first: Decomposition | None, has_kernel: Callable[[Site], bool]) -> Decomposition:
    """Tries a decomposition, if there is one, before that."""
    return lambda decomposer, site: (
        bool(first and first(decomposer, site)) or _widened(decomposer, site, has_kernel)
    )


def _wide(type_: TensorType) -> TensorType:
    return FLOAT.with_shape(type_.shape) if type_.kind is Kind.FLOAT16 else type_


@once_for_each_array
def _wide_constant(values: Array) -> Array:
    """Each lowering must see the same array, or it would be packed again."""
    return values.astype(np.float32)


def _widened(decomposer: Decomposer, site: Site, has_kernel: Callable[[Site], bool]) -> bool:
    call, operation = site.call, site.operation
    has_halves = any(each and each.kind is Kind.FLOAT16 for each in (*call.inputs, *call.outputs))
    if not has_halves or not is_real(_HALF) or operation.kind == "CAST" or has_kernel(site):
        return False
    signature, wide = signature_of(operation.kind), [each and _wide(each) for each in call.inputs]
    if not matching_types(signature, make_call(signature, wide, list(map(_wide, call.outputs)), call.attrs)):
        return False

    def source(index: int | None) -> int | None:
        if index is None or decomposer.type(index).kind is not Kind.FLOAT16:
            return index
        value = decomposer.tensors[index].value
        return (
            decomposer.convert(index, FLOAT) if value is None else decomposer.constant(_wide_constant(value))
        )

    results = [
        decomposer.tensor(_wide(type_)) if type_.kind is Kind.FLOAT16 else index
        for index, type_ in zip(operation.outputs, call.outputs, strict=True)
    ]
    decomposer.keep(replace(operation, inputs=tuple(map(source, operation.inputs)), outputs=tuple(results)))
    for result, index in zip(results, operation.outputs, strict=True):
        if result != index:
            decomposer.convert(result, index)
    return True
