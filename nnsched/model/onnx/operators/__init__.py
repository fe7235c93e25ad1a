"""A converter for each ONNX operator that nnsched claims, one file for each family."""

from nnsched.model.onnx.operator import Converter
from nnsched.model.onnx.operators import (
    attention,
    control,
    convolution,
    elementwise,
    generation,
    indexing,
    movement,
    normalization,
    padding,
    pooling,
    products,
    quantization,
    recurrent,
    reduction,
    resizing,
    rotary,
    sequences,
    spectra,
)

_BY_FUNCTION_BODY = (
    "AffineGrid BlackmanWindow Celu CenterCropPad GeGLU HammingWindow HannWindow "
    "NegativeLogLikelihoodLoss Shrink SoftmaxCrossEntropyLoss SwiGLU Swish"
)

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BY_FUNCTION_BODY.split(), lambda _: None),
    **attention.CONVERTERS,
    **control.CONVERTERS,
    **convolution.CONVERTERS,
    **elementwise.CONVERTERS,
    **generation.CONVERTERS,
    **indexing.CONVERTERS,
    **movement.CONVERTERS,
    **normalization.CONVERTERS,
    **padding.CONVERTERS,
    **pooling.CONVERTERS,
    **products.CONVERTERS,
    **quantization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reduction.CONVERTERS,
    **resizing.CONVERTERS,
    **rotary.CONVERTERS,
    **sequences.CONVERTERS,
    **spectra.CONVERTERS,
}
