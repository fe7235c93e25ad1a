"""Ray takes over signals, threads and the environment, so the tests on a cluster share a process apart."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import nnsched
from nnsched.devices import RayDevice
from tests.data import needs
from tests.local_ray import ROOT


def test_on_a_local_cluster():
    needs("ray")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_ray.py")]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("ray", "advice"), [(None, r"\.\[ray\]"), (SimpleNamespace(is_initialized=bool), "RAY_ADDRESS")]
)
def test_without_ray_or_a_cluster_it_says_what_to_do(monkeypatch, ray, advice):
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(nnsched.Error, match=advice) as raised:
        RayDevice("cpu")
    assert raised.value.code is nnsched.ResultCode.UNAVAILABLE_DEVICE
