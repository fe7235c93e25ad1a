import subprocess
import sys
from pathlib import Path

import pytest

import nnsched
from nnsched.core.errors import BadDataError, FileError
from nnsched.devices import DeviceType, FeatureLevel, Kind, Performance, SimulatedDevice
from nnsched.devices.profile import stock_profiles

PROFILE = """\
name = "Gerät"
feature_level = 31
type = "gpu"
[performance]
default = { time = 2 }
float32 = { time = 0.5, power = 0.25 }
"""


def test_stock_profiles_cover_each_level_and_newer_ones_claim_more():
    devices = [SimulatedDevice(name) for name in stock_profiles()]
    assert [device.name for device in devices] == stock_profiles()
    assert [device.feature_level for device in devices] == list(FeatureLevel)
    times = [1.0, *(device.costs.by_kind[Kind.FLOAT32].time for device in devices)]
    assert times == sorted(set(times), reverse=True)
    assert all("illustration" in device.profile.description for device in devices)
    assert [device.type for device in devices[1:3]] == [DeviceType.UNKNOWN, DeviceType.ACCELERATOR]


def test_two_devices_share_a_profile_under_their_own_names():
    assert [SimulatedDevice("aidl-1", name=name).name for name in ("a", "b")] == ["a", "b"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_profile_loads_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "npu.toml"
    path.write_text(PROFILE, encoding, newline=newline)
    device = SimulatedDevice(path)
    assert (device.name, device.type) == ("Gerät", DeviceType.GPU)
    assert device.costs.relaxed == device.costs.by_kind[Kind.FLOAT32] == Performance(0.5, 0.25)
    assert device.costs.loop == device.costs.by_kind[Kind.QINT8] == Performance(2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"feature_levl = 31", "unknown key 'feature_levl'; did you mean 'feature_level'"),
        (b"feature_level = 31\nmemory.alignmnet = 8", "memory: unknown key 'alignmnet'"),
        (b"feature_level = 31\nperformance.flaot32.time = 1", "performance: unknown key 'flaot32'"),
        (b"feature_level = 31\nperformance.float32.time = 0", "performance.float32.time: .* greater than 0"),
        (b"feature_level = 31\noperations = ['CONV2D']", "did you mean 'CONV_2D'"),
        (b"feature_level = 31\nmemory.padding = 48", "padding must be a power of two"),
        (b"feature_level = 30\nmemory.padding = 64", "feature level 31 or more"),
        (b"feature_level = 32", "feature_level: .*27, 28"),
        (b"", "feature_level: Field required"),
        (b"feature_level =", "not valid TOML"),
        (b"name = '\xe4'", "not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, text, message):
    (tmp_path / "npu.toml").write_bytes(text)
    with pytest.raises(BadDataError, match=f"npu.toml: .*{message}"):
        SimulatedDevice(str(tmp_path / "npu.toml"))


def test_an_unknown_name_lists_the_stock_profiles():
    with pytest.raises(FileError, match=r"hidl-2\.0: .*hidl-1\.0, hidl-1\.1"):
        SimulatedDevice("hidl-2.0")


def test_pydantic_is_imported_only_for_a_profile():
    script = "import sys, nnsched.devices; nnsched.devices.CpuDevice(); assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=Path(nnsched.__file__).parents[1], check=True)


def test_the_manuals_profile_loads(tmp_path):
    manual = (Path(nnsched.__file__).parents[1] / "docs/devices.md").read_text()
    (tmp_path / "manual.toml").write_text(manual.split("```toml")[1].split("```")[0])
    assert SimulatedDevice(tmp_path / "manual.toml").profile.preference == nnsched.MemoryPreference(4096, 128)
