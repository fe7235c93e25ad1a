from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nnsched.cli import main
from tests.onnx_files import onnx_file
from tests.tflite_files import operator, subgraph, tensor, write

PIXELS = np.arange(0, 240, 8, dtype=np.uint8).reshape(2, 5, 3)
PLANES = PIXELS.transpose(2, 0, 1)


@pytest.fixture(autouse=True)
def files(cli):
    """Two models that take pictures of any size, and give them back."""
    Path("any.onnx").write_bytes(onnx_file("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }"))
    x, y = (tensor((1, 1, 1, 3), name=name, shapeSignature=[1, -1, -1, 3]) for name in "xy")
    Path("any.tflite").write_bytes(write(subgraph([x], [y], [operator("RELU", [x], [y])])))
    Image.fromarray(PIXELS).save("picture.png")


@pytest.mark.parametrize(("model", "expected"), [("any.onnx", PLANES), ("any.tflite", PIXELS)])
def test_a_picture_keeps_its_size_where_the_model_leaves_that_open(cli, model, expected):
    cli("run", model, "picture.png", "-o", "out.npy")
    assert np.load("out.npy").tolist() == [expected.tolist()]


def test_shape_sets_the_size_of_a_picture(cli):
    assert "float32[1, 3, 1, 8]" in cli("run", "any.onnx", "picture.png", "--shape", "x=1,3,1,8")


def test_an_array_of_another_size_gets_its_batch_axis(cli):
    np.save("planes.npy", PLANES.astype(np.float32))
    cli("run", "any.onnx", "planes.npy", "-o", "out.npy")
    assert np.load("out.npy").tolist() == [PLANES.tolist()]


def test_the_plan_is_for_the_inputs_that_are_measured(cli):
    assert "float32[1, 3, 2, 5]" in cli("explain", "any.onnx", "picture.png", "--measure", "--std", 255)


@pytest.mark.parametrize("command", ["bench", "verify", "explain"])
@pytest.mark.parametrize(("shape", "notes"), [([], 1), (["--shape", "x=1,3,1,1"], 0)])
def test_extents_that_nobody_gave_are_noted(capsys, command, shape, notes):
    with pytest.raises(SystemExit):
        main([command, "any.onnx", *shape])
    assert capsys.readouterr().err.count("open extents, taken as 1; set them with --shape") == notes


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_each_command_that_takes_pictures_normalises_them(cli, command):
    cli(command, "any.onnx", "picture.png", "--mean", 127.5, "--std", 127.5)
    assert "no input is one" in cli(command, "any.onnx", "--std", 2, status=1)


def test_a_librarys_warning_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 8)
    with pytest.raises(SystemExit):
        main(["run", "any.onnx", "picture.png", "--std", "1"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: Image size (10 pixels)")
