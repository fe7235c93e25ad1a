"""A damaged file ends in a result or in nnsched.Error, and an unsupported one lists all that it needs."""

import contextlib
import importlib.util
import random

import numpy as np
import onnx
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import noise, onnx_file, parsed

FILES = {
    "image": onnx_file(
        """(float[N, 3, 8, 8] x) => (float[N, 4] y) {
            a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, v)
            b = BatchNormalization (a, v, v, v, v)
            c = Relu (b)
            d = Resize <mode = "linear"> (c, , scales)
            e = MaxPool <kernel_shape = [2, 2]> (d)
            f = ConvTranspose <group = 4> (e, depthwise)
            g = GlobalAveragePool (f)
            h = Flatten (g)
            y = Gemm <transB = 1> (h, m, v)
        }""",
        w=noise(4, 3, 3, 3),
        v=np.abs(noise(4)),
        m=noise(4, 4),
        depthwise=noise(4, 1, 2, 2),
        scales=np.float32([1, 1, 2, 2]),
    ),
    "sequence": onnx_file(
        """(float[N, L, 4] x) => (float[L, 1, N, 1] y, float[N, L, 4] z) {
            size = Shape <end = 2> (x)
            shape = Concat <axis = 0> (size, heads)
            a = Reshape (x, shape)
            q = Transpose <perm = [0, 2, 1, 3]> (a)
            k = Transpose <perm = [0, 2, 3, 1]> (a)
            s = MatMul (q, k)
            p = Softmax (s)
            o = MatMul (p, q)
            t = Transpose <perm = [2, 0, 1, 3]> (o)
            r = Reshape (t, rows)
            n = LayerNormalization (r, v)
            y = GRU <hidden_size = 1> (n, w, u)
            i = QuantizeLinear (x, step)
            z = DequantizeLinear (i, step)
        }""",
        heads=[2, 2],
        rows=[0, 0, -1],
        v=noise(4),
        w=noise(1, 3, 4),
        u=noise(1, 3, 1),
        step=np.float32(0.1),
    ),
    "control": onnx_file(
        """(float[N, 4] x, bool c) => (float[N, 4] y, float[3, N, 4] all) {
            y, all = Loop (count, , x) <body = body (int64 i, bool go, float[N, 4] a) => (going, b, each) {
                going = Identity (go)
                b = If (c) <
                    then_branch = yes () => (t) { t = local.Twice <by = 2.0> (a) },
                    else_branch = no () => (e) { e = Pad (a, pads) }>
                each = Neg (b)
            }>
        }
        <domain: "local", opset_import: ["" : 17]>
        Twice <by> (a) => (b) { k = Constant <value_float: float = @by> () b = Mul (a, k) }""",
        count=3,
        pads=[0, 1, 0, -1],
    ),
}


def load_and_run(data):
    graph = nnsched.load(data).graph
    types = graph.types(graph.inputs)
    if all(type_.is_static and type_.size < 10_000 for type_ in types):
        return run_graph(graph, [np.ones(type_.extents, type_.dtype) for type_ in types], loop_timeout=0.05)
    return None


def with_bytes_changed(data, rng):
    damaged = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(damaged))
        damaged[at] = rng.choice((0, 1, 127, 255, damaged[at] ^ 1 << rng.randrange(8)))
    return bytes(damaged)


def with_a_field_changed(data, rng):
    """Damage that still parses, and so reaches further."""
    model = onnx.load_from_string(data)
    node, tensor = rng.choice(model.graph.node), rng.choice(model.graph.initializer)
    number = rng.choice((0, 1, -1, 2, 5, -7, 2**31, 2**62))
    names = ["", tensor.name, *(name for each in model.graph.node for name in each.output)]
    match rng.randrange(6):
        case 0:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 1:
            node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
        case 2:
            for attribute in node.attribute:
                attribute.i = number
                attribute.ints[-1:] = [number] * rng.randrange(3)
        case 3:
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.flat[rng.randrange(values.size)] = number
            tensor.raw_data = values.tobytes()
        case 4:
            tensor.dims[:] = rng.choice(([*tensor.dims, 1], tensor.dims[::-1], [number]))
        case _:
            model.opset_import[0].version = rng.randrange(32)
    return model.SerializeToString()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damaged", [with_bytes_changed, with_a_field_changed])
