"""Real models from Hugging Face as .onnx files, for tests and benchmarks. They stay in its cache."""

import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def minilm(name="onnx/model.onnx"):
    """Or "onnx/model_quantized.onnx", or "tokenizer.json"."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))


def _made_once(repository, name, write):
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("nnsched", repository) / name
    if not path.exists():
        write(unfinished := path.with_suffix(f".{os.getpid()}.part"))
        unfinished.replace(path)
    return path


MINILM_FORMS = ("fused", "float16", "4-bit")


def rewritten_minilm(form):
    """As ONNX Runtime's own tools save it."""

    def write(path):
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        from onnxruntime.transformers.optimizer import optimize_model

        if form == "4-bit":
            tool = MatMulNBitsQuantizer(str(minilm()), block_size=32, is_symmetric=True, accuracy_level=4)
            tool.process()
            model = tool.model
        else:
            model = optimize_model(str(minilm()), "bert", num_heads=12, hidden_size=384)
        if form == "float16":
            model.convert_float_to_float16()
        model.topological_sort()
        onnx.save(model.model, path, "protobuf")

    return _made_once("Xenova--all-MiniLM-L6-v2", f"{form}.onnx", write)


def quantized_resnet18():
    """In QDQ form. It is calibrated on noise, so it serves only for timing."""

    def write(path):
        from onnxruntime.quantization import QuantType, quantize_static

        feeds = iter([{"image": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantize_static(resnet18(), path, reader, per_channel=True, activation_type=QuantType.QUInt8)

    return _made_once("timm--resnet18.a1_in1k", "resnet18_qdq.onnx", write)


def resnet18(*, folded=True):
    """timm/resnet18.a1_in1k with any batch size. The first call needs torch and safetensors to export it.

    Unless it is `folded`, the file keeps each batch normalisation apart from its convolution.
    """
    name = "resnet18.onnx" if folded else "resnet18_unfolded.onnx"
    return _made_once("timm--resnet18.a1_in1k", name, lambda path: _export_resnet18(path, folded))


def _export_resnet18(path, folded):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    def convolution(inputs, outputs, size, stride=1):
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride)
            self.conv2, self.bn2 = convolution(outputs, outputs, 3)
            self.downsample = nn.Sequential(*convolution(inputs, outputs, 1, stride) if stride > 1 else ())

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    net = nn.Sequential()
    stem = (*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    layers = dict(zip(("conv1", "bn1", "act1", "maxpool"), stem, strict=True))
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    for name, layer in layers.items():
        net.add_module(name, layer)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    names = {"input_names": ["image"], "output_names": ["scores"]}
    options = {"dynamic_axes": {"image": {0: "batch"}, "scores": {0: "batch"}}, "do_constant_folding": folded}
    # The older exporter is deprecated, but needs no other package.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), torch.zeros(1, 3, 224, 224), path, dynamo=False, **names, **options)
