"""Holds one of ONNX Runtime's own operators against ONNX Runtime."""

from onnx import helper, numpy_helper

from tests.onnx_files import agreeing_on_the_cpu


class Stored:
    """An operand that is a constant of the file."""

    def __init__(self, array):
        self.array = array


def one_node(kind, operands, outputs="y", domain="com.microsoft", **attrs):
    """The file and its inputs. Their first axis is open, and so is their last but one.

    In `outputs`, "_" stands for one that is left out.
    """
    names = ["" if each is None else f"x{at}" for at, each in enumerate(operands)]
    given = {name: each for name, each in zip(names, operands, strict=True) if name}
    stored = [numpy_helper.from_array(x.array, name) for name, x in given.items() if isinstance(x, Stored)]
    fed = {name: x for name, x in given.items() if not isinstance(x, Stored)}

    def declared(name, x):
        shape = [None if at == 0 or at == x.ndim - 2 else n for at, n in enumerate(x.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    results = [name.strip("_") for name in outputs.split()]
    node = helper.make_node(kind, names, results, domain=domain, **attrs)
    inputs = [declared(*each) for each in fed.items()]
    graph = helper.make_graph(
        [node], kind, inputs, [helper.make_empty_tensor_value_info(each) for each in results if each], stored
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), list(
        fed.values()
    )


def agrees(kind, operands, outputs="y", tolerance=2e-5, **attrs):
    """Gives the graph."""
    return agreeing_on_the_cpu(*one_node(kind, operands, outputs, **attrs), tolerance=tolerance)
