"""A .tflite file as plain data, in which every index is known to be in range."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.graph.graph import Origin
from nnsched.graph.limits import MAX_OPERATIONS
from nnsched.model.tflite.flatbuffer import FlatBuffer, Table
from nnsched.model.tflite.schema import OPTIONS, REFUSED_OPTIONS, VERSION, enumeration

_OMITTED = -1
_CUSTOM = 32
_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


_BLOCKWISE = 2
"""In the union of a quantisation's details."""


@dataclass(frozen=True, slots=True)
class Blocks:
    """The scales and zero points are other tensors. Unlike other positions, theirs are not checked yet."""

    scales: int
    zero_points: int
    shape: tuple[int, ...]
    """Along the last axes."""


@dataclass(frozen=True, slots=True)
class Quantization:
    scales: tuple[float, ...] = ()
    zero_point: int = 0
    """Of several, the first that is not 0."""
    axis: int = 0
    is_affine: bool = True
    blocks: Blocks | None = None


@dataclass(frozen=True, slots=True)
class SparseLevel:
    """One axis of a sparse tensor: either whole, or as compressed rows."""

    dense_size: int | None
    segments: tuple[int, ...]
    indices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


@dataclass(frozen=True, slots=True)
class FileTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    has_rank: bool
    data: memoryview
    quantization: Quantization
    sparsity: Sparsity | None
    is_variable: bool
    is_external: bool


@dataclass(frozen=True, slots=True)
class Operator:
    origin: Origin
    is_custom: bool
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Mapping[str, Any]
    unknown_options: tuple[str, ...]
    """Those that are set, although nnsched does not know what they mean."""
    custom_options: memoryview


@dataclass(frozen=True, slots=True)
class Subgraph:
    name: str
    tensors: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class EntryPoint:
    """A subgraph, with a name and a tensor for each of its inputs and outputs."""

    subgraph: int
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True)
class File:
    size: int
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, EntryPoint]


def read_file(data: bytes | memoryview) -> File:
    """The tensors' contents are views of `data`."""
    flat = FlatBuffer(data)
    model = flat.root
    version = model.scalar(0, "I")
    require(version == VERSION, f"it has version {version} of the .tflite schema, not {VERSION}")
    within_limit = sum(table.count(3) for table in model.tables(2)) <= MAX_OPERATIONS
    require(within_limit, f"the file is above the limit of {MAX_OPERATIONS:,} operations")
    codes = [_operator_code(table) for table in model.tables(1)]
    buffers = [_payload(flat, table, inline=0, outside=1) for table in model.tables(4)]
    subgraphs = []
    for index, table in enumerate(model.tables(2)):
        with concerning(f"subgraph {index}"):
            subgraphs.append(_subgraph(flat, table, codes, buffers))
    require(subgraphs, "it has no subgraph")
    signatures = {table.text(2): _entry_point(table, subgraphs) for table in model.tables(7)}
    return File(len(data), tuple(subgraphs), signatures)


