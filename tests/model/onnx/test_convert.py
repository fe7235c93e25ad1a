"""What the node cases leave out: whole files, older opsets, and forms with many options."""

import gc
import itertools
import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import nnsched
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.program import Program
from nnsched.memory.packing import strategy_for
from nnsched.ops.reference import run_graph
from tests.onnx_files import agreeing, agreeing_on_the_cpu, kinds_in, noise, onnx_file

SUM = "(float[batch, length, 2] x, float[batch, length, 1] z) => (y) { y = Add (x, z) }"


def test_each_symbol_is_tried_large_and_small():
    model = nnsched.load(onnx_file(SUM))
    assert model.free_axes == ({0, 1}, {0, 1})
    assert model.graph.likely_shapes == (((2, 48, 2), (2, 48, 1)), ((1, 1, 2), (1, 1, 1)))


def test_a_named_extent_that_the_weights_fix_is_solved_for():
    file = onnx_file("(float[N, depth] x) => (y) { y = Concat <axis = 0> (x, w) }", w=noise(3, 77))
    assert nnsched.load(file).graph.likely_shapes == (((2, 77),), ((1, 77),))


@pytest.mark.parametrize("kind", ["MatMul", "Gemm"])
def test_an_open_depth_must_be_that_of_the_weights(kind):
    file = onnx_file(f"(float[N, depth] x) => (y) {{ y = {kind} (x, w) }}", w=noise(7, 3))
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(file)
        assert net.run_sync(noise(2, 7))[0].shape == (2, 3)
        with pytest.raises(nnsched.BadDataError, match="rows of 7"):
            net.run_sync(noise(2, 14))


def test_shapes_that_a_model_refuses_are_neither_likely_nor_stored():
    graph = nnsched.load(onnx_file("(float[1, 1, N] x) => (y) { y = Conv (x, w) }", w=noise(1, 1, 3))).graph
    assert graph.likely_shapes == (((1, 1, 320),),)
    assert graph.types(graph.inputs)[0].shape == (1, 1, None)


def test_axes_with_one_symbol_need_not_be_equal():
    file = onnx_file("(float[N] x, float[N] z) => (y) { y = Shape (z) }")
    assert run_graph(nnsched.load(file).graph, [noise(2), noise(5)])[0].tolist() == [5]


def test_unsorted_nodes_are_sorted_and_keep_their_indices():
    file = onnx_file("""(float[2] x, bool c) => (y) {
        y = If (c) <then_branch = yes () => (t) { t = Abs (a) }, else_branch = no () => (e) { e = Exp (a) }>
        a = Sin (x)
    }""")
    graph = agreeing(file, [noise(2), np.array(True)], [noise(2), np.array(False)])
    assert {each.kind: each.origin.index for each in graph.operations}.items() >= {"SIN": 1, "IF": 0}.items()


def test_a_scan_takes_as_long_as_it_needs():
    """NNAPI's limit on the time of a loop is not one of ONNX's."""
    body = "step (float[4] s, float[4] row) => (float[4] t, float[4] u) { t = Sub (row, s) u = Abs (t) }"
    scan = f"y, z = Scan <body = {body}, num_scan_inputs = 1> (start, x)"
    file = onnx_file(f"(float[4] start, float[T, 4] x) => (y, z) {{ {scan} }}")
    assert nnsched.load(file).loop_timeout == math.inf
    agreeing_on_the_cpu(file, [noise(4), noise(300, 4)], [noise(4), noise(1, 4)])


def test_a_loop_may_end_early_and_grow_what_it_carries():
    file = onnx_file("""(float[N] x, int64 most, float limit, bool start) => (y, sums) {
        y, sums = Loop (most, start, x) <body = round (int64 i, bool go, a) => (on, b, sum) {
            b = Concat <axis = 0> (a, a)
            sum = ReduceSum <keepdims = 0> (b)
            on = Less (sum, limit)
        }>
    }""")
    limits = (3, 1e9), (9, 20), (1, 0)
    agreeing(
        file, *([np.ones(2, "f"), np.array(n), np.array(limit, "f"), np.array(True)] for n, limit in limits)
    )


def test_loading_leaves_no_cycle_that_would_keep_the_weights_alive():
    def load_and_build():
        nnsched.load(onnx_file(SUM))
        builder = nnsched.ModelBuilder()
        builder.build(builder.add(builder.input("x", (3,)), noise(3)))

    load_and_build()
    while gc.collect():  # What an array of objects holds goes only in a later pass.
        pass
    gc.disable()
    try:
        load_and_build()
        assert gc.collect() == 0
    finally:
        gc.enable()


GRIDS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    ("mode", "rounding"),
    [("linear", "floor"), ("cubic", "floor"), *(("nearest", each) for each in ROUNDINGS)],
)
def test_resize_agrees_in_every_mode(mode, rounding, grid):
    attrs = f'mode = "{mode}", nearest_mode = "{rounding}", coordinate_transformation_mode = "{grid}"'
    targets = [(", t", np.float32([1, 1, *each])) for each in [(2, 4), (1.5, 0.75)]] + [
        (", , t", [1, 2, 8, 3])
    ]
    for (operands, target), plane in itertools.product(targets, ("4, 6", "H, W")):
        text = f"(float[1, 2, {plane}] x) => (y) {{ y = Resize <{attrs}> (x, {operands}) }}"
        agreeing(onnx_file(text, 19, t=target), [noise(1, 2, 4, 6)])


