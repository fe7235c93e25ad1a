"""Damaged and unsupported files end in an error that names the cause.

NNSCHED_MUTATIONS sets the number of random alterations of each file.
"""

import contextlib
import inspect
import os
import re
import struct

import flatbuffers
import numpy as np
import pytest

import nnsched
from nnsched.graph.limits import MAX_NESTING
from nnsched.model.tflite.reader import read_file
from nnsched.model.tflite.schema import OPTIONS, REFUSED_OPTIONS
from tests.data import data_path
from tests.tflite_files import assemble, constant, operator, pack, schema, subgraph, tensor, write

MUTATIONS = int(os.environ.get("NNSCHED_MUTATIONS", 25))
MOST_BYTES_RUN = 2**24


def sound_file():
    """Tensors: 0 the input, 1 the filter, 2 the bias, 3 the convolved, 4 the shape, 5 the output."""
    x, hidden, y = (
        tensor([1, 4, 4, 2], np.int8, 0.1),
        tensor([1, 4, 4, 3], np.int8, 0.2),
        tensor([1, 48], np.int8, 0.2),
    )
    operands = [x, constant(np.ones((3, 1, 1, 2)), np.int8, [0.1] * 3), constant([1, 2, 3])]
    operators = [
        operator("CONV_2D", operands, [hidden], "Conv2DOptions", strideW=1, strideH=1),
        operator("RESHAPE", [hidden, constant([1, 48])], [y]),
    ]
    return assemble(subgraph([x], [y], operators))


PARTS = {
    "file": lambda file: file,
    "graph": lambda file: file.subgraphs[0],
    "input": lambda file: file.subgraphs[0].tensors[0],
    "input scale": lambda file: file.subgraphs[0].tensors[0].quantization,
    "filter": lambda file: file.subgraphs[0].tensors[1],
    "filter scales": lambda file: file.subgraphs[0].tensors[1].quantization,
    "filter data": lambda file: file.buffers[1],
    "shape data": lambda file: file.buffers[3],
    "conv": lambda file: file.subgraphs[0].operators[0],
    "conv options": lambda file: file.subgraphs[0].operators[0].builtinOptions,
}


@pytest.mark.parametrize(
    ("part", "fields", "cause"),
    [
        ("file", {"version": 2}, "version 2 of the .tflite schema"),
        ("file", {"subgraphs": []}, "no subgraph"),
        ("graph", {"inputs": [-2]}, "there is no tensor -2"),
        ("graph", {"inputs": [0, 0]}, "'t0' is given a value twice"),
        ("graph", {"inputs": []}, "'t0' is read before anything gives it a value"),
        ("graph", {"outputs": [6]}, "there is no tensor 6"),
        ("graph", {"outputs": []}, "no outputs"),
        ("input", {"shape": [1, -4, 4, 2]}, "negative extent"),
        ("input", {"shape": [2**30] * 4}, "above the limit of 2,147,483,647 bytes"),
        ("input", {"shape": [1] * 9}, "rank 9 is above the limit"),
        ("input", {"shape": [4, 4, 2]}, r"operation 0 \(CONV_2D\): input must have rank 4"),
        ("input", {"type": 77}, "type 77 tensors"),
        ("input scale", {"scale": [float("nan")]}, "scale must be positive"),
        ("input scale", {"zeroPoint": [2**40]}, "zero point .* out of range"),
        ("filter", {"buffer": 9}, "there is no buffer 9"),
        ("filter scales", {"scale": [0.1, 0.1]}, "has 2 scales along axis 0"),
        ("filter scales", {"quantizedDimension": -1}, "no axis -1"),
        ("filter data", {"data": [1, 2]}, "needs 6 bytes, but has 2"),
        ("filter data", {"offset": 64, "size": 2**63}, "truncated or damaged"),
        ("shape data", {"data": np.int32([0, -1]).view(np.uint8)}, "cannot have the shape"),
        ("conv", {"opcodeIndex": 2}, "there is no operator code 2"),
        ("conv", {"inputs": [0, -1, 2]}, "input 1 is missing"),
        ("conv", {"inputs": [0, 1, 2, 2]}, "takes 3 inputs, not 4"),
        ("conv", {"inputs": [5, 1, 2]}, "'t5' is read before"),
        ("conv", {"outputs": [-1]}, "there is no tensor -1"),
        ("conv", {"outputs": [1]}, "'t1' is given a value twice"),
        ("conv options", {"strideW": 0}, "stride_w must be positive"),
        ("conv options", {"dilationHFactor": -1}, "dilation_h must be positive"),
        ("conv options", {"padding": 2}, "no padding scheme 2"),
        ("conv options", {"fusedActivationFunction": 9}, "no fused activation 9"),
    ],
)
def test_damage_is_named(part, fields, cause):
    file = sound_file()
    vars(PARTS[part](file)).update(fields)
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(pack(file))


