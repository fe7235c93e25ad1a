"""A definition of each of ONNX Runtime's own operators that nnsched claims, one file for each family."""

from nnsched.model.onnx.microsoft import (
    activations,
    attention,
    dynamic_quantization,
    embedding,
    grouped_attention,
    layers,
    low_bit,
    normalization,
    rotary,
)

DEFINITIONS = {
    (each.domain, each.name): each
    for family in (
        activations,
        attention,
        dynamic_quantization,
        embedding,
        layers,
        grouped_attention,
        low_bit,
        normalization,
        rotary,
    )
    for each in family.DEFINITIONS
}
