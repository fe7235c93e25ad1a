import subprocess
import sys
from pathlib import Path

import pytest

import nnsched
from nnsched.core.errors import BadDataError, FileError
from nnsched.devices import Capability, DeviceType, FeatureLevel, Kind, Performance, SimulatedDevice
from nnsched.devices.simulated.profile import stock_profiles
from nnsched.ops.registry import signature_of

PROFILE = """\
name = "Gerät"
feature_level = 31
type = "gpu"
format_version = 1
version = "2.1"
capabilities = { async_execution = false, pre_import_io_tensors = true }
[performance]
default = { time = 2 }
float32 = { time = 0.5, power = 0.25 }
"""


def test_stock_profiles_cover_each_level_and_newer_ones_claim_more():
    generations = [name for name in stock_profiles() if not name.startswith("armnn")]
    devices = [SimulatedDevice(name) for name in generations]
    assert [device.name for device in devices] == generations
    assert [device.feature_level for device in devices] == list(FeatureLevel)
    times = [1.0, *(device.costs.by_kind[Kind.FLOAT32].time for device in devices)]
    assert times == sorted(set(times), reverse=True)
    assert all("illustration" in device.profile.description for device in devices)
    assert [device.type for device in devices[1:3]] == [DeviceType.UNKNOWN, DeviceType.ACCELERATOR]


@pytest.mark.parametrize(
    ("name", "type_", "capabilities"),
    [
        ("armnn-ref", DeviceType.CPU, ["NON_CONST_WEIGHTS", "ASYNC_EXECUTION", "CONSTANT_TENSORS_AS_INPUTS"]),
        ("armnn-neon", DeviceType.CPU, []),
        ("armnn-cl", DeviceType.GPU, ["PROTECTED_CONTENT_ALLOCATION"]),
    ],
)
def test_arm_nns_backends_share_68_operations_and_differ_in_capabilities(name, type_, capabilities):
    device = SimulatedDevice(name)
    assert (device.type, device.feature_level) == (type_, 29)
    assert [each.name for each in device.capabilities] == capabilities
    operations = device.profile.operations
    assert len(operations) == 68
    assert operations == SimulatedDevice("armnn-ref").profile.operations
    assert operations.isdisjoint({"TILE", "SPLIT", "POW"})
    assert all(signature_of(kind).introduced <= 29 for kind in operations)


def test_two_devices_share_a_profile_under_their_own_names():
    assert [SimulatedDevice("aidl-1", name=name).name for name in ("a", "b")] == ["a", "b"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_profile_loads_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "npu.toml"
    path.write_text(PROFILE, encoding, newline=newline)
    device = SimulatedDevice(path)
    assert (device.name, device.type, device.version) == ("Gerät", DeviceType.GPU, "2.1")
    assert device.capabilities == Capability.NON_CONST_WEIGHTS | Capability.PRE_IMPORT_IO_TENSORS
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
        (b"feature_level = 29\ncapabilities.AsyncExecution = true", "did you mean 'async_execution'"),
        (b"feature_level = 29\ncapabilities.async_execution = 'no'", "async_execution must be true or false"),
        (b"feature_level = 29\ncapabilities = ['async_execution']", "capabilities: it must be a table"),
        (b"format_version = 2\nnew_key = 1", "format_version is 2, and this release of nnsched reads 1"),
        (b"format_version = '1'\nfeature_level = 29", "format_version must be a whole number"),
        (b"feature_level = 32", "feature_level: .*27, 28"),
        (b"", "feature_level: it is missing"),
        (b"feature_level = 31\nlaunch_seconds = true", "launch_seconds: it must be a number"),
        (b"feature_level = 31\noperations = 'ADD'", "operations: it must be a list$"),
        (b"feature_level = 31\nperformance.default = 0.5", "performance.default: it must be a table$"),
        (b"feature_level = 31\nversion = 1.2", "version: it must be text, in quotes"),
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