def in_range(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise BadDataError(f"there is no {what} {index}; there are {count}")
    return index


def _tensor_indices(indices: Iterable[int], count: int) -> tuple[int, ...]:
    return tuple(in_range(index, count, "tensor") for index in indices)


def _payload(flat: FlatBuffer, table: Table, *, inline: int, outside: int) -> memoryview:
    """Bytes that are either in the table, or after the flatbuffer at an offset and a size that it gives."""
    offset = table.scalar(outside, "Q")
    return flat.span(offset, table.scalar(outside + 1, "Q")) if offset > 1 else table.view(inline)


def _operator_code(table: Table) -> tuple[str, bool]:
    code = max(table.scalar(0, "b"), table.scalar(3, "i"))  # The first field ran out at 127.
    if code == _CUSTOM:
        return ascii(table.text(1)[:100])[1:-1], True
    return enumeration("BuiltinOperator").get(code, f"builtin {code}"), False


def _subgraph(
    flat: FlatBuffer, table: Table, codes: list[tuple[str, bool]], buffers: list[memoryview]
) -> Subgraph:
    tensors = tuple(_tensor(each, buffers) for each in table.tables(0))
    operators = []
    for index, each in enumerate(table.tables(3)):
        name, is_custom = codes[in_range(each.scalar(0, "I"), len(codes), "operator code")]
        with concerning(origin := Origin(index, name)):
            operators.append(_operator(flat, each, origin, is_custom, len(tensors)))
    inputs, outputs = (_tensor_indices(table.numbers(slot), len(tensors)) for slot in (1, 2))
    return Subgraph(table.text(4), tensors, tuple(operators), inputs, outputs)


def _tensor(table: Table, buffers: list[memoryview]) -> FileTensor:
    code, buffer = table.scalar(1, "b"), table.scalar(2, "I")
    return FileTensor(
        name=table.text(3),
        type=enumeration("TensorType").get(code, f"type {code}"),
        shape=table.numbers(0),
        shape_signature=table.numbers(7),
        has_rank=bool(table.scalar(8, "?")),
        data=buffers[in_range(buffer, len(buffers), "buffer")] if buffer else memoryview(b""),
        quantization=_quantization(table.table(4)),
        sparsity=_sparsity(table.table(6)),
        is_variable=bool(table.scalar(5, "?")),
        is_external=bool(table.scalar(10, "I")),
    )


def _quantization(table: Table | None) -> Quantization:
    if table is None:
        return Quantization()
    scales, zero_points, axis = table.numbers(2, "f"), table.numbers(3, "q"), table.scalar(6, "i")
    form, blocks = table.scalar(4, "B"), None
    if form == _BLOCKWISE and (details := table.table(5)):
        shape = details.numbers(3) or (details.scalar(2, "i"),)
        blocks = Blocks(details.scalar(0, "i"), details.scalar(1, "i"), shape)
    return Quantization(scales, next(filter(None, zero_points), 0), axis, not form, blocks)


def _sparsity(table: Table | None) -> Sparsity | None:
    if table is None:
        return None
    levels = tuple(
        SparseLevel(
            None if level.scalar(0, "b") else level.scalar(1, "i"),
            _index_vector(level, 2),
            _index_vector(level, 4),
        )
        for level in table.tables(2)
    )
    return Sparsity(table.numbers(0), table.numbers(1), levels)


def _index_vector(level: Table, slot: int) -> tuple[int, ...]:
    code, vector = _INDEX_CODES.get(level.scalar(slot, "B")), level.table(slot + 1)
    return vector.numbers(0, code) if code and vector else ()


def _operator(flat: FlatBuffer, table: Table, origin: Origin, is_custom: bool, count: int) -> Operator:
    options: dict[str, Any] = {}
    unknown: list[str] = []
    for slot, union in ((3, "BuiltinOptions"), (11, "BuiltinOptions2")):
        if (code := table.scalar(slot, "B")) and (fields := table.table(slot + 1)):
            name = enumeration(union).get(code, f"{union} {code}")
            layout = OPTIONS.get(name, "").split()
            options |= _options(fields, layout)
            unknown += (
                REFUSED_OPTIONS.get((name, at), f"field {at} of {name}")
                for at in fields.slots_from(len(layout))[:1]
            )
    return Operator(
        origin=origin,
        is_custom=is_custom,
        inputs=tuple(None if at == _OMITTED else in_range(at, count, "tensor") for at in table.numbers(1)),
        outputs=_tensor_indices(table.numbers(2), count),
        intermediates=_tensor_indices(table.numbers(8), count),
        options=options,
        unknown_options=tuple(unknown),
        custom_options=_payload(flat, table, inline=5, outside=9),
    )


def _options(table: Table, layout: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for slot, field in enumerate(layout):
        match field.replace("=", ":").split(":"):
            case name, "ints":
                options[name] = table.numbers(slot)
            case name, "text":
                options[name] = table.text(slot)
            case name, "?", *default:
                options[name] = table.scalar(slot, "?", bool(default))
            case name, type_, *default:
                options[name] = table.scalar(slot, type_, int(*default))
    return options


def _entry_point(table: Table, subgraphs: list[Subgraph]) -> EntryPoint:
    subgraph = in_range(table.scalar(4, "I"), len(subgraphs), "subgraph")
    count = len(subgraphs[subgraph].tensors)
    inputs, outputs = (
        tuple((each.text(0), in_range(each.scalar(1, "I"), count, "tensor")) for each in table.tables(slot))
        for slot in (0, 1)
    )
    return EntryPoint(subgraph, inputs, outputs)
