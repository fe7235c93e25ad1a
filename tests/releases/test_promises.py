"""What was written for a release, or stored by it, still works."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from nnsched import MemoryPreference, Runtime
from nnsched.devices import Capability, DeviceType, Faults, Kind, Performance, SimulatedDevice, When
from tests.releases.surface import X, cached_model, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def takes_the_same_calls(old, new):
    """Parameters may be added if they are optional and come after the old positional ones."""
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    added = [each for each in new if each[0] not in [name for name, _, _ in old]]
    return (
        [name for name, _, _ in new[: len(positional)]] == positional
        and all(by_name.get(name, (None,))[0] == kind for name, kind, _ in old)
        and all(default in (None, by_name[name][1]) for name, _, default in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_names_and_signatures_are_kept(release):
    pinned, current = json.loads((release / "surface.json").read_text()), surface()
    assert pinned.keys() - current.keys() == set()
    for name, old in pinned.items():
        new = current[name]
        assert takes_the_same_calls(old, new) if isinstance(old, list) else old in (None, new), (name, new)


def test_the_paths_in_its_docs_and_examples_can_be_imported(release):
    for path in (release / "imports.txt").read_text().split():
        assert pkgutil.resolve_name(path) is not None


def test_its_device_profile_opens_whole(release):
    npu = SimulatedDevice(release / "profile.toml")
    assert (npu.name, npu.type, npu.version, npu.feature_level) == ("npu", DeviceType.GPU, "2.1", 31)
    assert (npu.profile.description, npu.profile.compile_seconds) == ("Every key is set", 0.05)
    assert (npu.profile.operations, npu.profile.except_operations) == ({"CONV_2D", "ADD"}, {"ADD"})
    assert (npu.costs.launch_seconds, npu.costs.transfer_seconds_per_byte) == (200e-6, 1 / 4e9)
    assert npu.profile.cpu_multiply_adds_per_second == 10e9
    figures = npu.costs.by_kind[Kind.FLOAT32], npu.costs.by_kind[Kind.QUINT8], npu.costs.relaxed
    assert figures == (Performance(2, 1), Performance(0.2, 0.1), Performance(0.5, 0.4))
    assert (npu.costs.branch, npu.costs.loop) == (Performance(3, 3), Performance(4, 4))
    assert npu.capabilities == Capability.ASYNC_EXECUTION | Capability.PRE_IMPORT_IO_TENSORS
    assert npu.profile.preference == MemoryPreference(4096, 128)
    assert npu.faults == Faults(fail_run=When(probability=0.1), die=When(after=100, calls=5), seed=7)


def test_its_compilation_cache_is_found_again(release, tmp_path):
    cache = shutil.copytree(release / "cache", tmp_path / "cache")
    with Runtime([driver := SimulatedDevice("aidl-1")]) as runtime:
        assert runtime.compile_sync(cached_model(), cache=cache).run_sync(X)["y"].tolist() == [[4, 2, 6]]
    assert (driver.compilations, driver.cache_hits) == (0, 1)
