import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, plain_type, quantized, quantized_type, run, run_all

TABLE = np.arange(6, dtype=np.int32).reshape(2, 3)


def parts(kind, count, data=TABLE, **attrs):
    results = run_all(kind, data, to=[plain_type(data.dtype)] * count, **attrs)
    assert all(np.shares_memory(each, data) for each in results if each.size)
    return [each.tolist() for each in results]


def test_concatenation_takes_empty_parts_and_a_negative_axis():
    assert run("CONCATENATION", TABLE, TABLE[:, :0], TABLE[:, :1], axis=-1).tolist() == [
        [0, 1, 2, 0],
        [3, 4, 5, 3],
    ]


def test_concatenation_requantizes_with_rounding_and_saturation():
    same, other = quantized([7], np.uint8, 1.0, 10), quantized([0, 103, 255], np.uint8, 2.5, 100)
    assert run("CONCATENATION", same, other, axis=0).tolist() == [7, 0, 18, 255]
    assert level("CONCATENATION", same, other, axis=0) == 3
    assert level("CONCATENATION", same, same, axis=0) == 1


@pytest.mark.parametrize("kind", ["CONCATENATION", "PACK"])
def test_parts_must_fit_together(kind):
    for other in (ones(2, 4), ones(3)):
        with pytest.raises(BadDataError, match=r"cannot be (joined|packed)"):
            run(kind, ones(2, 3), other, axis=0)
    with pytest.raises(BadDataError, match="at least one input"):
        run(kind, to=plain_type(np.float32), axis=0)


def test_pack_stacks_scalars_and_keeps_quantization():
    assert run("PACK", 1, 2, 3).tolist() == [1, 2, 3]
    assert run("PACK", [1, 2], [3, 4], axis=-1).tolist() == [[1, 3], [2, 4]]
    assert (level("PACK", [1], [2]), level("PACK", 1, 2)) == (6, None)
    with pytest.raises(BadDataError, match="scale and zero point"):
        run("PACK", quantized([1], np.int8, 0.5), to=quantized_type(np.int8, 0.5, 1))


def test_splits_are_views():
    assert parts("SPLIT", 3, axis=-1, num_splits=3) == [[[0], [3]], [[1], [4]], [[2], [5]]]
    assert parts("SPLIT_V", 3, axis=1, size_splits=(1, 0, -1)) == [[[0], [3]], [[], []], [[1, 2], [4, 5]]]
    assert parts("UNPACK", 3, axis=1) == [[0, 3], [1, 4], [2, 5]]
    assert parts("UNPACK", 3, TABLE[1]) == [3, 4, 5]


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        ("SPLIT", {"num_splits": 2}, "2 equal parts"),
        ("SPLIT", {"num_splits": 0}, "num_splits is 0"),
        ("SPLIT_V", {"size_splits": (1, 1)}, "does not split"),
        ("SPLIT_V", {"size_splits": (4, -1)}, "does not split"),
        ("SPLIT_V", {"size_splits": (5, -2)}, "does not split"),
        ("SPLIT_V", {"size_splits": (3,)}, "must have 2 values"),
        ("UNPACK", {}, "does not unpack"),
    ],
)
def test_parts_must_add_up(kind, attrs, message):
    with pytest.raises(BadDataError, match=message):
        parts(kind, 2, axis=1, **attrs)
