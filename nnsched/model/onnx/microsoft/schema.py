"""Schemas for ONNX Runtime's own operators, which the onnx package does not have."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import defs, helper

from nnsched.model.onnx.operator import Converter

DOMAIN = "com.microsoft"

_Schema = defs.OpSchema
INT, INTS, FLOAT, FLOATS, STRING, STRINGS = (
    getattr(_Schema.AttrType, name) for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
)


@dataclass(frozen=True)
class Definition:
    """Operands are names between spaces. A "?" marks an optional one, and ":X" a type other than the data's.

    An attribute is given by its default, or else by its type.
    """

    name: str
    convert: Converter
    inputs: str
    outputs: str
    attributes: dict[str, Any]
    domain: str = DOMAIN

    @cached_property
    def schema(self) -> defs.OpSchema:
        inputs, outputs = (list(map(_parameter, each.split())) for each in (self.inputs, self.outputs))
        variables = sorted({each.type_str for each in (*inputs, *outputs)})
        return _Schema(
            self.name,
            self.domain,
            1,
            inputs=inputs,
            outputs=outputs,
            type_constraints=[(each, ["tensor(float)"], "") for each in variables],  # Operations check types.
            attributes=[_attribute(*each) for each in self.attributes.items()],
        )


def _parameter(text: str) -> defs.OpSchema.FormalParameter:
    name, _, variable = text.rstrip("?").partition(":")
    option = (
        _Schema.FormalParameterOption.Optional if text.endswith("?") else _Schema.FormalParameterOption.Single
    )
    return _Schema.FormalParameter(name, variable or "T", param_option=option)


def _attribute(name: str, default: Any) -> defs.OpSchema.Attribute:
    if isinstance(default, _Schema.AttrType):
        return _Schema.Attribute(name, default, required=False)
    return _Schema.Attribute(name, helper.make_attribute(name, default))
