"""Classifies a picture: python examples/classify.py MODEL.tflite PICTURE [LABELS.txt]

Any classifier with one input of shape [1, height, width, 3] will do, such as the MobileNets in
github.com/google-coral/test_data. A float model is fed values from -1 to 1, as MobileNets expect.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import nnsched


def pixels_for(tensor: nnsched.TensorInfo, path: str) -> np.ndarray:
    _, height, width, _ = tensor.shape
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    pixels = np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR), np.float32)[None]
    if tensor.dtype.kind == "f":
        return (pixels / 127.5 - 1).astype(tensor.dtype)
    return (pixels + np.iinfo(tensor.dtype).min).astype(tensor.dtype)


async def classify(model: str, picture: str, labels: str | None = None) -> None:
    async with nnsched.Runtime() as runtime:
        net = await runtime.compile(model)
        result = await net.run(pixels_for(net.inputs[0], picture))
    scores = net.outputs[0].dequantize(result[0]).ravel()
    names = dict(enumerate(Path(labels).read_text("utf-8-sig").splitlines())) if labels else {}
    for index in np.argsort(-scores, kind="stable")[:3]:
        print(f"{scores[index]:.2f}  {index}  {names.get(index, '')}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        asyncio.run(classify(*sys.argv[1:]))
    except (nnsched.Error, OSError) as error:
        sys.exit(str(error))
