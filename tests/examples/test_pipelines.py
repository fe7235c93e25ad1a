"""Each example does its job on real input."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data import data_path

EXAMPLES = Path(__file__).parents[2] / "examples"
FACES, PEOPLE = "face_detection_f16.tflite", "selfie_segmentation_f16.tflite"
PORTRAIT, CAT = "inputs/grace_hopper.png", "inputs/cat.png"


def example(name, files, *others):
    command = [
        sys.executable,
        EXAMPLES / f"{name}.py",
        *(data_path("models", each) for each in files),
        *others,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture.convert("RGB"), int)


def test_classify():
    ended = example("classify", ["mobilenet_v2_uint8.tflite", CAT, "inputs/imagenet_labels.txt"])
    assert "Egyptian cat" in ended.stdout.splitlines()[0]


def test_the_camera_frames_the_face_and_cuts_out_the_person(tmp_path):
    ended = example("camera", [FACES, PEOPLE, PORTRAIT], tmp_path / "out.png", "60000")
    assert ended.stdout.splitlines() == [f"frame {number}: shown" for number in range(20)]
    shown = pixels(tmp_path / "out.png")
    rows, columns = np.nonzero((shown == (0, 255, 0)).all(-1))
    np.testing.assert_allclose(
        [columns.min(), rows.min(), columns.max(), rows.max()], [160, 137, 335, 350], atol=10
    )
    assert 0.3 < (shown == (0, 0, 255)).all(-1).mean() < 0.45


def test_the_camera_drops_late_frames(tmp_path):
    ended = example("camera", [FACES, PEOPLE, PORTRAIT], tmp_path / "out.png", "0")
    assert ended.stdout.splitlines() == [f"frame {number}: dropped" for number in range(20)]
    assert ended.stderr == "every frame was late\n"


def test_the_fenced_chain_blurs_the_flag_and_not_the_face(tmp_path):
    assert example("fenced_chain", [PEOPLE, PORTRAIT], tmp_path / "out.png").returncode == 0
    change = np.abs(pixels(tmp_path / "out.png") - pixels(data_path("models", PORTRAIT)))
    assert change[170:300, 200:320].mean() < 1
    assert change[:200, :120].mean() > 10


def test_each_caller_is_heard_saying_yes():
    files = ["silero_vad.onnx", "vww_int8.tflite", "inputs/yes.wav", "inputs/yes.wav"]
    printed = example("voice_activity", files).stdout
    first, second = (re.findall(rf"caller {caller} (\w+) at (\S+) s", printed) for caller in (0, 1))
    assert first == second
    assert first[-2:] == [("starts", "0.48"), ("stops", "0.90")]
    assert re.search(r"^[1-9]\d* background runs", printed, re.MULTILINE)


def test_every_generation_of_driver_sees_the_cat():
    _, *rows = example("driver_generations", ["mobilenet_v2_f32.tflite", CAT]).stdout.splitlines()
    assert [row.split()[1] for row in rows] == ["286"] * 6
    assert re.fullmatch(r"hidl-1.0 .*\(64, 1\) .*hidl-1.0 \(62\), cpu \(1\), hidl-1.0 \(3\)", rows[0])
    assert re.fullmatch(r"aidl-1 .*\(64, 64\) .*aidl-1 \(66\)", rows[4])


@pytest.mark.parametrize(
    "name", ["camera", "classify", "driver_generations", "fenced_chain", "voice_activity"]
)
def test_without_arguments_an_example_says_how_to_use_it(name):
    assert f"python examples/{name}.py" in example(name, []).stderr