def test_an_extent_must_be_of_an_integer_type():
    x, y = tensor([2], np.int32), tensor([])
    layer = operator("ONE_HOT", [x, constant(True), constant(1.0), constant(0.0)], [y])
    with pytest.raises(nnsched.BadDataError, match="depth must be of an integer type"):
        nnsched.load(write(subgraph([x], [y], [layer])))


def test_too_many_operators_are_refused_before_any_is_read():
    builder = flatbuffers.Builder()

    def holding(slot, count, offset):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(offset)
        vector = builder.EndVector()
        builder.StartObject(4)
        builder.PrependUint32Slot(0, 3, 0)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    unreadable = builder.CreateString("")
    builder.Finish(holding(2, 201, holding(3, 1000, unreadable)), file_identifier=b"TFL3")
    with pytest.raises(nnsched.BadDataError, match="limit of 200,000 operations"):
        nnsched.load(bytes(builder.Output()))


@pytest.mark.parametrize("scales", [(3e38, 3e38, 1e-45), (1e-45, 1e-45, 3e38)])
def test_absurd_scales_set_off_no_warning(run, scales, recwarn):
    file = sound_file()
    tensors = file.subgraphs[0].tensors
    for index, scale in zip((0, 1, 3, 5), (*scales, scales[-1]), strict=True):
        tensors[index].quantization.scale = np.full_like(tensors[index].quantization.scale, scale)
    assert run(pack(file), [np.ones((1, 4, 4, 2), np.int8)])[0].shape == (1, 48)
    assert not recwarn.list


def test_an_option_that_is_not_read_is_refused_if_set():
    x, y = tensor([1, 2]), tensor([1, 2])
    operands = [x, constant(np.eye(2, dtype=np.float32)), None]
    dense = operator("FULLY_CONNECTED", operands, [y], "FullyConnectedOptions", quantSpec=[1])
    with pytest.raises(nnsched.BadDataError, match=r"FULLY_CONNECTED with FullyConnectedOptions\.quant_spec"):
        nnsched.load(write(subgraph([x], [y], [dense])))
    with pytest.raises(nnsched.BadDataError, match="ABS with field 2 of FakeQuantOptions"):
        nnsched.load(write(subgraph([x], [y], [operator("ABS", [x], [y], "FakeQuantOptions", numBits=4)])))


def test_every_other_option_in_literts_schema_has_its_slot():
    source = inspect.getsource(schema)
    for table, layout in OPTIONS.items():
        (count,) = re.findall(rf"def {table}Start\(builder\):\s+builder.StartObject\((\d+)\)", source)
        assert len(layout.split()) + sum(name == table for name, _ in REFUSED_OPTIONS) == int(count), table


def test_every_truncation_is_refused():
    data = pack(sound_file())
    nnsched.load(data)
    for length in range(len(data.rstrip(b"\0"))):
        with pytest.raises(nnsched.BadDataError):
            nnsched.load(data[:length])


def branching(then, otherwise):
    flag, y = tensor([], bool), tensor([], bool)
    choice = operator(
        "IF", [flag, flag], [y], "IfOptions", thenSubgraphIndex=then, elseSubgraphIndex=otherwise
    )
    return subgraph([flag], [y], [choice])


def joining(count):
    x, y = tensor([1], bool), tensor([], bool)
    return subgraph([x], [y], [operator("CONCATENATION", [x] * count, [y], "ConcatenationOptions")])


def negating(count=1):
    flow = [tensor([], bool) for _ in range(count + 1)]
    return subgraph(
        flow[:1], flow[-1:], [operator("LOGICAL_NOT", [flow[at]], [flow[at + 1]]) for at in range(count)]
    )


@pytest.mark.parametrize(
    ("subgraphs", "cause"),
    [
        ([branching(1, -1), negating()], "there is no subgraph -1"),
        ([branching(1, 2), negating(), branching(1, 0)], "subgraph 0 calls itself"),
        ([*(branching(at + 1, 40) for at in range(40)), negating()], "nested beyond the limit"),
        ([*(branching(at + 1, at + 1) for at in range(MAX_NESTING)), negating(9)], "200,000 operations"),
        ([*(branching(at + 1, at + 1) for at in range(12)), joining(2000)], "large subgraphs over and over"),
    ],
)
def test_subgraphs_cannot_multiply_without_end(subgraphs, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(write(*subgraphs))


def test_shared_offsets_cannot_make_a_small_file_vast():
    builder = flatbuffers.Builder()

    def table(slot, offset):
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def repeated(offset):
        builder.StartVector(4, 2000, 4)
        for _ in range(2000):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    graphs = repeated(table(0, repeated(table(3, builder.CreateString("name" * 2000)))))
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, 3)
    schema.ModelAddSubgraphs(builder, graphs)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    with pytest.raises(nnsched.BadDataError, match="same bytes over and over"):
        nnsched.load(builder.Output())