@pytest.mark.parametrize("name", FILES)
def test_damage_ends_in_a_result_or_an_error(name, damaged):
    assert load_and_run(FILES[name])
    refused = 0
    for seed in range(100):
        try:
            load_and_run(damaged(FILES[name], random.Random(seed)))
        except nnsched.Error:
            refused += 1
    assert 10 < refused < 100


def test_a_truncated_file_is_refused():
    for length in range(1, len(FILES["image"]) - 50, 23):
        with pytest.raises(nnsched.BadDataError, match="truncated"):
            nnsched.load(FILES["image"][:length])


def test_an_unsupported_file_lists_all_that_it_needs():
    file = onnx_file("""(float[2, 2] x, string[1] words) => (a, b, c, d) {
        a = TfIdfVectorizer (x)
        b = com.microsoft.Rfft (a)
        c = Cast <to = 14> (x)
        d = LRN <size = 2> (x)
    }""")
    with pytest.raises(nnsched.BadDataError, match="it needs what nnsched does not support") as caught:
        nnsched.load(file)
    needs = [
        "TfIdfVectorizer (first in operation 0)",
        "com.microsoft.Rfft",
        "string tensors",
        "complex64",
        "LRN of an even",
    ]
    assert [need for need in needs if need not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Neg (y) y = Neg (a)", "operation 0 depends on its own result"),
        ("y = Neg (nothing)", "tensor 'nothing' is read before anything gives it a value"),
        ("y = Neg (x) y = Abs (x)", "tensor 'y' is given a value twice"),
        ("y = Neg <axis = 1> (x)", r"operation 0 \(Neg\): it has no attribute 'axis'"),
        ("y = Transpose <perm = [0, 0]> (x)", "is not an order of the axes"),
    ],
)
def test_a_senseless_graph_is_refused_with_its_cause(body, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(onnx_file(f"(float[2, 2] x) => (y) {{ {body} }}"))


def test_a_function_that_calls_itself_is_refused():
    file = onnx_file("""(float[2] x) => (y) { y = local.Again (x) }
        <domain: "local", opset_import: ["local" : 1]> Again (a) => (b) { b = local.Again (a) }""")
    with pytest.raises(nnsched.BadDataError, match="nested beyond the limit"):
        nnsched.load(file)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(nnsched.BadDataError, match="it has opset 99, and nnsched reads up to"):
        nnsched.load(parsed("(float[2] x) => (y) { y = Neg (x) }", 99).SerializeToString())


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(nnsched.Error, match=r'pip install "\.\[onnx\]"'):
        nnsched.load(FILES["image"])


def test_too_many_operations_are_refused_before_any_is_converted():
    """The first node is senseless, so converting it would give another error."""
    model = parsed("(float[2] x) => (y) { y = Neg (nothing) }")
    model.graph.node.extend([onnx.helper.make_node("Neg", ["x"], [""])] * 200_000)
    calls = "b = local.F{0} (a)" + " unused = local.F{0} (a)" * 9
    functions = "".join(
        f'<domain: "local", opset_import: ["local" : 1]> F{at} (a) => (b) {{ {calls.format(at + 1)} }}'
        for at in range(6)
    )
    nested = parsed(f"(float[2] x) => (y) {{ z = Neg (nothing) y = local.F0 (x) }} {functions}")
    for each in model, nested:
        with pytest.raises(nnsched.BadDataError, match="above the limit of 200,000 operations"):
            nnsched.load(each.SerializeToString())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", [np.nan, np.inf, 0, 1e-45])
def test_senseless_numbers_raise_no_warning(number):
    text = (
        """(int8[1, 1, 2, 2] x) => (y) { y = QLinearConv (x, step, zero, w, one, zero, one, zero, bias) }"""
    )
    weights = {"w": np.ones((1, 1, 1, 1), np.int8), "bias": np.int32([7]), "zero": np.int8(0)}
    with contextlib.suppress(nnsched.Error):
        load_and_run(onnx_file(text, step=np.float32(number), one=np.float32(1e-30), **weights))
