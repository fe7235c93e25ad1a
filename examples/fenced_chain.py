"""Blurs a portrait's background with two models, which fences chain without a return to Python.

python examples/fenced_chain.py PEOPLE.tflite PICTURE OUT.png

The first model takes RGB from 0 to 1 and gives a mask, as selfie_segmentation.tflite does, from the
`mediapipe` package, version 0.10.14. The second is built here.
"""

import asyncio
import sys

import numpy as np
from PIL import Image, ImageOps

import nnsched


def blurring(height: int, width: int, mask: nnsched.TensorInfo) -> nnsched.Model:
    b = nnsched.ModelBuilder()
    sharp = b.input("picture", (1, height, width, 3))
    full_size = {"height": height, "width": width, "half_pixel_centers": True}
    opacity = b.resize_bilinear(b.input("mask", mask.shape), **full_size)
    soft = b.resize_bilinear(b.average_pool_2d(sharp, filter=24, stride=8, padding="same"), **full_size)
    return b.build(blurred=b.add(soft, b.mul(opacity, b.sub(sharp, soft))))


def pixels_of(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture, np.float32)[None] / 255


async def main(segmenter: str, path: str, out: str) -> None:
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored).convert("RGB")
    async with nnsched.Runtime() as runtime:
        people = await runtime.compile(segmenter)
        blur = await runtime.compile(blurring(picture.height, picture.width, people.outputs[0]))

        # Both runs are queued before the first one's input exists.
        filled, (small,) = nnsched.Fence(), people.allocate().inputs
        first = people.start(small, after=[filled])
        second = blur.start(pixels_of(picture), first.outputs[0])

        small[...] = pixels_of(picture.resize(small.shape[2:0:-1], Image.Resampling.BILINEAR))
        filled.signal()
        (blurred,) = await second
    Image.fromarray(np.uint8(np.rint(255 * blurred[0].clip(0, 1)))).save(out)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (nnsched.Error, OSError, ValueError) as error:
        sys.exit(str(error))
