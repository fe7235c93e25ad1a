"""Makes small .onnx files from text, and holds what they compute against ONNX Runtime."""

from collections import Counter

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

import nnsched
from nnsched.ops.reference import run_graph


def parsed(text, opset=17, **weights):
    """`text` is a graph in ONNX's own syntax, less its name."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(weights[name]), name) for name in weights
    )
    return model


def onnx_file(text, opset=17, **weights):
    return parsed(text, opset, **weights).SerializeToString()


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def kinds_in(graph):
    return Counter(operation.kind for operation in graph.operations)


def session_of(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(source, options)


def assert_close(result, expected, share=2e-4):
    """Within a share of the largest magnitude."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(result, expected, rtol=0, atol=share * np.abs(expected).max(initial=0))


def agreeing(source, *feeds, share=2e-4):
    """The file's graph, once it has given ONNX Runtime's results for each list of inputs."""
    graph, session = nnsched.load(source).graph, session_of(source)
    for inputs in feeds:
        expected = session.run(
            None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)}
        )
        for pair in zip(run_graph(graph, inputs), expected, strict=True):
            assert_close(*pair, share)
    return graph


def assert_gives(source, *cases, tolerance=2e-4):
    """Each case is inputs and results, which the reference and the CPU must match element by element."""
    model = nnsched.load(source)
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(model, shapes=[np.shape(each) for each in cases[0][0]])
        for inputs, expected in cases:
            for results in run_graph(model.graph, inputs), net.run_sync(*inputs):
                for result, wanted in zip(results, expected, strict=True):
                    np.testing.assert_allclose(result, wanted, tolerance, tolerance, strict=True)
    return model.graph


def agreeing_on_the_cpu(source, *feeds, tolerance=2e-4):
    """As `agreeing`, but on the CPU too, and element by element."""
    session = session_of(source)
    names = [each.name for each in session.get_inputs()]
    cases = [(inputs, session.run(None, dict(zip(names, inputs, strict=True)))) for inputs in feeds]
    return assert_gives(source, *cases, tolerance=tolerance)
