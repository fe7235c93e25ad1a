from nnsched.graph.graph import FromTensor, Origin
from tests.graphs import graph, kinds, op, tensor

OPERATIONS = [op("NEG", [1], [2]), op("SHAPE", [1], [3]), op("FILL", [4, None], [5], shape=FromTensor(3))]
GRAPH = graph([tensor([extent]) for extent in range(6)], OPERATIONS, [0, 1, 4], [5])


def test_an_extract_is_renumbered_throughout():
    part = GRAPH.extract(GRAPH.operations[2:], [3, 4], [5])
    (fill,) = part.operations
    assert [each.type.shape for each in part.tensors] == [(3,), (4,), (5,)]
    assert (fill.inputs, fill.attrs, fill.outputs) == ((1, None), {"shape": FromTensor(0)}, (2,))
    assert fill.origin == Origin(2, "FILL")


def test_pruning_keeps_every_input_and_whatever_supplies_an_attribute():
    pruned = GRAPH.pruned()
    assert kinds(pruned) == ["SHAPE", "FILL"]
    assert [each.shape for each in pruned.types(pruned.inputs)] == [(0,), (1,), (4,)]
    assert len(pruned.tensors) == 5
