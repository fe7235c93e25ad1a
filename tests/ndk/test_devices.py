import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from nnsched import ResultCode
from nnsched.devices import Faults
from tests.ndk.client import OK, D, ask, call, device_named, devices, refusal
from tests.ndk.models import compiled, ready


def listing():
    def described(device):
        texts = (
            ask(f"Device_get{each}", device, as_=ctypes.c_char_p).decode() for each in ("Name", "Version")
        )
        level = ask("Device_getFeatureLevel", device, as_=ctypes.c_int64)
        return (*texts, ask("Device_getType", device, as_=ctypes.c_int32), level)

    return [described(ask("_getDevice", at)) for at in range(ask("_getDeviceCount", as_=ctypes.c_uint32))]


def test_the_runtime_tells_its_level_and_loop_timeouts():
    answers = [
        call(f"_get{each}") for each in ("RuntimeFeatureLevel", "DefaultLoopTimeout", "MaximumLoopTimeout")
    ]
    assert answers == [1000008, 2 * 10**9, 15 * 10**9]


def test_the_default_is_the_cpu():
    with devices(""):
        assert listing() == [("nnapi-reference", "1", 2, 1000008)]
        assert ask("_getDevice", 0) == ask("_getDevice", 0)
        assert refusal("_getDevice", 1) == D


def test_names_and_profiles_choose_the_devices_and_the_cpu_comes_last(tmp_path):
    (profile := tmp_path / "mine.toml").write_text('feature_level = 31\ntype = "gpu"\nversion = "2.é"')
    with devices(f"cpu, hidl-1.0,{profile}"):
        assert listing()[:2] == [("hidl-1.0", "UNKNOWN", 0, 27), ("mine", "2.é", 3, 31)]
        assert [name for name, *_ in listing()[2:]] == ["nnapi-reference"]


def test_a_name_that_is_no_device_is_an_error_that_says_so(monkeypatch, caplog):
    monkeypatch.setenv("NNSCHED_DEVICES", "hidl-9")
    assert refusal("_getDeviceCount") == D
    assert "NNSCHED_DEVICES" in caplog.text
    assert "hidl-9" in caplog.text


def test_waiting_ends_when_a_dead_driver_returns():
    with devices("aidl-1") as (driver, _), ThreadPoolExecutor() as pool:
        assert call("Device_wait", device_named("nnapi-reference")) == OK
        execution, _ = ready(compiled(None, "aidl-1"))
        driver.faults = Faults(die=True)
        assert call("Execution_compute", execution) == ResultCode.DEAD_OBJECT
        waiting = pool.submit(call, "Device_wait", device_named("aidl-1"))
        try:
            with pytest.raises(TimeoutError):
                waiting.result(0.15)
        finally:
            driver.faults = Faults()
        assert waiting.result() == call("Execution_compute", ready(compiled(None, "aidl-1"))[0]) == OK
