"""Turns a picture's file into a model's input."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnsched.cli import terminal
from nnsched.core.errors import BadDataError, require
from nnsched.graph.types import Array
from nnsched.runtime.io.tensors import TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, slots=True)
class Normalization:
    """A pixel x, from 0 to 255, becomes (x - mean) / std. Each is one number, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def normalization_from(mean: str | None, std: str | None) -> Normalization | None:
    if mean is None and std is None:
        return None
    normalization = Normalization(_numbers("--mean", mean or "0"), _numbers("--std", std or "1"))
    require(all(normalization.std), "--std cannot be zero")
    return normalization


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(np.asarray_chkfinite(text.split(","), float).tolist())
    except ValueError:
        raise BadDataError(f"{option} takes a number, or several between commas, not {text!r}") from None


def read_picture(path: Path, info: TensorInfo, normalization: Normalization | None) -> Array:
    """Upright, in the input's colours and layout, and stretched to its size."""
    from PIL import Image

    picture = _open(path)
    axes = _axes(info)
    extents = dict(zip(axes, info.shape or (), strict=True))
    channels = extents.get("c") or 1
    if channels != 4:  # Transparent pixels have colours too, which nobody sees.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    size = extents["w"] or picture.width, extents["h"] or picture.height
    pixels = np.asarray(picture.convert(_MODES[channels]).resize(size, Image.Resampling.BILINEAR))
    values = _stored(pixels.reshape(1, size[1], size[0], channels), info, normalization)
    dropped = tuple(at for at, axis in enumerate("nhwc") if axis not in axes)
    kept = [axis for axis in "nhwc" if axis in axes]
    return np.ascontiguousarray(values.squeeze(dropped).transpose([kept.index(axis) for axis in axes]))


def _open(path: Path) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as file:
            picture, container = ImageOps.exif_transpose(file), file.format
    except UnidentifiedImageError:
        raise BadDataError("it is not a picture, a .npy file or a .npz file") from None
    # Converting deep grey would clip it rather than scale it. Pillow gives some 16-bit files 32 bits.
    if picture.mode.startswith("I;16") or (picture.mode == "I" and container in ("PNG", "PPM")):
        deep = np.asarray(picture)
        alpha = np.where(deep == picture.info.get("transparency", -1), 0, 255)
        picture = Image.fromarray(np.dstack([deep >> 8, alpha]).astype(np.uint8))
    require(picture.mode not in ("I", "F"), "its 32-bit pixels have no fixed range; give them as a .npy file")
    return picture.convert("RGBA")


def _axes(info: TensorInfo) -> str:
    """A letter for each of the input's axes."""
    match info.shape:
        case (1 | None, _, _, 1 | 3 | 4):
            return "nhwc"
        case (1 | None, 1 | 3 | 4, _, _):
            return "nchw"
        case (_, _, 1 | 3 | 4):
            return "hwc"
        case (1 | None, height, _) if height != 1:
            return "nhw"
    raise BadDataError(f"input {info} does not have the shape of one picture; give it a .npy file")


def _stored(pixels: Array, info: TensorInfo, normalization: Normalization | None) -> Array:
    if normalization is not None:
        channels = pixels.shape[-1]
        fits = {len(normalization.mean), len(normalization.std)} <= {1, channels}
        require(fits, f"--mean and --std take one number, or one for each of the {channels} channels")
        real = (pixels - np.array(normalization.mean)) / np.array(normalization.std)
        require(info.is_quantized or info.dtype.kind == "f", f"input {info} cannot hold normalised pixels")
        return info.quantize(real)
    if info.dtype == np.int8:
        return (pixels.astype(np.int16) - 128).astype(np.int8)
    if info.dtype.kind == "f":
        terminal.note("note: pixels go in as 0 to 255. Many models want -1 to 1: --mean 127.5 --std 127.5")
    return pixels.astype(info.dtype)
