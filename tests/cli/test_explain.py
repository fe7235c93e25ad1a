import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import nnsched
from nnsched.cli.wording import Wording
from nnsched.devices import CpuDevice, SimulatedDevice
from nnsched.devices.interface import Costs
from nnsched.model.delegate import delegated
from tests.fakes import FakeDevice, model_of
from tests.tflite_files import operator, subgraph, tensor, write

PACKAGE = Path(nnsched.__file__).parent
DIGITS = PACKAGE / "cli" / "demo_data" / "digits.tflite"
SPLIT = "-d", "hidl-1.0", "-d", "cpu", "--placement", "android"


def write_chain(*kinds, shape=(1, 3)):
    tensors = [tensor(shape, name=f"t{at}") for at in range(len(kinds) + 1)]
    operators = [operator(kind, [tensors[at]], [tensors[at + 1]]) for at, kind in enumerate(kinds)]
    Path("chain.tflite").write_bytes(write(subgraph(tensors[:1], tensors[-1:], operators)))
    return "chain.tflite"


def picky_device():
    return FakeDevice("picky", 31, prefers=nnsched.MemoryPreference(512, 32))


def test_the_text_has_steps_reasons_memory_and_the_other_placement(cli):
    text = cli("explain", write_chain("TANH", "ABS", "TANH"), *SPLIT)
    for line in (
        r"3 steps by the android placement, predicted to take .* \(simulated\)",
        r"Android 10 \(feature level 29\) is the oldest .* operation 1 \(ABS\)",
        r" 2 hidl-1.0 2 1 \d+ µs 24 B",
        r"On hidl-1.0, steps 0, 2: operations 0, 2 \(2 TANH\)",
        r"not hidl-1.0: it needs feature level 29",
        r"input t0 float32\[1, 3\] \(64, 1\) read by 0",
        r"t2 \(64, 64\) 1 2 64 12 64",
        r"1 step by the cost placement.*\n.*\n hidl-1.0 0, 2 none \n cpu 1 0-2",
    ):
        assert re.search(line, text), line
    assert "\x1b" not in cli("explain", "sub.tflite")
    assert "simulated" not in cli("explain", "sub.tflite")


def test_an_operation_that_no_release_takes_is_named(cli):
    told = json.loads(cli("explain", write_chain("TANH", "GELU"), "--json"))
    assert told["android"]["release"] is None
    assert told["android"]["operations"] == [{"index": 1, "name": "GELU"}]


def test_the_json_is_versioned_and_each_of_its_fields_is_documented(cli):
    told = json.loads(cli("explain", DIGITS, *SPLIT, "--json", "--shape", "image=4,8,8,1"))
    assert (told["version"], told["simulated"], told["inputs"][0]["type"]) == (1, True, "float32[4, 8, 8, 1]")
    manual = (PACKAGE.parent / "docs" / "inspecting.md").read_text()
    assert [key for key in set(re.findall(r'"(\w+)":', json.dumps(told))) if f"`{key}`" not in manual] == []


def test_nothing_is_compiled_and_yet_the_preferences_are_the_compiled_ones(cli, tmp_path):
    Path("npu.toml").write_text(
        'feature_level = 31\noperations = ["TANH"]\n[memory]\nalignment = 256\npadding = 128\n'
        "[performance]\ndefault = {time = 0.1}"
    )
    model = write_chain("TANH", "ABS")
    script = "import atexit, sys; atexit.register(lambda: print('numba' in sys.modules)); "
    script += "from nnsched.cli import main; main()"
    environment = {**os.environ, "NNSCHED_CACHE_DIR": "kernels", "PYTHONPATH": str(PACKAGE.parent)}
    arguments = f"explain {model} -d npu.toml -d cpu --placement android --json --html plan.html".split()
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True)
    text, imported = printed.rsplit(maxsplit=1)
    assert imported == "False"
    assert not Path("kernels").exists()
    with nnsched.Runtime([SimulatedDevice("npu.toml"), CpuDevice()]) as runtime:
        compiled = runtime.compile_sync(model, placement="android").plan.explain()
    assert compiled["inputs"][0]["preference"] == {"alignment": 256, "padding": 128}
    for key in ("inputs", "outputs", "temporaries", "pools"):
        assert json.loads(text)[key] == compiled[key]


