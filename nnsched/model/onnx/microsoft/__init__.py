"""A definition of each of ONNX Runtime's own operators that nnsched claims, one file for each family."""

from nnsched.model.onnx.microsoft import grouped_attention, low_bit, normalization, rotary

DEFINITIONS = {
    (each.domain, each.name): each
    for family in (grouped_attention, low_bit, normalization, rotary)
    for each in family.DEFINITIONS
}
