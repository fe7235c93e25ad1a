"""Android's cases through the public API: on each device, and split between several."""

import pytest

import nnsched
from nnsched.devices import CpuDevice, ReferenceDevice, SimulatedDevice
from nnsched.ops.registry import signatures
from tests.conformance.cases import (
    all_cases,
    cases_ending_in,
    check_each,
    check_outputs,
    graph_of,
    inputs_of,
    kinds,
    variations,
)

NNAPI_KINDS = sorted(name for name, signature in signatures().items() if signature.forms)


def check_case(runtime, case, **options):
    """Returns the plan, unless the case is meant to fail."""
    if case["expect_failure"]:
        with pytest.raises(nnsched.Error):
            runtime.compile_sync(nnsched.Model(graph_of(case))).run_sync(*inputs_of(case), loop_timeout=0.05)
        return None
    net = runtime.compile_sync(nnsched.Model(graph_of(case), case["name"]), **options)
    for tensor in (*net.inputs, *net.outputs):
        assert tensor.preference.alignment.bit_count() == tensor.preference.padding.bit_count() == 1
    check_outputs(case, net.run_sync(*inputs_of(case)))
    net.close()
    return net.plan


@pytest.mark.parametrize("kind", NNAPI_KINDS)
@pytest.mark.parametrize("device", [ReferenceDevice, CpuDevice])
def test_on_one_device(device, kind):
    cases = [each for case in cases_ending_in(kind) for each in variations(case)]
    with nnsched.Runtime([device()], strict=True) as runtime:
        check_each(cases, lambda case: check_case(runtime, case))


def every_third(device, turn, first):
    """Makes the device decline all but every third operation. The CPU keeps IF and WHILE, to interpret."""
    supports = device.supports

    def takes(operation):
        if operation.subgraphs:
            return device.name == "cpu"
        return (operation.origin.index + first) % 3 == turn or device.name == "cpu"

    device.supports = lambda graph: [
        reason if takes(operation) else "it is another device's turn"
        for operation, reason in zip(graph.operations, supports(graph), strict=True)
    ]
    return device


def is_picky(case):
    """Whether it has an operation that the HIDL device cannot take in its turn."""
    return bool(case["referenced"]) or case["spec"].startswith("AIDL")


@pytest.mark.parametrize("first", range(3))
def test_alternating_between_generations(first):
    devices = [SimulatedDevice("hidl-1.3"), SimulatedDevice("aidl-4"), CpuDevice(threads=1)]
    devices = [every_third(device, turn, first) for turn, device in enumerate(devices)]
    several = [case for case in all_cases() if len(kinds(case)) > 1 or case["referenced"]]
    # Each order of the devices gets a third of the cases.
    several = [case for at, case in enumerate(several) if first == (0 if is_picky(case) else at % 3)]
    used = set()

    def check(case):
        if plan := check_case(runtime, case, placement="android"):
            assert len(plan.steps) > 1 or len(kinds(case)) == 1
            used.update(step.device for step in plan.steps)

    with nnsched.Runtime(devices, strict=True) as runtime:
        check_each(several, check)
    assert used == set(devices)
