"""Runs operations and graphs by their numpy definitions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from nnsched.core.errors import BadDataError, concerning
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, are_compatible
from nnsched.ops.calls import check_call, make_call, output_types, with_known_attributes
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call, Environment, Signature


def run_operation(
    graph: Graph,
    operation: Operation,
    values: Mapping[int, Array | None],
    environment: Environment | None = None,
) -> list[Array]:
    """Computes one operation from `values`, which holds all that it reads but constants.

    The results may be views of the inputs.
    """

    def read(index: int | None) -> Array | None:
        return None if index is None else values.get(index, graph.tensors[index].value)

    signature = signature_of(operation.kind)
    arrays = [read(index) for index in operation.inputs]
    types = [
        None if index is None or array is None else graph.tensors[index].type.with_shape(array.shape)
        for index, array in zip(operation.inputs, arrays, strict=True)
    ]
    with concerning(operation.origin):
        attrs = with_known_attributes(
            signature, operation.attrs, {at: read(at) for at in operation.parameters}
        )
        call = make_call(signature, types, graph.types(operation.outputs), attrs)
        if operation.parameters or None in types:
            check_call(signature, call)
        call = Call(call.inputs, output_types(signature, call), call.attrs, environment)
        return run_call(signature, call, arrays)


def run_call(signature: Signature, call: Call, arrays: Sequence[Array | None]) -> list[Array]:
    """Computes a checked call whose outputs have their inferred shapes."""
    omitted = [None] * (len(call.inputs) - len(arrays))
    with np.errstate(all="ignore"):  # Infinity and NaN are results like any other.
        results = signature.reference(call, *arrays, *omitted)
    return _as_declared(call, list(results) if isinstance(results, list | tuple) else [results])


def _as_declared(call: Call, results: list[object]) -> list[Array]:
    with np.errstate(all="ignore"):
        arrays = [
            np.asarray(result, type_.dtype) for result, type_ in zip(results, call.outputs, strict=True)
        ]
    for array, type_ in zip(arrays, call.outputs, strict=True):
        if not are_compatible(array.shape, type_.shape):  # A subgraph can declare one shape and give another.
            raise BadDataError(f"it gave the shape {list(array.shape)} to an output of {type_}")
    return arrays


def run_graph(
    graph: Graph,
    inputs: Sequence[Array | None],
    *,
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT,
    checkpoint: Callable[[], None] = lambda: None,
) -> list[Array]:
    """Computes a checked graph. `checkpoint` is called between operations, and raises to stop it."""
    checkpoint()
    environment = Environment(
        partial(run_graph, loop_timeout=loop_timeout, checkpoint=checkpoint), loop_timeout
    )
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_read = {index: operation for operation in graph.operations for index in operation.reads}
    kept = set(graph.outputs)
    for operation in graph.operations:
        checkpoint()
        values.update(
            zip(operation.outputs, run_operation(graph, operation, values, environment), strict=True)
        )
        for index in operation.reads:
            if last_read[index] is operation and index not in kept:
                values.pop(index, None)
    return outputs_of(graph, values)


def outputs_of(graph: Graph, values: Mapping[int, Array | None]) -> list[Array]:
    outputs = []
    for index in graph.outputs:
        value = values.get(index, graph.tensors[index].value)
        if value is None:
            raise BadDataError(f"{graph.describe(index)} is an output, so it cannot be omitted")
        outputs.append(value)
    return outputs
