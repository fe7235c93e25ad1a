"""Real .onnx models agree with ONNX Runtime, and load as clean graphs."""

import functools
from collections import Counter

import numpy as np
import onnxruntime
import pytest

import nnsched
from nnsched.devices import CpuDevice
from nnsched.ops.calls import feature_level
from tests import hub_models
from tests.data import data_path

FROM_THE_HUB = {
    "minilm": hub_models.minilm,
    "minilm_quantized": lambda: hub_models.minilm("onnx/model_quantized.onnx"),
    "resnet18": hub_models.resnet18,
}


def path_of(name):
    if name not in FROM_THE_HUB:
        return data_path("models", f"{name}.onnx")
    data_path("models")  # The bare suite fetches nothing.
    try:
        return FROM_THE_HUB[name]()
    except (ModuleNotFoundError, OSError) as failure:
        pytest.skip(f"cannot fetch or export {name}: {failure}")


@functools.cache
def model_of(name):
    return nnsched.load(path_of(name))


def kinds_in(graph):
    return Counter(operation.kind for operation in graph.operations)


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def sentences(batch, length):
    random = np.random.default_rng([batch, length])
    mask = np.arange(length) < np.linspace(length, 1, batch)[:, None]
    return [
        random.integers(1000, 20000, (batch, length)),
        mask.astype(np.int64),
        np.zeros(mask.shape, np.int64),
    ]


def speech(batch, samples, rate):
    return [noise(batch, samples), noise(2, batch, 128), np.array(rate)]


def results_of_both(name, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path_of(name), options)
    with nnsched.Runtime([CpuDevice(threads=2)]) as runtime:
        net = runtime.compile_sync(model_of(name))
        assert [each.name for each in net.inputs] == [each.name for each in session.get_inputs()]
        assert [each.name for each in net.outputs] == [each.name for each in session.get_outputs()]
        for inputs in feeds:
            expected = session.run(None, {each.name: x for each, x in zip(net.inputs, inputs, strict=True)})
            yield from zip(net.run_sync(*inputs), expected, strict=True)


FEEDS = {
    "mobilenet_v2_f32": lambda: [[noise(1, 3, 224, 224)]],
    "ultraface_rfb_320": lambda: [[noise(1, 3, 240, 320)]],
    "silero_vad": lambda: [speech(1, 576, 16000), speech(3, 576, 16000), speech(2, 288, 8000)],
    "resnet18": lambda: [[noise(batch, 3, 224, 224)] for batch in (1, 3)],
    "minilm": lambda: [sentences(*shape) for shape in [(1, 1), (1, 9), (3, 40), (2, 129)]],
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_model_agrees_with_onnx_runtime(name):
    for result, expected in results_of_both(name, FEEDS[name]()):
        assert result.shape == expected.shape
        assert np.abs(result - expected).max() <= 2e-4 * np.abs(expected).max()


def test_dynamic_quantisation_gives_nearly_the_same_embeddings():
    for both in results_of_both("minilm_quantized", [sentences(1, 12), sentences(1, 64)]):
        ours, theirs = (tokens[0].mean(0) for tokens in both)
        assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.99


@pytest.mark.parametrize("name", ["mobilenet_v2_f32", "ultraface_rfb_320", "resnet18"])
def test_an_image_model_is_transposed_once_and_is_all_nnapi(name):
    graph = model_of(name).graph
    assert [each.inputs for each in graph.operations if each.kind == "TRANSPOSE"] == [graph.inputs]
    assert all(feature_level(graph, each) for each in graph.operations)
    assert not kinds_in(graph).keys() & {"RELU6", "PAD", "SHAPE"}


def test_resnet_is_its_layers_alone():
    expected = {"CONV_2D": 20, "ADD": 8, "MAX_POOL_2D": 1, "MEAN": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}
    assert kinds_in(model_of("resnet18").graph) == {"TRANSPOSE": 1, **expected}


@pytest.mark.parametrize("name", ["minilm", "minilm_quantized"])
def test_a_transformer_layer_is_twelve_operations(name):
    graph = model_of(name).graph
    first = next(at for at, each in enumerate(graph.operations) if each.kind == "LAYER_NORMALIZATION")
    layer = {"FULLY_CONNECTED": 6, "ATTENTION": 1, "GELU": 1, "ADD": 2, "LAYER_NORMALIZATION": 2}
    assert Counter(each.kind for each in graph.operations[first + 1 :]) == {
        kind: 6 * n for kind, n in layer.items()
    }
    weights = {
        graph.tensors[each.inputs[1]].type.dtype.name
        for each in graph.operations
        if each.kind == "FULLY_CONNECTED"
    }
    assert weights == {"int8" if "quantized" in name else "float32"}
