import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, quantized, run

IMAGE = np.arange(2 * 4 * 6 * 3, dtype=np.float32).reshape(2, 4, 6, 3)
ROUND_TRIPS = [
    ("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", {"block_size": 2}),
    ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", {"block_shape": (2, 3)}),
]


def test_a_block_becomes_channels_row_by_row():
    result = run("SPACE_TO_DEPTH", IMAGE, block_size=2)
    assert result[1, 1, 2].tolist() == IMAGE[1, 2:4, 4:6].ravel().tolist()


def test_each_place_in_the_block_becomes_a_whole_batch():
    result = run("SPACE_TO_BATCH_ND", IMAGE, block_shape=(2, 3))
    expected = [IMAGE[:, row::2, column::3] for row in range(2) for column in range(3)]
    np.testing.assert_array_equal(result, np.concatenate(expected))


@pytest.mark.parametrize(("there", "back", "attrs"), ROUND_TRIPS)
@pytest.mark.parametrize("image", [IMAGE, IMAGE[:0]])
def test_the_opposite_operation_undoes_it_in_both_layouts(there, back, attrs, image):
    moved = run(there, image, **attrs)
    np.testing.assert_array_equal(run(back, moved, **attrs), image, strict=True)
    planar, planar_moved = image.transpose(0, 3, 1, 2), moved.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(run(there, planar, **attrs, nchw=True), planar_moved, strict=True)
    np.testing.assert_array_equal(run(back, planar_moved, **attrs, nchw=True), planar, strict=True)


def test_sequences_are_padded_with_the_zero_point_and_cropped_again():
    sequence = quantized([[[1], [2], [3]]], np.int8, 0.5, -7)
    attrs = {"block_shape": (2,), "paddings": ((1, 2),)}
    moved = run("SPACE_TO_BATCH_ND", sequence, **attrs)
    assert moved[..., 0].tolist() == [[-7, 2, -7], [1, 3, -7]]
    assert run("BATCH_TO_SPACE_ND", moved, block_shape=(2,), crops=((1, 2),)).tolist() == [[[1], [2], [3]]]
    assert level("SPACE_TO_BATCH_ND", sequence, **attrs) is None


def test_nnapi_does_not_crop():
    assert level("BATCH_TO_SPACE_ND", IMAGE, block_shape=(1, 2), crops=((0, 0), (0, 0))) == 2
    assert level("BATCH_TO_SPACE_ND", IMAGE, block_shape=(1, 2), crops=((0, 0), (0, 1))) is None


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        ("SPACE_TO_DEPTH", {"block_size": 0}, "positive"),
        ("SPACE_TO_DEPTH", {"block_size": 4}, "does not divide"),
        ("DEPTH_TO_SPACE", {"block_size": 2}, "do not divide"),
        ("SPACE_TO_BATCH_ND", {"block_shape": (3, 3)}, "does not divide"),
        ("SPACE_TO_BATCH_ND", {"block_shape": (0, 1)}, "positive"),
        ("BATCH_TO_SPACE_ND", {"block_shape": (2, 2)}, "does not divide"),
        ("BATCH_TO_SPACE_ND", {"block_shape": (1, 1), "crops": ((3, 2), (0, 0))}, "more than the whole"),
    ],
)
def test_blocks_must_fit(kind, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(kind, IMAGE, **attrs)


def test_a_matrix_is_not_an_image():
    with pytest.raises(BadDataError, match="not an image"):
        run("SPACE_TO_BATCH_ND", ones(2, 2), block_shape=())