def test_a_device_of_ones_own_is_asked_for_its_preference(cli):
    told = json.loads(cli("explain", "sub.tflite", "-d", f"{__name__}:picky_device", "--json"))
    assert told["inputs"][0]["preference"] == {"alignment": 512, "padding": 32}


def test_measuring_times_each_step(cli):
    Path("slow.toml").write_text(
        'feature_level = 31\noperations = ["TANH"]\nlaunch_seconds = 0.002\n[performance.default]\ntime = 0.1'
    )
    arguments = f"explain {write_chain('TANH', 'ABS')} -d slow.toml -d cpu --placement android".split()
    assert json.loads(cli(*arguments, "--json"))["measured_seconds"] is None
    told = json.loads(cli(*arguments, "--json", "--measure"))
    first, second = told["steps"]
    assert min(told["measured_seconds"], first["measured_seconds"], second["measured_start"]) >= 0.002
    assert re.search("measured at .*predicted measured", cli(*arguments, "--measure"), re.S)


def test_both_placements_are_predicted_from_a_calibration(cli, monkeypatch):
    slow = Costs(launch_seconds=7.0)
    monkeypatch.setattr("nnsched.runtime.runtime.calibrate", lambda devices, *_: dict.fromkeys(devices, slow))
    told = json.loads(cli("explain", "sub.tflite", "-d", "reference", "--calibrate", "--json"))
    assert told["calibrated"]
    assert [round(each["predicted_seconds"]) for each in (told, told["alternative"])] == [7, 7]


def test_the_delegates_forms_count_towards_the_oldest_release():
    model = model_of(lambda b, x: b.hard_swish(x))
    with nnsched.Runtime([FakeDevice()]) as runtime:
        both = model, replace(model, graph=delegated(model.graph))
        told = [runtime.compile_sync(each).plan.explain()["android"] for each in both]
    assert [(each["release"], len(each["operations"])) for each in told] == [("11", 1), ("8.1", 0)]


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_a_required_device_fails_for_each_operation_elsewhere(cli, output):
    arguments = "explain", write_chain("TANH", "ABS", "TANH", "ABS"), *SPLIT, *output
    complaint = cli(*arguments, "--require-device", "hidl-1.0", status=1)
    assert "has 2 operations not on hidl-1.0" in complaint
    assert re.search(r"operations 1, 3 \(2 ABS\).*needs feature level 29", complaint, re.S)
    cli(*arguments, "--require-device", "hidl-1.0", "--require-device", "cpu")
    cli("explain", write_chain("TANH"), *SPLIT, "--require-device", "hidl-1.0")


def test_a_long_model_is_told_of_briefly(cli):
    model = write_chain(*["TANH", "RELU", "LOGISTIC"] * 100, shape=(64, 64))
    assert len(cli("explain", model, "-d", "aidl-1", "-d", "hidl-1.0", "-d", "cpu").splitlines()) < 45


def test_reasons_that_differ_only_in_their_times_give_the_range():
    def operation(index, time):
        rejections = [{"device": "hidl-1.0", "reason": f"it would take {time} µs, against 2 µs"}]
        place = {"scope": "main", "step": 0, "device": "cpu"}
        return {**place, "index": index, "name": "ADD", "reason": "it is fastest", "rejections": rejections}

    operations = [operation(0, "30"), operation(3, "1,200"), operation(4, "4.5")]
    words = Wording({"steps": [], "control_flow": operations})
    ((where, reasons),) = words.reasons(operations)
    assert where == "On cpu, step 0: operations 0-4 (3 ADD)"
    assert reasons == ["here: it is fastest", "not hidl-1.0: it would take 4.5 to 1,200 µs, against 2 µs"]
