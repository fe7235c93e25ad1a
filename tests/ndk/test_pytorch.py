"""PyTorch as it is published finds the library by name, and runs on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.data import needs
from tests.ndk.client import library_path

PROFILES = {
    "hidl": 'feature_level = 29\noperations = ["CONV_2D"]\n[performance]\ndefault = {time = 0.1, power = 1}',
    "aidl": "feature_level = 31\n[performance]\ndefault = {time = 0.5, power = 1}",
}


@pytest.mark.parametrize("drivers", [[], ["hidl", "aidl"]], ids=["cpu", "split"])
def test_float_and_quantised_networks_agree_with_eager_pytorch(drivers, tmp_path):
    needs("torch")
    for name in drivers:
        (tmp_path / f"{name}.toml").write_text(PROFILES[name])
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(library_path().parent),
        "NNSCHED_DEVICES": ",".join(f"{name}.toml" for name in drivers),
    }
    command = [sys.executable, Path(__file__).with_name("torch_client.py")]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))

    for each in report["float"]:
        np.testing.assert_allclose(each["actual"], each["expected"], rtol=1e-4, atol=1e-5)
    for each in report["quantized"]:
        assert np.ptp(each["expected"]) > 100
        np.testing.assert_allclose(each["actual"], each["expected"], rtol=0, atol=2)
    assert report["runs"] == len(report["float"]) + len(report["quantized"]) == 4
    assert all(report["steps"][name] >= 2 * report["runs"] for name in drivers)
    assert not drivers or report["steps"]["cpu"] == 0
