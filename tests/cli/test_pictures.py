import numpy as np
import pytest
from PIL import Image

from nnsched.cli.pictures import normalization_from, read_picture
from nnsched.core.errors import BadDataError
from nnsched.graph.types import Kind, TensorType
from nnsched.memory.preference import MINIMUM
from nnsched.runtime.io.tensors import TensorInfo

COLOUR = np.arange(0, 240, 8, dtype=np.uint8).reshape(2, 5, 3)
GREY = COLOUR[..., 0]


@pytest.fixture
def read(tmp_path):
    def read(
        pixels, shape, kind=Kind.UINT8, scale=0.0, mean=None, std=None, *, mode=None, suffix="png", **saving
    ):
        path, picture = tmp_path / f"picture.{suffix}", Image.fromarray(pixels)
        (picture.convert(mode, palette=Image.Palette.ADAPTIVE) if mode else picture).save(path, **saving)
        info = TensorInfo("x", TensorType(kind, shape, scale), MINIMUM)
        return read_picture(path, info, normalization_from(mean, std)).tolist()

    return read


def test_layouts(read):
    assert read(COLOUR, (1, 2, 5, 3)) == read(COLOUR, (None, None, None, 3)) == [COLOUR.tolist()]
    assert read(COLOUR, (1, 3, 2, 5)) == [COLOUR.transpose(2, 0, 1).tolist()]
    assert read(COLOUR, (2, 5, 3)) == COLOUR.tolist()
    assert read(GREY, (1, 2, 5)) == [GREY.tolist()]
    assert np.shape(read(COLOUR, (1, 7, 6, 1))) == (1, 7, 6, 1)
    with pytest.raises(BadDataError, match="shape of one picture"):
        read(COLOUR, (1, 30))


def test_grey_pictures_of_8_and_16_bits(read):
    expected = np.stack([GREY] * 3, axis=-1).tolist()
    assert read(GREY, (2, 5, 3)) == read(GREY.astype(np.uint16) * 257, (2, 5, 3)) == expected
    for suffix in ("pgm", "tiff"):
        assert read(GREY.astype(np.uint16) * 257, (2, 5, 3), suffix=suffix) == expected
    for dtype in (np.int32, np.float32):
        with pytest.raises(BadDataError, match="no fixed range"):
            read(GREY.astype(dtype), (2, 5, 3), suffix="tiff")


def test_palettes_inks_and_grey_with_alpha(read):
    assert (
        read(COLOUR, (2, 5, 3), mode="P")
        == read(COLOUR, (2, 5, 3), mode="CMYK", suffix="tiff")
        == COLOUR.tolist()
    )
    assert read(np.array([[[10, 255], [10, 0]]], np.uint8), (1, 1, 2, 1)) == [[[[10], [255]]]]
    for grey in (GREY, GREY.astype(np.uint16) * 257):
        assert read(grey[:, :1], (1, 2, 1, 1), transparency=0) == [[[[255]], [[120]]]]


def test_transparent_pixels_are_white_unless_the_model_takes_alpha(read):
    pixels = np.array([[[10, 20, 30, 255], [10, 20, 30, 0]]], np.uint8)
    assert read(pixels, (1, 1, 2, 3)) == [[[[10, 20, 30], [255, 255, 255]]]]
    assert read(pixels, (1, 1, 2, 4)) == [pixels.tolist()]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_a_picture_is_turned_upright(read, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    assert read(np.rot90(COLOUR), (2, 5, 3), suffix=suffix, exif=exif, lossless=True) == COLOUR.tolist()


def test_normalisation_and_quantisation(read):
    pixel = np.array([[[0, 100, 255]]], np.uint8)
    assert read(pixel, (1, 1, 3), Kind.FLOAT32, mean="10,0,5", std="10") == [[[-1, 10, 25]]]
    assert read(pixel, (1, 1, 3), Kind.QINT8, 0.5, std="5") == [[[0, 40, 102]]]
    assert read(pixel, (1, 1, 3), Kind.QINT8, 0.5) == [[[-128, -28, 127]]]


@pytest.mark.parametrize(
    ("std", "message"), [("0", "zero"), ("a", "a number"), ("nan", "a number"), ("1,2", "3 channels")]
)
def test_a_bad_normalisation_is_named(read, std, message):
    with pytest.raises(BadDataError, match=f"--std.*{message}"):
        read(COLOUR, (2, 5, 3), Kind.FLOAT32, std=std)
