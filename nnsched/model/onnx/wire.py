"""Takes the weights out of a file's bytes before protobuf parses them, since that would copy them twice."""

from typing import BinaryIO

from onnx import StringStringEntryProto, TensorProto

from nnsched.core.spill import LEAST_CONSTANT_BYTES
from nnsched.graph.limits import MAX_NESTING

OWN_FILE = "\0"
"""The location of data that was left where it lay in the model's own file. No real file has this name."""

_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def without_weights(file: BinaryIO, size: int) -> bytes:
    """The model, with large tensors as external ones in OWN_FILE. Raises ValueError if it is damaged."""
    file.seek(0)
    return _message(file, size, "model", 3 * MAX_NESTING + 4)


def _message(file: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    """Copies all but the large fields that lead to tensors."""
    parts, reference, copied = [], b"", file.tell()

    def copy_to(position: int) -> None:
        file.seek(copied)
        parts.append(file.read(position - copied))

    while (start := file.tell()) < end:
        number, wire_type = divmod(tag := _read_varint(file), 8)
        if wire_type not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise ValueError("a field has an unknown type")
        value = _FIXED_BYTES.get(wire_type) or _read_varint(file)
        length, body = 0 if wire_type == _VARINT else value, file.tell()
        if body + length > end:
            raise ValueError("a field is longer than its message")
        inner, is_large = _WAYS_TO_TENSORS[kind].get(number), length >= LEAST_CONSTANT_BYTES
        if is_large and inner and depth:
            copy_to(start)
            file.seek(body)
            contents, copied = _message(file, body + length, inner, depth - 1), body + length
            parts += [_varint(tag), _varint(len(contents)), contents]
        elif is_large and (kind, number) == ("tensor", _RAW_DATA):
            copy_to(start)
            reference, copied = _reference(body, length), body + length
        file.seek(body + length)
    copy_to(end)
    return b"".join([*parts, reference])  # Later fields overrule earlier ones.


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": OWN_FILE, "offset": str(offset), "length": str(length)}
    pairs = [StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
    return bytes(TensorProto(data_location=TensorProto.EXTERNAL, external_data=pairs).SerializeToString())


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number is too long")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
