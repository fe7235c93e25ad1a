"""Small PyTorch networks of the usual kinds, with random weights. Importing this needs torch."""

import io
import warnings

import torch
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    """A function of the inputs and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def encoder():
    """Its export takes any batch, but only the length of its example."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Network(lambda x, stack: stack(x, src_key_padding_mask=x[..., 0] > 0.9), stack)


def vision_transformer():
    def forward(image, patches, first, qkv, projection, second, perceptron):
        x = patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([torch.linspace(-1, 1, 32).expand(x.shape[0], 1, 32), x], 1)
        batch, length, width = x.shape
        q, k, v = qkv(first(x)).reshape(batch, length, 3, 4, width // 4).permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q * 8**-0.5 @ k.transpose(-2, -1)).softmax(-1)
        x = x + projection((weights @ v).transpose(1, 2).reshape(batch, length, width))
        return (x + perceptron(second(x)))[:, 0]

    attention = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
    perceptron = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    return Network(forward, nn.Conv2d(3, 32, 4, 4), *attention, nn.LayerNorm(32), perceptron)


def decoder():
    def forward(x, norm, qkv, projection):
        heads = (each.unflatten(2, (4, 8)).transpose(1, 2) for each in qkv(norm(x)).split(32, 2))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return functional.gelu(projection(attended.transpose(1, 2).flatten(2)), approximate="tanh")

    return Network(forward, nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32))


def _recurrent(kind):
    layers = kind(32, 16, 2, batch_first=True, bidirectional=True), nn.Linear(32, 5)
    return Network(lambda x, cells, head: head(cells(x)[0]).log_softmax(-1), *layers)


def lstm():
    return _recurrent(nn.LSTM)


def gru():
    return _recurrent(nn.GRU)


def _stage(inputs, outputs, activation, **options):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=options.get("dilation", 1), **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation)


def segmenter():
    def forward(image, first, second, up, third, head):
        fine = first(image)
        coarse = second(functional.max_pool2d(fine, 2))
        x = third(torch.cat([fine, up(coarse), functional.interpolate(coarse, scale_factor=2)], 1))
        x = head(functional.avg_pool2d(x, 2))
        return functional.interpolate(x, image.shape[2:], mode="bilinear").softmax(1)

    down = _stage(3, 8, nn.ReLU()), _stage(8, 16, nn.LeakyReLU(), dilation=2)
    up = nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(8), nn.PReLU(8))
    return Network(forward, *down, up, _stage(32, 8, nn.SiLU()), nn.Conv2d(8, 4, 1))


def mobile_classifier():
    def forward(image, stem, depthwise, excitation, norm, head):
        x = stem(image)
        x = x + depthwise(x) * excitation(x)
        x = norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return head(x.mean((2, 3)))

    stages = _stage(3, 16, nn.Hardswish(), stride=2), _stage(16, 16, nn.ReLU6(), groups=16)
    excitation = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
    return Network(forward, *stages, excitation, nn.LayerNorm(16), nn.Linear(16, 10))


def exported(make, example, free_axes, opset):
    """The contents of an .onnx file in which batch normalisation is not folded."""
    torch.manual_seed(0)
    network, file = make().eval(), io.BytesIO()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            for each in (*layer.parameters(), *(each for each in layer.buffers() if each.ndim)):
                nn.init.uniform_(each, 0.5, 1.5)
    free = {"x": {axis: f"extent_{axis}" for axis in free_axes}}
    options = {"opset_version": opset, "do_constant_folding": False, "dynamo": False, "dynamic_axes": free}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, torch.from_numpy(example), file, input_names=["x"], **options)
    return file.getvalue()
