"""PyTorch's own NNAPI back end against eager PyTorch. It prints what came of each network, as JSON."""

import json
import sys

import torch
from torch import nn
from torch.ao import quantization
from torch.backends._nnapi.prepare import convert_model_to_nnapi


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.skip = nn.quantized.FloatFunctional()
        self.pool = nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0), nn.Conv2d(8, 16, 3))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        x = self.pool(self.skip.add(x, self.block(x)))
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def quantized(network, image):
    """With its input quantised."""
    torch.backends.quantized.engine = "qnnpack"
    whole = nn.Sequential(quantization.QuantStub(), network)
    whole.qconfig = quantization.get_default_qconfig("qnnpack")
    quantization.prepare(whole, inplace=True)(image)
    quantize, network = quantization.convert(whole)
    return network, quantize(image)


def compare(network, image, channels_last):
    if channels_last:
        image = image.contiguous(memory_format=torch.channels_last)
        image.nnapi_nhwc = True
    converted = convert_model_to_nnapi(torch.jit.trace(network, image), image)
    keep.append(converted)
    expected, actual = network(image), converted(image)
    if expected.is_quantized:
        assert (actual.q_scale(), actual.q_zero_point()) == (expected.q_scale(), expected.q_zero_point())
        expected, actual = expected.int_repr(), actual.int_repr()
    return {"expected": expected.flatten().tolist(), "actual": actual.flatten().tolist()}


keep = []
"""PyTorch frees these while the interpreter shuts down."""

torch.manual_seed(0)
torch.set_num_threads(1)
with torch.no_grad():
    image = torch.randn(1, 3, 16, 16)
    floats = Network().eval(), image
    results = {
        "float": [compare(*floats, channels_last) for channels_last in (False, True)],
        "quantized": [
            compare(*quantized(Network().eval(), image), channels_last) for channels_last in (False, True)
        ],
    }

# Nothing here imports nnsched, so only the library can have.
counts = sys.modules["nnsched.ndk.device"].runtime().statistics()
steps = {name: each.requests for name, each in counts.devices.items()}
print(json.dumps({**results, "runs": counts.models["model"].succeeded, "steps": steps}))
