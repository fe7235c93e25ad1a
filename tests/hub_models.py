"""Real models from Hugging Face as .onnx files, for tests and benchmarks. They stay in its cache."""

import os
import warnings
from pathlib import Path


def minilm(name="onnx/model.onnx"):
    """Or "onnx/model_quantized.onnx", or "tokenizer.json"."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))


def resnet18(*, folded=True):
    """timm/resnet18.a1_in1k with any batch size. The first call needs torch and safetensors to export it.

    Unless it is `folded`, the file keeps each batch normalisation apart from its convolution.
    """
    from huggingface_hub import cached_assets_path

    name = "resnet18.onnx" if folded else "resnet18_unfolded.onnx"
    path = cached_assets_path("nnsched", "timm--resnet18.a1_in1k") / name
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        _export_resnet18(unfinished, folded)
        unfinished.replace(path)
    return path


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
