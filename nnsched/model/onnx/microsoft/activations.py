"""GELU in its several forms, with the bias that comes before it."""

from nnsched.model.onnx.microsoft.schema import Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.optimize.values import Value


def _gelu(op: Operator) -> Value:
    x, bias = op.input(), op.optional(1)
    return (x + bias if bias else x).apply("GELU", approximate=op.schema.name == "FastGelu")


def _quick_gelu(op: Operator) -> Value:
    """With an alpha of 1 it is SiLU."""
    x, alpha = op.input(), op["alpha"]
    return x * (x if alpha == 1 else x * alpha).apply("LOGISTIC")


DEFINITIONS = (
    Definition("Gelu", _gelu, "X", "Y", {}),
    Definition("BiasGelu", _gelu, "A B", "C", {}),
    Definition("FastGelu", _gelu, "X bias?", "Y", {}),
    Definition("QuickGelu", _quick_gelu, "X", "Y", {"alpha": 1.702}),
)
