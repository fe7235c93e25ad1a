"""Windows whose padding depends on extents that only a run knows, and Col2Im."""

import numpy as np
import pytest

from tests.onnx_files import agreeing, agreeing_on_the_cpu, noise, onnx_file


def open_image(axes):
    return f"float[N, 4, {', '.join('DHW'[:axes])}] x"


def images(*planes):
    return [[noise(2, 4, *plane)] for plane in planes]


@pytest.mark.parametrize("scheme", ["SAME_LOWER", "SAME_UPPER"])
@pytest.mark.parametrize(("axes", "groups"), [(1, 1), (2, 1), (2, 4), (3, 2)])
def test_same_padding_with_strides(scheme, axes, groups):
    options = f'auto_pad = "{scheme}", strides = {[2, 3, 1][:axes]}, group = {groups}'
    weights = noise(4, 4 // groups, *(3, 4, 2)[:axes])
    file = onnx_file(f"({open_image(axes)}) => (y) {{ y = Conv <{options}> (x, w) }}", w=weights)
    check = agreeing_on_the_cpu if (axes, groups) == (2, 1) else agreeing
    check(file, *images(*(plane[:axes] for plane in [(7, 6, 3), (4, 5, 2), (1, 7, 1)])))


@pytest.mark.parametrize("padding", ['auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"'])
@pytest.mark.parametrize(("axes", "groups", "outputs"), [(1, 1, "M"), (2, 1, "M"), (2, 4, 4), (2, 4, "M")])
def test_a_filter_may_have_open_extents(padding, axes, groups, outputs):
    filter_ = f"float[{outputs}, {4 // groups}, {', '.join('RS'[:axes])}] w"
    file = onnx_file(
        f"({open_image(axes)}, {filter_}) => (y) {{ y = Conv <{padding}, group = {groups}> (x, w) }}"
    )
    sizes = [(4, (3, 2)), (4 if outputs == 4 else 8, (1, 4))]
    feeds = [[noise(2, 4, *(7, 6)[:axes]), noise(count, 4 // groups, *taps[:axes])] for count, taps in sizes]
    agreeing_on_the_cpu(file, *feeds)


@pytest.mark.parametrize("scheme", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("axes", "groups"), [(1, 1), (2, 1), (2, 2), (3, 1)])
def test_a_transposed_convolution_reaches_its_output_shape(scheme, axes, groups):
    options = (
        f'auto_pad = "{scheme}", strides = {[2] * axes}, output_shape = {[8, 9, 4][:axes]}, group = {groups}'
    )
    text = f"({open_image(axes)}) => (y) {{ y = ConvTranspose <{options}> (x, w, b) }}"
    file = onnx_file(text, w=noise(4, 2, *(3, 4, 2)[:axes]), b=noise(2 * groups))
    check = agreeing_on_the_cpu if (axes, groups) == (2, 1) else agreeing
    check(file, *images(*(plane[:axes] for plane in [(4, 5, 2), (4, 4, 2), (3, 4, 2)])))


@pytest.mark.parametrize(
    ("options", "image", "block", "places"),
    [
        ("strides = [2]", [7], [3], 3),
        ("strides = [1, 2], pads = [1, 0, 2, 1], dilations = [2, 1]", [4, 5], [2, 3], 10),
        ("strides = [1, 1, 2]", [2, 3, 4], [1, 2, 2], 8),
    ],
)
def test_columns_add_up_to_an_image(options, image, block, places):
    call = f"=> (y) {{ y = Col2Im <{options}> (x, image, block) }}"
    x, sizes = noise(2, 3 * np.prod(block), places), f"int64[{len(image)}]"
    agreeing_on_the_cpu(onnx_file(f"(float[N, C, L] x) {call}", 18, image=image, block=block), [x])
    late = onnx_file(f"(float[N, C, L] x, {sizes} image, {sizes} block) {call}", 18)
    agreeing(late, [x, np.int64(image), np.int64(block)])
