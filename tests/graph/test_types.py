from nnsched.graph.types import Kind, TensorType, are_compatible, merge_shapes


def test_unknown_and_zero_are_different_extents():
    assert are_compatible((None, 2), (0, 2))
    assert not are_compatible((0, 2), (1, 2))
    assert merge_shapes((0, None, None), (None, 2, None)) == (0, 2, None)
    assert TensorType(Kind.FLOAT16, (0, 2)).is_static
    assert not TensorType(Kind.FLOAT16, (None, 2)).is_static


def test_an_unknown_rank_differs_from_a_scalar():
    assert are_compatible(None, (2,))
    assert not are_compatible((), (1,))
    assert merge_shapes((), None) == ()
    shown = [str(TensorType(Kind.INT32, shape)) for shape in (None, (), (None, 0))]
    assert shown == ["int32[...]", "int32[]", "int32[?, 0]"]
