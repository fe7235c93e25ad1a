"""Writes small .tflite files, and runs files in LiteRT.

x, y = tensor([1, 4]), tensor([1, 2])
dense = operator("FULLY_CONNECTED", [x, constant(weights), None], [y], "FullyConnectedOptions")
data = write(subgraph([x], [y], [dense]))
(expected,) = run_litert(data, [array])
"""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class FileTensor:
    """Operators refer to tensors by identity. `fields` are set on the schema's own object."""

    shape: tuple
    type: str
    value: np.ndarray | None
    scale: object
    zero_point: object
    axis: int
    fields: dict = field(default_factory=dict)


def tensor(shape, dtype=np.float32, scale=None, zero_point=0, *, axis=0, **fields):
    """`dtype` is numpy's, or the schema's name. A sequence of scales lies along `axis`."""
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return FileTensor(tuple(shape), name.upper(), None, scale, zero_point, axis, fields)


def constant(value, dtype=None, scale=None, zero_point=0, **more):
    """Python's numbers become float32 and int32."""
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        dtype = {"f": np.float32, "i": np.int32, "b": np.bool_}[np.asarray(value).dtype.kind]
    value = np.asarray(value, dtype)
    result = tensor(value.shape, value.dtype, scale, zero_point, **more)
    result.value = value
    return result


def operator(name, /, inputs, outputs, options=None, *, intermediates=(), **fields):
    """`options` names the schema's table for `fields`; for a custom operator it is its bytes."""
    return name, list(inputs), list(outputs), list(intermediates), options, fields


def subgraph(inputs, outputs, operators):
    return list(inputs), list(outputs), list(operators)


def write(*subgraphs, signatures=None):
    """`signatures` maps a key to (subgraph index, inputs by name, outputs by name)."""
    return pack(assemble(*subgraphs, signatures=signatures))


def assemble(*subgraphs, signatures=None):
    """The file as the schema's objects, for a test that alters them before `pack`."""
    model = _made("Model", version=3, buffers=[schema.BufferT()], operatorCodes=[], subgraphs=[])
    numbering = [_add_subgraph(model, *each) for each in subgraphs]
    model.signatureDefs = [
        _made(
            "SignatureDef",
            signatureKey=key,
            subgraphIndex=index,
            inputs=_tensor_map(inputs, numbering[index]),
            outputs=_tensor_map(outputs, numbering[index]),
        )
        for key, (index, inputs, outputs) in (signatures or {}).items()
    ]
    return model


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def pack(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def litert(data, *, reference=True, **options):
    """An interpreter on LiteRT's reference kernels, or else on its default ones."""
    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    return Interpreter(model_content=data, experimental_op_resolver_type=kernels, num_threads=1, **options)


def invoke(interpreter, inputs):
    """One run, which carries on from the state that the last one left."""
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != np.shape(array):
            interpreter.resize_tensor_input(detail["index"], np.shape(array))
    interpreter.allocate_tensors()
    for detail, array in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run_litert(data, inputs, *, reference=True):
    return invoke(litert(data, reference=reference), inputs)


def _made(table, /, **fields):
    made = getattr(schema, f"{table}T")()
    for name, value in fields.items():
        assert hasattr(made, name), f"{table} has no field {name}"
        setattr(made, name, value)
    return made


def _tensor_map(named, numbers):
    return [_made("TensorMap", name=name, tensorIndex=numbers[each]) for name, each in named.items()]


def _add_subgraph(model, inputs, outputs, operators):
    used = [each for _, reads, writes, extra, *_ in operators for each in (*reads, *writes, *extra) if each]
    numbers = {each: index for index, each in enumerate(dict.fromkeys([*inputs, *used, *outputs]))}
    graph = _made(
        "SubGraph",
        tensors=[_tensor(model, each, index) for each, index in numbers.items()],
        inputs=[numbers[each] for each in inputs],
        outputs=[numbers[each] for each in outputs],
        operators=[_operator(model, numbers, *each) for each in operators],
    )
    model.subgraphs.append(graph)
    return numbers


def _tensor(model, source, index):
    fields = {"name": f"t{index}", "shape": list(source.shape), "hasRank": True, **source.fields}
    made = _made("Tensor", type=getattr(schema.TensorType, source.type), **fields)
    if source.value is not None:
        made.buffer = len(model.buffers)
        model.buffers.append(_made("Buffer", data=np.frombuffer(source.value.tobytes(), np.uint8)))
    if source.scale is not None:
        scales = np.atleast_1d(source.scale).astype(np.float32)
        zero_points = np.full(len(scales), source.zero_point, np.int64)
        made.quantization = _made(
            "QuantizationParameters", scale=scales, zeroPoint=zero_points, quantizedDimension=source.axis
        )
    return made


def _operator(model, numbers, name, inputs, outputs, intermediates, options, fields):
    is_custom = not hasattr(schema.BuiltinOperator, name)
    code = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else name)
    key, known = (code, name if is_custom else None), model.operatorCodes
    keys = [(each.builtinCode, each.customCode) for each in known]
    if key not in keys:
        keys.append(key)
        known.append(_made("OperatorCode", builtinCode=code, customCode=key[1]))
        known[-1].deprecatedBuiltinCode = min(code, 127)
        known[-1].version = 2 if name == "BROADCAST_TO" else 1  # The lowest that LiteRT has.
    made = _made(
        "Operator",
        opcodeIndex=keys.index(key),
        inputs=[numbers[each] if each else -1 for each in inputs],
        outputs=[numbers[each] for each in outputs],
        intermediates=[numbers[each] for each in intermediates] or None,
    )
    if is_custom:
        made.customOptions = list(options or b"")
    elif hasattr(schema.BuiltinOptions2, options or ""):
        made.builtinOptions2Type = getattr(schema.BuiltinOptions2, options)
        made.builtinOptions2 = _made(options, **fields)
    elif options:
        made.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        made.builtinOptions = _made(options, **fields)
    return made
