"""MediaPipe's operators on landmarks, against geometry that can be worked out by hand."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnsched
from tests.tflite_files import operator, subgraph, tensor, write

CROP = {
    "left_rotation_idx": 0,
    "right_rotation_idx": 1,
    "subset_idxs": [0, 1, 2],
    "output_width": 4,
    "output_height": 2,
    "scale_x": 2.0,
    "scale_y": 1.5,
    "target_rotation_radians": 0.0,
}


def file_of(name, shapes, options=None):
    inputs, output = [tensor(shape) for shape in shapes], tensor([])
    stored = options and bytes(flexbuffers.Dumps(options))
    return write(subgraph(inputs, [output], [operator(name, inputs, [output], stored)]))


def matrix(across, down):
    return np.float32([[[*across[:2], 0, across[2]], [*down[:2], 0, down[2]], [0, 0, 1, 0], [0, 0, 0, 1]]])


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        # The crop's x runs down the image. The box of 8 by 2 about (9, 24) grows to 16 by 3.
        (0.0, matrix((0, -1.5, 10.5), (4, 0, 16))),
        (np.pi / 2, matrix((1, 0, 7), (0, 6, 18))),
    ],
)
def test_a_crop_follows_the_line_and_the_box(run, target, expected):
    landmarks = np.float32([[[10, 20, 1], [10, 28, 2], [8, 22, 3], [99, 99, 4]]])
    file = file_of("Landmarks2TransformMatrix", [(1, 4, 3)], CROP | {"target_rotation_radians": target})
    np.testing.assert_allclose(run(file, [landmarks])[0], expected, atol=1e-4)


@pytest.mark.parametrize("depth", [2, 3])
def test_landmarks_are_mapped_and_keep_their_depth(run, depth):
    landmarks = np.float32([[[1, 2, 7], [-3, 0, 8]]])[..., :depth]
    file = file_of("TransformLandmarks", [landmarks.shape, (1, 4, 4)])
    (result,) = run(file, [landmarks, matrix((2, 1, 10), (0, -1, 5))])
    np.testing.assert_array_equal(result, np.float32([[[14, 3, 7], [4, 5, 8]]])[..., :depth])


def test_an_image_is_read_between_its_centres_and_is_zero_beyond_them(run):
    image = np.float32(1 + 10 * np.arange(3)[:, None] + np.arange(4)).reshape(1, 3, 4, 1)
    file = file_of(
        "TransformTensorBilinear", [image.shape, (1, 4, 4)], {"output_width": 3, "output_height": 2}
    )
    (result,) = run(file, [image, matrix((1.5, 0, 0), (0, 0.5, 1.75))])
    np.testing.assert_allclose(result[0, :, :, 0], [[16.25, 17.75, 0], [21.25, 22.75, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "change", "cause"),
    [
        ((1, 4, 3), {"subset_idxs": [4]}, "no such landmarks"),
        ((1, 4, 3), {"subset_idxs": []}, "no such landmarks"),
        ((1, 4, 3), {"subset_idxs": 1}, "options are damaged"),
        ((1, 4, 3), {"output_width": 0}, "cannot crop to 0 by 2"),
        ((1, 4, 3), {"bbox_size_multiplier": 2.0}, "with the option 'bbox_size_multiplier'"),
        ((1, 1, 1, 12), {}, r"landmarks that are not \[batch, count, 3\]"),
    ],
)
def test_refusals(shape, change, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(file_of("Landmarks2TransformMatrix", [shape], CROP | change))
