"""What PyTorch exports, and what ONNX Runtime's tools make of that, loads as a clean graph that agrees."""

import onnx
import pytest

import nnsched
from tests.data import needs
from tests.onnx_files import agreeing, kinds_in, noise

SEQUENCES = (0, 1), [(2, 7, 32), (3, 11, 32), (1, 1, 32)]
IMAGES = (0, 2, 3), [(2, 3, 16, 16), (1, 3, 24, 32)]
INPUTS = {
    "encoder": ((0,), [(2, 7, 32), (3, 7, 32)]),
    **dict.fromkeys(("decoder", "lstm", "gru"), SEQUENCES),
    **dict.fromkeys(("vision_transformer", "segmenter", "mobile_classifier"), IMAGES),
}
BLOCK = {"ATTENTION": 1, "GELU": 1}


def export(name, opset):
    """The file, and inputs of several shapes."""
    needs("torch")
    from tests import torch_models

    free_axes, shapes = INPUTS[name]
    file = torch_models.exported(getattr(torch_models, name), noise(*shapes[0]), free_axes, opset)
    return file, [[noise(*shape)] for shape in shapes]


@pytest.mark.parametrize(
    ("name", "opset", "expected"),
    [
        (name, opset, expected)
        for name, oldest, expected in [
            ("encoder", 14, {"ATTENTION": 2, "GELU": 2, "LAYER_NORMALIZATION": 4, "TRANSPOSE": 0}),
            ("decoder", 14, {**BLOCK, "LAYER_NORMALIZATION": 1, "TRANSPOSE": 0}),
            ("vision_transformer", 9, {**BLOCK, "LAYER_NORMALIZATION": 2, "TRANSPOSE": 1}),
            ("lstm", 9, {"UNIDIRECTIONAL_SEQUENCE_LSTM": 4, "LOG_SOFTMAX": 1}),
            ("gru", 9, {"GRU": 4, "LOG_SOFTMAX": 1}),
            ("segmenter", 9, {"CONV_2D": 4, "TRANSPOSE_CONV_2D": 1, "ADD": 0, "TRANSPOSE": 2}),
            ("mobile_classifier", 9, {"HARD_SWISH": 1, "LAYER_NORMALIZATION": 1, "TRANSPOSE": 1}),
        ]
        for opset in sorted({oldest, 14, 20})
    ],
)
def test_an_export_agrees_and_its_layers_are_recognised(name, opset, expected):
    file, feeds = export(name, opset)
    kinds = kinds_in(agreeing(file, *feeds))
    assert {kind: kinds[kind] for kind in expected} == expected


@pytest.mark.parametrize(
    "case",
    [
        "normalize torchscript float16",
        "squeezed torchscript float32",
        "scripted_loop torchscript float32",
        "packed_lstm torchscript float32",
        "padded_attention dynamo float32",
        "embedding_bag dynamo float32",
        "filter_from_input dynamo float32",
    ],
)
def test_a_sample_of_the_corpus(case):
    """`make exports` runs it all."""
    needs("torch", *["onnxscript"] * ("dynamo" in case))
    from tests.exports import check

    with nnsched.Runtime() as runtime:
        check(runtime, *case.split())


class Calibration:
    def __init__(self, feeds):
        self.feeds = ({"x": x} for (x,) in feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")]
)
@pytest.mark.parametrize("name", ["segmenter", "mobile_classifier"])
def test_static_quantisation_runs_in_eight_bits(name, form, activations, tmp_path):
    from onnxruntime.quantization import QuantFormat, QuantType, quant_pre_process, quantize_static

    (file, feeds), real, path = export(name, 17), tmp_path / "real.onnx", tmp_path / "model.onnx"
    quant_pre_process(onnx.load_from_string(file), real, skip_symbolic_shape=True)
    options = {"quant_format": QuantFormat[form], "activation_type": QuantType[activations]}
    quantize_static(real, path, Calibration(feeds), per_channel=True, reduce_range=True, **options)
    graph = agreeing(path, *feeds, share=0.03)  # A few of the output's 256 steps.
    convolutions = [each.inputs[0] for each in graph.operations if each.kind == "CONV_2D"]
    assert {type_.kind.is_quantized for type_ in graph.types(convolutions)} == {True}
    assert kinds_in(graph)["TRANSPOSE"] <= 2


def test_a_conversion_to_float16_agrees():
    file, feeds = export("vision_transformer", 17)
    from onnxruntime.transformers.float16 import convert_float_to_float16

    halved = convert_float_to_float16(onnx.load_from_string(file), keep_io_types=True)
    assert kinds_in(agreeing(halved.SerializeToString(), *feeds, share=5e-3))["ATTENTION"] == 1