@pytest.mark.parametrize(("opset", "samples"), [(10, 0), (10, 2), (16, 0), (16, 2)])
def test_regions_may_reach_outside_the_image(opset, samples):
    text = f"""(float[2, 3, 6, 8] x, float[N, 4] r, int64[N] i) => (y) {{
        y = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5, sampling_ratio = {samples}>
            (x, r, i)
    }}"""
    regions = np.float32([[1, 2, 13, 9], [-7, -5, 6, 21], [3, 3, 3.5, 3.2]])
    agreeing(onnx_file(text, opset), [noise(2, 3, 6, 8), regions, np.int64([1, 0, 1])])


QUANTIZED = {"w": np.int8(noise(8, 4) * 60), "step": np.float32(0.02), "zero": np.int8(0)}


def dense_weights(graph):
    (dense,) = (each for each in graph.operations if each.kind == "FULLY_CONNECTED")
    return graph.tensors[dense.inputs[1]].type.dtype


def test_dynamic_quantisation_rounds_the_input_as_the_file_says():
    text = """(float[N, 8] x) => (y) {
        q, scale, offset = DynamicQuantizeLinear (x)
        sums = MatMulInteger (q, w, offset, zero)
        reals = Cast <to = 1> (sums)
        both = Mul (scale, step)
        y = Mul (reals, both)
    }"""
    graph = agreeing(onnx_file(text, **QUANTIZED), [noise(3, 8)], [np.zeros((1, 8), "f")], share=1e-5)
    assert kinds_in(graph) == {"ROUND_TO_8_BITS": 1, "FULLY_CONNECTED": 1}
    assert dense_weights(graph) == np.int8


def test_weights_quantised_alone_become_real():
    text = "(float[N, 8] x) => (y) { real = DequantizeLinear (w, step, zero) y = MatMul (x, real) }"
    graph, x = nnsched.load(onnx_file(text, **QUANTIZED)).graph, noise(3, 8)
    assert dense_weights(graph) == np.float32
    np.testing.assert_allclose(run_graph(graph, [x])[0], x @ QUANTIZED["w"] * 0.02, atol=1e-5)


@pytest.mark.parametrize(
    ("stored", "widening"),
    [(TensorProto.FLOAT16, "Cast <to = 1> (w)"), (TensorProto.INT4, "DequantizeLinear (w, one)")],
)
def test_narrow_weights_are_widened_while_loading(stored, widening):
    weights, x = np.arange(-8, 8).reshape(4, 4), noise(3, 4)
    narrow = weights.astype(helper.tensor_dtype_to_np_dtype(stored))
    text = f"(float[N, 4] x) => (y) {{ wide = {widening} y = MatMul (x, wide) }}"
    graph = nnsched.load(onnx_file(text, 21, w=narrow, one=np.float32(1))).graph
    assert kinds_in(graph) == {"FULLY_CONNECTED": 1}
    np.testing.assert_allclose(run_graph(graph, [x])[0], x @ weights, atol=1e-5)


def test_a_merged_decoder_is_also_readied_for_empty_caches():
    file = onnx_file("""(float[1, heard] x, float[1, 2, heard, 4] past_key, bool[1] cached) => (y) {
        y = If (cached) <then_branch = yes () => (t) { t = Abs (x) },
            else_branch = no () => (e) { e = Exp (x) }>
    }""")
    assert nnsched.load(file).graph.likely_shapes[-1] == ((1, 320), (1, 2, 0, 4), (1,))


SCAN = """(float[{0}, 4] start, float[n, {0}, 4] x) => (end, y, z) {{
    end, y, z = Scan <num_scan_inputs = 1, body = step (state, row) => (next, out, before) {{
        mixed = MatMul (state, w)
        sum = Add (mixed, row)
        next = Tanh (sum)
        out = Identity (next)
        before = Neg (state)
    }}> (start, x)
}}"""


@pytest.mark.parametrize("batch", ["3", "batch"])
def test_a_scan_writes_its_outputs_in_place_within_one_command_buffer(batch):
    file = onnx_file(SCAN.format(batch), w=noise(4, 4))
    agreeing_on_the_cpu(file, *([noise(3, 4), noise(steps, 3, 4)] for steps in (5, 1, 40)))
    program = Program(nnsched.load(file).graph, Context(1, strategy_for(multi_axis=False)))
    program.warm()
    assert program.ready_commands([noise(3, 4), noise(9, 3, 4)])


def test_a_loop_that_may_end_early_makes_no_room_for_its_limit():
    file = onnx_file("""(int64 limit, float x) => (y) <bool yes = {1}, int64 three = {3}> {
        y = Loop <body = round (int64 at, bool going) => (more, out) {
            more = Less (at, three)
            out = Identity (x)
        }> (limit, yes)
    }""")
    agreeing_on_the_cpu(file, [np.array(2**62), np.array(7, "f")])