def test_a_small_file_cannot_ask_for_vast_state():
    state, y = tensor([2**28], isVariable=True), tensor([])
    with pytest.raises(nnsched.BadDataError, match="constants are above the limit"):
        nnsched.load(write(subgraph([], [y], [operator("NEG", [state], [y])])))


@pytest.mark.parametrize("name", ["TFLite_Detection_PostProcess", "Convolution2DTransposeBias"])
def test_damaged_custom_options_are_named(name):
    x, y = tensor([1]), tensor([1])
    with pytest.raises(nnsched.BadDataError, match=rf"\({name}\): its options are damaged"):
        nnsched.load(write(subgraph([x], [y], [operator(name, [x, x, x], [y], b"\xff\xff\x24\x01")])))


def test_one_error_lists_all_that_is_unsupported():
    x, flag, spectrum, y, z = (
        tensor([4]),
        tensor([], bool),
        tensor([3], "COMPLEX128"),
        tensor([3]),
        tensor([3]),
    )
    flipped, chosen, inner, result = tensor([], bool), tensor([3]), tensor([3]), tensor([3])
    operators = [
        operator("MULTINOMIAL", [x], [spectrum]),
        operator("HASHTABLE_SIZE", [spectrum], [y]),
        operator("Mystery\x1b[2J", [y], [z]),
        operator("COS", [flag], [flipped]),
        operator("IF", [flipped, z], [chosen], "IfOptions", thenSubgraphIndex=1, elseSubgraphIndex=1),
    ]
    branch = subgraph([inner], [result], [operator("FlexErf", [inner], [result])])
    with pytest.raises(nnsched.BadDataError) as caught:
        nnsched.load(write(subgraph([x, flag], [chosen], operators), branch))
    for need in (
        "MULTINOMIAL",
        "COMPLEX128",
        "HASHTABLE_SIZE (first in operation 1)",
        "Mystery",
        "COS from bool",
        "FlexErf",
    ):
        assert need in str(caught.value)
    assert str(caught.value).isprintable()


def structure_of(data):
    """The offsets of all bytes but those of weights and names."""
    structure, start = np.ones(len(data), bool), np.frombuffer(data, np.uint8).ctypes.data
    for each in (each for graph in read_file(data).subgraphs for each in graph.tensors):
        if len(each.data) > 64:
            offset = np.frombuffer(each.data, np.uint8).ctypes.data - start
            structure[offset : offset + len(each.data)] = False
        if len(name := each.name.encode()) > 8 and (offset := data.find(name + b"\0")) >= 0:
            structure[offset : offset + len(name)] = False
    return np.flatnonzero(structure[:-4])


def mutated(data, offsets, rng):
    altered = bytearray(data)
    for offset in rng.choice(offsets, rng.integers(1, 4)):
        word = offset // 4 * 4
        if rng.random() < 0.3:
            altered[offset] ^= 1 << rng.integers(8)
        else:
            (old,) = struct.unpack_from("<I", altered, word)
            new = rng.choice([0, 1, 2, -1, -2, old + 1, old - 1, old + 4, old * 2, 2**16, 2**31 - 1, 2**31])
            struct.pack_into("<I", altered, word, new % 2**32)
    return bytes(altered)


def survivors(runtime, data):
    """How many altered files run. The others must end in an Error that was raised on purpose."""
    rng, offsets, count = np.random.default_rng(len(data)), structure_of(data), 0
    for _ in range(MUTATIONS):
        with contextlib.suppress(nnsched.BadDataError, nnsched.DeadlineError):
            model = nnsched.load(mutated(data, offsets, rng))
            if sum(each.type.nbytes for each in model.graph.tensors if each.type.is_static) < MOST_BYTES_RUN:
                with contextlib.closing(runtime.compile_sync(model)) as net:
                    net.run_sync(*(np.ones([n or 1 for n in each.shape], each.dtype) for each in net.inputs))
                count += 1
    return count


@pytest.mark.parametrize("name", ["digits_gru_while_f32", "mnist_lstm_f32", "dtln1_hybrid", "kws_int8"])
def test_an_altered_real_model_runs_or_is_refused(runtime, name):
    assert 0 < survivors(runtime, data_path("models", f"{name}.tflite").read_bytes()) < MUTATIONS


def test_an_altered_generated_model_runs_or_is_refused(runtime):
    assert 0 < survivors(runtime, pack(sound_file())) < MUTATIONS
