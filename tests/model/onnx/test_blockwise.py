"""Weights that are quantised in blocks stay narrow, and give ONNX Runtime's results."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nnsched
from nnsched.ops.families.blockwise import packed
from tests.onnx_files import agreeing_on_the_cpu, assert_gives, kinds_in, noise, onnx_file, parsed


def codes(bits, *shape):
    return np.random.default_rng(shape).integers(0, 2**bits, shape, np.uint8)


def n_bits(depth=80, bits=4, size=32, level=0, extra="", real="float", attrs="", **weights):
    blocks, dtype = -(-depth // size), np.float32 if real == "float" else np.float16
    given = {
        "w": packed(codes(bits, 19, blocks, size), bits),
        "s": (noise(19, blocks) / 2**bits).astype(dtype),
        "packed": packed(codes(bits, 19, blocks), bits),
        "real": codes(bits, 19, blocks).astype(dtype) + 0.25,
        "groups": np.random.default_rng(0).permutation(np.arange(depth, dtype=np.int32) // size),
        "bias": noise(19).astype(dtype),
    }
    attrs = f"K = {depth}, N = 19, bits = {bits}, block_size = {size}, accuracy_level = {level}{attrs}"
    node = f"y = com.microsoft.MatMulNBits <{attrs}> (x, w, s{extra})"
    return onnx_file(f"({real}[B, T, {depth}] x) => ({real}[B, T, 19] y) {{ {node} }}", **given | weights)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"size": 16, "extra": ", packed"},
        {"size": 128, "depth": 300, "extra": ', real, "", bias'},
        {"bits": 8, "extra": ", packed"},
        {"bits": 2, "depth": 96},
        {"level": 4, "depth": 96},
        {"level": 4, "size": 64, "extra": ', packed, "", bias'},
        {"level": 4, "bits": 8},
    ],
    ids=str,
)
def test_products(form):
    feeds = ([noise(*rows, form.get("depth", 80))] for rows in ((1, 1), (2, 7)))
    assert kinds_in(agreeing_on_the_cpu(n_bits(**form), *feeds)) == {"BLOCKWISE_FULLY_CONNECTED": 1}


def test_products_of_float16():
    agreeing_on_the_cpu(n_bits(real="float16"), [noise(1, 3, 80).astype(np.float16)], tolerance=2e-3)


def test_blocks_that_are_scattered_over_the_depth():
    agreeing_on_the_cpu(n_bits(depth=96, extra=", real, groups"), [noise(1, 3, 96)])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"w": codes(8, 19, 2, 16)}, "cannot hold 80 codes"),
        ({"s": noise(19, 2)}, r"scales must have shape \[19, 3\]"),
        ({"extra": ", packed", "packed": codes(8, 19, 1)}, "zero_points must have shape"),
        ({"attrs": ", weight_prepacked = 1"}, "MatMulNBits with weight_prepacked"),
    ],
)
def test_operands_that_do_not_fit_are_refused(form, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(n_bits(**form))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axes"),
    [
        (np.uint8, 4, (9, 48), (0, 1)),
        (np.uint8, 8, (9, 40), (0, -1)),
        (np.uint8, 4, (9, 2, 32), (0, 2)),
        (ml_dtypes.int4, 4, (9, 37), (0, 1)),
        (ml_dtypes.uint4, 4, (9, 48), (0, 1)),
        (ml_dtypes.uint4, 4, (20, 9), (1, 0)),
    ],
)
def test_look_ups(dtype, bits, shape, axes, has_zeros):
    coding = list(shape)
    coding[axes[1]] = -(-shape[axes[1]] // 16)
    table, zeros = (
        packed(each, bits) if dtype is np.uint8 else each.astype(dtype)
        for each in (codes(bits, *shape), codes(bits, *coding))
    )
    attrs = f"bits = {bits}, block_size = 16, gather_axis = {axes[0]}, quantize_axis = {axes[1]}"
    node = f"y = com.microsoft.GatherBlockQuantized <{attrs}> (w, at, s{', z' * has_zeros})"
    source = onnx_file(f"(int64[2, T] at) => (y) {{ {node} }}", 21, w=table, s=noise(*coding), z=zeros)
    graph = agreeing_on_the_cpu(source, [np.array([[0, 8, -1], [3, -9, 3]])], [np.array([[9], [-10]])])
    assert kinds_in(graph)["BLOCKWISE_GATHER"] == (shape[0] == 9 and len(shape) == 2)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("axis", "zeros", "use", "kind"),
    [
        (0, "", "y = MatMul (x, m)", "BLOCKWISE_FULLY_CONNECTED"),
        (1, ", z", "y = Gemm <transB = 1> (x, m, bias)", "BLOCKWISE_FULLY_CONNECTED"),
        (1, "", "t = Transpose (m) y = MatMul (x, t)", "BLOCKWISE_FULLY_CONNECTED"),
        (1, ", z", "at = ArgMax (x) y = Gather (m, at)", "BLOCKWISE_GATHER"),
        (1, ", z", "y = MatMul (x, m)", "BATCH_MATMUL"),
    ],
)
def test_blocked_dequantization(dtype, axis, zeros, use, kind):
    coding = (3, 45) if axis == 0 else (45, 3)
    weights = {"w": codes(8, 45, 45).astype(dtype), "z": codes(8, *coding).astype(dtype), "bias": noise(45)}
    nodes = f"m = DequantizeLinear <axis = {axis}, block_size = 20> (w, s{zeros}) {use}"
    model = parsed(f"(float[3, 45] x) => (y) {{ {nodes} }}", 21, s=noise(*coding) / 16, **weights)
    x = noise(3, 45)
    # ONNX Runtime would round the input, which the file does not ask for.
    graph = assert_gives(model.SerializeToString(), ([x], ReferenceEvaluator(model).run(None, {"x": x})))
    assert kinds_in(graph)[kind] == 1
    assert sum(count for name, count in kinds_in(graph).items() if "BLOCKWISE" in name) == ("BLOCK" in kind)
