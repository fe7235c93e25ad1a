"""The operators of ONNX Runtime's own domain that its quantiser writes, spelt out in standard ones."""

from collections.abc import Iterator

from onnx import FunctionProto, NodeProto, helper

from nnsched.model.onnx.errors import support

DOMAIN = "com.microsoft"
_OPSET = 13
_ON_REALS = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax"
STANDARD_FORMS = {"QGemm": "Gemm", **{f"QLinear{name}": name for name in _ON_REALS.split()}}
"""Each dequantises its inputs, applies a standard operator, and quantises the result."""


def function_for(node: NodeProto) -> FunctionProto:
    own = {each.name: each.i for each in node.attribute}
    support(not own.get("channels_last"), f"{node.op_type} with channels_last")
    names = [f"input {at}" for at in range(max(len(node.input), 9))]
    opsets = [helper.make_opsetid("", max(10, min(own.get("opset", _OPSET), _OPSET)))]
    nodes = list(_nodes(node, names, transposes_weights=bool(own.get("transB"))))
    return helper.make_function(DOMAIN, node.op_type, names, nodes[-1].output, nodes, opsets)


def _nodes(node: NodeProto, names: list[str], *, transposes_weights: bool) -> Iterator[NodeProto]:
    """Each operand comes as its integers, scale and zero point; the result as the last two."""
    kind = STANDARD_FORMS[node.op_type]
    binary = (0, 3), 6
    places = {"Add": binary, "Mul": binary, "Gemm": ((0, 3), 7), "Concat": (range(2, len(node.input), 3), 0)}
    operands, result = places.get(kind, ((0,), 3))
    reals = [f"real {at}" for at in operands]
    for at, real in zip(operands, reals, strict=True):
        axis = 0 if transposes_weights else None
        yield helper.make_node("DequantizeLinear", names[at : at + 3], [real], axis=axis)
    if kind == "Gemm" and any(node.input[6:7]):
        alpha = next((each.f for each in node.attribute if each.name == "alpha"), 1.0)
        yield helper.make_node("Constant", [], ["alpha"], value_float=alpha)
        yield helper.make_node("Mul", [names[1], names[4]], ["product"])
        yield helper.make_node("Mul", ["product", "alpha"], ["step"])
        yield helper.make_node("DequantizeLinear", [names[6], "step"], ["bias"], axis=-1)
        reals.append("bias")
    standard = helper.make_node(kind, reals, ["real"])
    standard.attribute.extend(each for each in node.attribute if each.name not in ("channels_last", "opset"))
    yield standard
    if kind != "Gemm" or any(node.input[result:]):
        yield helper.make_node("QuantizeLinear", ["real", *names[result : result + 2]], ["integers"])
