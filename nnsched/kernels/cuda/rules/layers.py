"""What all kernels with sliding windows and weights share: the image that they read, and their epilogue."""

from nnsched.graph.types import TensorType
from nnsched.kernels.cuda.assembler import Assembler
from nnsched.kernels.cuda.native.epilogue import Epilogue, Output
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.native.windows import Image, Path
from nnsched.kernels.cuda.views import ABSENT, storage_of, tensor_of
from nnsched.kernels.lowering.coding import coding_of
from nnsched.kernels.lowering.layer import Layer
from nnsched.kernels.simd.records import Address
from nnsched.ops.windows import Sweep


def image_of(address: Address, type_: TensorType, channels: int, down: Sweep, across: Sweep) -> Image:
    paths = (
        Path(each.source, divisor(each.target), divisor(each.taps), each.stride, each.dilation, each.before)
        for each in (down, across)
    )
    return Image(tensor_of(address, type_, channels), channels, *paths)


def source_of(assembler: Assembler, layer: Layer) -> Image:
    """A quantised layer reads steps, since its multipliers hold the scale."""
    shape = layer.shape
    image = image_of(assembler[layer.source], layer.source_type, layer.inputs, shape.down, shape.across)
    return image._replace(tensor=image.tensor._replace(scale=1.0)) if layer.is_quantized else image


def epilogue_of(assembler: Assembler, layer: Layer, run: int) -> tuple[Epilogue, Output]:
    """Quads of channels start afresh after each `run` of them."""
    residual, storage, sums = ABSENT, None, coding_of(layer.sum_type, layer.bounds)
    if layer.residual is not None and layer.residual_type:
        residual = tensor_of(assembler[layer.residual], layer.residual_type, run | layer.residual_channels)
        storage = storage_of(layer.residual_type)
    target = tensor_of(assembler[layer.target], layer.target_type, run, layer.last_bounds)
    steps = sums.low, sums.high, sums.scale, layer.alpha
    output = Output(target, layer.outputs, *steps, residual, layer.residual_channels)
    return Epilogue(storage_of(layer.target_type), layer.formula, storage, layer.is_gated), output
