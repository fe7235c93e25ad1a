"""A camera's pipeline: finds the face and cuts out the person in each frame, against the clock.

python examples/camera.py FACES.tflite PEOPLE.tflite PICTURE OUT.png [MILLISECONDS FOR EACH FRAME]

The models are face_detection_short_range.tflite and selfie_segmentation.tflite, from the `mediapipe`
package, version 0.10.14. The camera pans across the picture, and OUT.png is its last frame.
"""

import asyncio
import sys
import time

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import nnsched

FRAMES, FRAMES_PER_SECOND = 20, 30
ANCHORS = np.concatenate(
    [
        (np.indices((side, side))[::-1].reshape(2, -1).T.repeat(each, axis=0) + 0.5) / side
        for side, each in ((16, 2), (8, 6))
    ]
)
"""The point, from (0, 0) to (1, 1), from which each of the detector's boxes is measured."""


def pixels_for(net: nnsched.Net, frame: Image.Image) -> np.ndarray:
    _, height, width, _ = net.inputs[0].shape
    return np.asarray(frame.resize((width, height), Image.Resampling.BILINEAR), np.float32)[None] / 255


async def process(
    faces: nnsched.Net, people: nnsched.Net, frame: Image.Image, deadline: float
) -> Image.Image:
    boxes, logits = await faces.run(2 * pixels_for(faces, frame) - 1, deadline=deadline)
    best = logits.argmax()
    if logits.flat[best] < 0:
        return frame  # Nobody is there, so the second model need not run.
    shift, size = boxes[0, best, :4].reshape(2, 2) / faces.inputs[0].shape[1]
    corners = (ANCHORS[best] + shift + np.outer([-0.5, 0.5], size)) * frame.size

    (mask,) = await people.run(pixels_for(people, frame), deadline=deadline)
    opacity = Image.fromarray(np.uint8(255 * mask[0, :, :, 0])).resize(frame.size)
    shown = Image.composite(frame, Image.new("RGB", frame.size, "blue"), opacity)
    ImageDraw.Draw(shown).rectangle(corners.ravel().tolist(), outline="lime", width=3)
    return shown


async def main(detector: str, segmenter: str, picture: str, out: str, milliseconds: str = "100") -> None:
    with Image.open(picture) as stored:
        scene = ImageOps.exif_transpose(stored).convert("RGB")
    async with nnsched.Runtime() as runtime:
        faces, people = await asyncio.gather(runtime.compile(detector), runtime.compile(segmenter))
        in_flight: asyncio.Queue[asyncio.Task[Image.Image]] = asyncio.Queue()

        async def film() -> None:
            for number in range(FRAMES):
                frame = scene.crop((number, 0, scene.width - FRAMES + number, scene.height))
                deadline = time.monotonic() + float(milliseconds) / 1000
                in_flight.put_nowait(asyncio.create_task(process(faces, people, frame, deadline)))
                await asyncio.sleep(1 / FRAMES_PER_SECOND)

        camera, latest = asyncio.create_task(film()), None
        for number in range(FRAMES):  # Frames overlap, but are shown in order.
            try:
                latest = await (await in_flight.get())
                print(f"frame {number}: shown")
            except nnsched.DeadlineError:
                print(f"frame {number}: dropped")
        await camera
    if latest is None:
        sys.exit("every frame was late")
    latest.save(out)


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (nnsched.Error, OSError, ValueError) as error:
        sys.exit(str(error))
