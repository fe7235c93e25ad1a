"""Ways of storing constants, entry points, custom operators and shapes that files leave open."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnsched
from nnsched.core.levels import L1, L2, L4
from nnsched.ops.calls import feature_level
from tests.tflite_files import (
    assemble,
    constant,
    operator,
    pack,
    run_litert,
    schema,
    subgraph,
    tensor,
    write,
)


def random(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def assert_like_litert(run, data, inputs, atol=1e-5, **options):
    for actual, expected in zip(run(data, inputs), run_litert(data, inputs, **options), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=atol)


def dense_file(weights, decoder=None):
    """One dense layer, whose weights first pass through the operator `decoder` if there is one."""
    x, y, plain = tensor([2, weights.shape[1]]), tensor([]), tensor(weights.shape) if decoder else weights
    decode = [operator(decoder, [weights], [plain])] if decoder else []
    layer = operator("FULLY_CONNECTED", [x, plain, None], [y], "FullyConnectedOptions")
    return assemble(subgraph([x], [y], [*decode, layer]))


def kinds_and_levels(data):
    graph = nnsched.load(data).graph
    return [(each.kind, feature_level(graph, each)) for each in graph.operations]


def test_float16_weights_are_folded(run):
    data = pack(dense_file(constant(random(3, 4), np.float16), "DEQUANTIZE"))
    assert kinds_and_levels(data) == [("FULLY_CONNECTED", L1)]
    assert_like_litert(run, data, [random(2, 4)])


def sparse_weights(segments=(0, 1, 3), indices=(2, 0, 1)):
    """A matrix of 4 by 6, as three blocks of 2 by 2."""
    rows, block = schema.DimensionMetadataT(), schema.DimensionMetadataT()
    rows.denseSize = block.denseSize = 2
    columns = schema.DimensionMetadataT()
    columns.format, columns.arraySegmentsType, columns.arrayIndicesType = 1, 1, 3
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Uint8VectorT()
    columns.arraySegments.values, columns.arrayIndices.values = list(segments), list(indices)
    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    sparsity.dimMetadata = [rows, columns, block, block]
    weights = constant(random(12), sparsity=sparsity)
    weights.shape = (4, 6)
    return weights


def test_sparse_weights_are_made_dense(run):
    data = pack(dense_file(sparse_weights(), "DENSIFY"))
    assert kinds_and_levels(data) == [("FULLY_CONNECTED", L1)]
    assert_like_litert(run, data, [random(2, 6)])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [({"indices": (2, 0, 3)}, "index is out of range"), ({"segments": (0, 4, 3)}, "segments do not match")],
)
def test_a_damaged_sparse_layout_is_refused(layout, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(pack(dense_file(sparse_weights(**layout), "DENSIFY")))


def test_int4_weights_are_unpacked_low_half_first(run):
    weights = constant(np.uint8([0x21, 0xF8, 0x07]), None, 0.5)
    weights.shape, weights.type = (3, 2), "INT4"
    (result,) = run(pack(dense_file(weights)), [np.eye(2, dtype=np.float32)])
    np.testing.assert_allclose(result.T, [[0.5, 1], [-4, -0.5], [3.5, 0]], rtol=1e-6)


def test_early_hybrid_weights_are_signed_though_stored_as_uint8(run):
    weights = constant((random(3, 4) * 127).astype(np.int8).view(np.uint8), None, 1 / 127)
    assert_like_litert(run, pack(dense_file(weights)), [random(2, 4)], atol=0.02)


def test_a_channel_of_zeros_may_have_no_scale(run):
    weights = constant(np.int8([[0, 0], [2, 4]]), None, [0, 0.5])
    (result,) = run(pack(dense_file(weights)), [np.ones((2, 2), np.float32)])
    np.testing.assert_allclose(result, [[0, 3], [0, 3]], rtol=1e-6)


@pytest.mark.parametrize("offset", [4096, 4097], ids=["aligned", "misaligned"])
def test_buffers_may_follow_the_flatbuffer_and_metadata_may_follow_them(run, offset):
    weights, x = random(3, 4), random(2, 4)
    file = dense_file(constant(weights))
    file.buffers[1].data, file.buffers[1].offset, file.buffers[1].size = None, offset, weights.nbytes
    data = pack(file).ljust(offset, b"\0") + weights.tobytes() + b"PK\x05\x06" + bytes(18)
    assert all(
        each.value.flags.aligned for each in nnsched.load(data).graph.tensors if each.value is not None
    )
    np.testing.assert_allclose(run(data, [x])[0], x @ weights.T, atol=1e-6)


def test_a_signature_picks_a_subgraph_and_names_its_inputs_and_outputs(runtime):
    x, y, a, b, difference = (tensor([2]) for _ in range(5))
    data = write(
        subgraph([x], [y], [operator("NEG", [x], [y])]),
        subgraph([a, b], [difference], [operator("SUB", [a, b], [difference], "SubOptions")]),
        signatures={
            "negate": (0, {"x": x}, {"y": y}),
            "compare": (1, {"least": b, "most": a}, {"gap": difference, "again": difference, "echo": a}),
        },
    )
    assert nnsched.load(data).signatures == ("negate", "compare")
    assert [each.name for each in runtime.compile_sync(nnsched.load(data)).inputs] == ["t0"]
    net = runtime.compile_sync(nnsched.load(data, signature="compare"))
    result = net.run_sync({"most": np.float32([5, 7]), "least": np.float32([1, 2])})
    assert [result[name].tolist() for name in ("gap", "again", "echo")] == [[4, 5], [4, 5], [5, 7]]
    with pytest.raises(nnsched.BadDataError, match="no signature 'add'; it has: 'negate', 'compare'"):
        nnsched.load(data, signature="add")


def test_an_activation_that_cannot_be_fused_follows_its_operation(run):
    x, y = tensor([2]), tensor([2])
    data = write(subgraph([x], [y], [operator("ADD", [x, x], [y], "AddOptions", fusedActivationFunction=4)]))
    assert kinds_and_levels(data) == [("ADD", L1), ("TANH", L1)]
    np.testing.assert_allclose(run(data, [random(2)])[0], np.tanh(2 * random(2)), atol=1e-6)


def test_an_operator_that_only_moves_data_may_change_its_scale(run):
    x, y = tensor([2], np.int8, 0.5), tensor([], np.int8, 0.25, 1)
    data = write(subgraph([x], [y], [operator("RESHAPE", [x, constant([1, 2])], [y])]))
    assert kinds_and_levels(data) == [("RESHAPE", L4), ("QUANTIZE", None)]
    assert run(data, [np.int8([3, -4])])[0].tolist() == [[7, -7]]


def test_options_that_change_nothing_do_not_raise_the_level():
    x, mean, y = tensor([1, 3, 4]), tensor([1, 4]), tensor([1, 2])
    operators = [
        operator("MEAN", [x, constant([1])], [mean], "ReducerOptions"),
        operator(
            "FULLY_CONNECTED", [mean, constant(random(2, 4))], [y], "FullyConnectedOptions", keepNumDims=1
        ),
    ]
    assert kinds_and_levels(write(subgraph([x], [y], operators))) == [("MEAN", L2), ("FULLY_CONNECTED", L1)]


def test_a_composite_is_replaced_by_its_decomposition(run):
    x, hidden, y, a, square, b = (tensor([3]) for _ in range(6))
    options = {"name": "cube", "decompositionSubgraphIndex": 1}
    cubes = [
        operator("STABLEHLO_COMPOSITE", [source], [target], "StableHLOCompositeOptions", **options)
        for source, target in ((x, hidden), (hidden, y))
    ]
    steps = [operator("SQUARE", [a], [square]), operator("MUL", [square, a], [b], "MulOptions")]
    data = write(subgraph([x], [y], cubes), subgraph([a], [b], steps))
    assert [each.origin.index for each in nnsched.load(data).graph.operations] == [0, 0, 1, 1]
    np.testing.assert_allclose(run(data, [random(3)])[0], random(3) ** 9, rtol=1e-5)


def test_a_vector_of_conditions_selects_rows(run):
    rows, a, b, y = tensor([2], bool), tensor([2, 2]), tensor([2, 2]), tensor([])
    data = write(subgraph([rows, a, b], [y], [operator("SELECT", [rows, a, b], [y])]))
    assert_like_litert(run, data, [np.array([True, False]), random(2, 2), -random(2, 2)])


@pytest.mark.parametrize("stored", [1, 8], ids=["too small to run", "usable"])
def test_axes_that_the_signature_leaves_open_take_any_extent(run, stored):
    x, y = tensor([1, stored, stored, 2], shapeSignature=[1, -1, -1, 2]), tensor([1, 1, 1, 3])
    operands = [x, constant(random(3, 3, 3, 2)), constant(random(3))]
    layer = operator("CONV_2D", operands, [y], "Conv2DOptions", padding=1, strideW=1, strideH=1)
    data = write(subgraph([x], [y], [layer]))
    assert nnsched.load(data).free_axes == ({0, 1, 2},)
    assert_like_litert(run, data, [random(1, 5, 7, 2)])


@pytest.mark.parametrize("regular", [False, True], ids=["fast", "regular"])
@pytest.mark.parametrize("background", [0, 1])
def test_detection_postprocessing(run, regular, background):
    options = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3}
    options |= {"max_detections": 4, "max_classes_per_detection": 1, "use_regular_nms": regular}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.4, "detections_per_class": 2}
    deltas, scores, outputs = (
        tensor([1, 20, 4]),
        tensor([1, 20, 3 + background]),
        [tensor([]) for _ in range(4)],
    )
    operands = [deltas, scores, constant(np.abs(random(20, 4)))]
    detect = operator("TFLite_Detection_PostProcess", operands, outputs, flexbuffers.Dumps(options))
    data = write(subgraph([deltas, scores], outputs, [detect]))
    assert_like_litert(run, data, [random(*deltas.shape), np.abs(random(*scores.shape))], reference=False)


@pytest.mark.parametrize(("padding", "size"), [(1, [8, 10]), (2, [9, 11])], ids=["same", "valid"])
def test_mediapipes_transposed_convolution(run, padding, size):
    x, y = tensor([1, 4, 5, 2]), tensor([1, *size, 3])
    operands = [x, constant(random(3, 3, 3, 2)), constant(random(3))]
    layer = operator("Convolution2DTransposeBias", operands, [y], struct.pack("<3i", padding, 2, 2))
    assert_like_litert(run, write(subgraph([x], [y], [layer])), [random(*x.shape)], reference=False)
