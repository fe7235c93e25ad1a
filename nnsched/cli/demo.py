"""nnsched demo"""

import asyncio
from pathlib import Path

import numpy as np

from nnsched.cli import options, terminal
from nnsched.cli.plan_text import show_plan
from nnsched.core.errors import Error
from nnsched.graph.types import Array
from nnsched.runtime.io.tensors import Result
from nnsched.runtime.net import Net

_DATA = Path(__file__).with_name("demo_data")
_SHADES = " .:+#"


def demo() -> None:
    """Read digits across a HIDL driver, an AIDL one and the CPU."""
    with np.load(_DATA / "digits.npz") as digits:
        images, labels = digits["images"], digits["labels"]
    devices = [str(_DATA / "hidl-1.0.toml"), "aidl-1", "cpu"]
    with options.set_up(_DATA / "digits.tflite", devices, placement=options.Placement.ANDROID) as setup:
        net = setup.compile()
        show_plan({"model": net.name, **net.plan.explain()})
        scores = np.concatenate([result[0] for result in asyncio.run(_run_all(net, images))])
    answers = scores.argmax(axis=1)
    terminal.heading(f"{len(images)} digits that the model was not trained on, all run at once")
    for rows in images[..., 0].transpose(1, 0, 2):
        terminal.say("".join(_SHADES[round(value * (len(_SHADES) - 1))] for value in rows.ravel().tolist()))
    terminal.say("".join(f"{answer:^8}" for answer in answers), style="bold")
    terminal.say("".join(f"{score:^8.0%}" for score in scores.max(axis=1)), style="dim")
    terminal.heading(f"{(answers == labels).sum()} of {len(labels)} are right.")
    if (answers != labels).any():
        raise Error(f"the answers should have been {labels.tolist()}")
    terminal.say(
        "For a model of your own: nnsched explain MODEL.tflite -d hidl-1.2 -d cpu --placement android"
    )


async def _run_all(net: Net, images: Array) -> list[Result]:
    return await asyncio.gather(*(net.run(image[None]) for image in images))
