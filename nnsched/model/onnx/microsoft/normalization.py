"""Normalisations, with the residual sums that come before them in a transformer."""

from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.microsoft.schema import Definition
from nnsched.model.onnx.operator import Operator, at_least_float32
from nnsched.model.onnx.operators.normalization import inverse_rms, rms_normalization
from nnsched.model.optimize.movement import cast
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis


def _simplified(op: Operator) -> list[Value]:
    x = op.input()
    axes = range(normalized_axis(op["axis"], x.rank), x.rank)
    return [rms_normalization(op), cast(inverse_rms(at_least_float32(x), axes, op["epsilon"]), Kind.FLOAT32)]


def _skip(op: Operator) -> list[Value | None]:
    """ONNX Runtime's CPU kernel leaves the two statistics unwritten."""
    support(not op.wants(1) and not op.wants(2), f"{op.schema.name} with its statistics")
    op.widen()
    x, bias, epsilon = op.input(), op.argument("bias"), op["epsilon"]
    total = (x + bias if bias else x) + op.input(1)  # In this order, the layer before takes both.
    if op.schema.name == "SkipLayerNormalization":
        result = total.apply("LAYER_NORMALIZATION", op.input(2), op.optional(3), epsilon=epsilon)
    else:
        result = total.apply("RMS_NORMALIZATION", op.input(2), epsilon=epsilon)
    return [result, None, None, total]


_SKIP_OUTPUTS = "output mean:U? inv_std_var:U? input_skip_bias_sum?"
DEFINITIONS = (
    Definition(
        "SimplifiedLayerNormalization",
        _simplified,
        "X scale:V",
        "Y:V inv_std_var:U?",
        {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
        domain="",
    ),
    Definition(
        "SkipLayerNormalization", _skip, "input skip gamma beta? bias?", _SKIP_OUTPUTS, {"epsilon": 1e-12}
    ),
    Definition(
        "SkipSimplifiedLayerNormalization", _skip, "input skip gamma bias?", _SKIP_OUTPUTS, {"epsilon": 1e-12}
    ),
)
