"""What holds for all the functions: their symbols, their types, nulls and bad handles."""

import ctypes
import json
import re
import subprocess

import numpy as np
import pytest

from nnsched import ndk
from nnsched.cli import main
from nnsched.ndk.table import CONSTANTS, FUNCTIONS, HANDLES
from tests.data import data_path
from tests.ndk.client import NULL, OK, D, ask, call, counted, do, library_path, operand, scales, shared
from tests.ndk.models import X, compiled, finished, ready, unary

pytestmark = pytest.mark.usefixtures("drivers")
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: each.name)


def test_the_library_exports_the_69_functions_under_its_version_and_nothing_else():
    def readelf(option):
        return subprocess.check_output(["readelf", "--wide", option, library_path()], text=True)

    assert "Library soname: [libneuralnetworks.so]" in readelf("--dynamic")
    rows = [line.split() for line in readelf("--dyn-syms").splitlines() if "GLOBAL" in line]
    defined = {row[7] for row in rows if row[6] not in ("UND", "ABS")}
    assert defined == {f"{name}@@LIBNEURALNETWORKS" for name in (*CONSTANTS, *(f.name for f in FUNCTIONS))}
    assert len(defined) == 69


def test_the_header_has_androids_prototypes_and_codes():
    def prototypes(text):
        """Without the parameters' names, or a const on a buffer, which are no part of the ABI."""
        lines = re.findall(r"^\w+ ANeuralNetworks\w+\(.*\)", text, re.MULTILINE)
        return sorted(re.sub(r" \w+(?=[,)])|const (?=void)|(?<=\()void", "", line) for line in lines)

    header = (library_path().parent / "include/android/NeuralNetworks.h").read_text()
    assert len(prototypes(header)) == 69
    assert prototypes(header) == prototypes(data_path("abi.txt").read_text())
    tables = json.loads(data_path("nnapi-cases", "codes.json").read_text())
    codes = {
        name: code for key, each in tables.items() if "introduced" not in key for name, code in each.items()
    }
    assert {name: int(code) for name, code in re.findall(r"ANEURALNETWORKS_(\w+) = (\d+)", header)} == codes


@pytest.fixture(scope="module")
def handles():
    """One of each kind that is live, and one that has been freed."""

    def one_of_each():
        execution, _ = ready(compilation := compiled())
        do("Event_wait", event := ask("Execution_startCompute", execution))
        return {
            "Event": event,
            "Execution": execution,
            "Burst": ask("Burst_create", compilation),
            "Compilation": compilation,
            "Model": finished(unary()),
            "MemoryDesc": ask("MemoryDesc_create"),
            "Memory": shared(X)[0],
        }

    live, stale = one_of_each() | {"Device": ask("_getDevice", 0)}, one_of_each()
    for kind, handle in stale.items():
        call(f"{kind}_free", handle)
    return live, stale | {"Device": 16}


def outcome(function, live, **replaced):
    """Of a call in which all else is present and live."""
    fillers = {
        "OperandType": operand(4),
        "SymmPerChannelQuantParams": scales(0, 1),
        "char": b"folder",
        **live,
    }
    arguments, room = [], (ctypes.c_uint64 * 8)()
    for each in function.parameters:
        value = replaced.get(each.name, fillers.get(each.base, room if each.is_pointer else 1))
        is_list = each.count and each.base in HANDLES and value is not None
        arguments.append((ctypes.c_void_p * 1)(value) if is_list else value)
    arguments += [replaced.get(function.answer.name, room)] if function.answer else []
    return call(function.name.removeprefix("ANeuralNetworks"), *arguments)


@each_function
def test_each_null_that_is_required_is_reported(function, handles, caplog):
    pointers = [name for type_, name in function.c_parameters if type_.endswith("*")]
    optional = ["type"] if "Execution_set" in function.name else []
    for name in set(pointers) - set(optional):
        code = outcome(function, handles[0], **{name: None})
        assert not caplog.records if function.frees else code == NULL, name
    for each in function.parameters:
        if each.count and each.base in HANDLES:
            assert outcome(function, handles[0], **{each.name: 0}) == NULL


@pytest.mark.parametrize(
    ("name", "array", "count", "code"),
    [
        ("Model_addOperation", "inputs", "inputCount", NULL),
        ("Model_identifyInputsAndOutputs", "outputs", "outputCount", NULL),
        ("Model_getSupportedOperationsForDevices", "devices", "count", NULL),
        ("Compilation_createForDevices", "devices", "count", NULL),
        ("MemoryDesc_setDimensions", "dimensions", "rank", OK),
    ],
)
def test_most_arrays_must_not_be_null_even_if_they_are_empty(name, array, count, code, handles):
    (function,) = [each for each in FUNCTIONS if each.name.endswith(name)]
    assert outcome(function, handles[0], **{array: None, count: 0}) == code


@each_function
def test_a_stale_wrong_or_wild_handle_is_bad_data(function, handles, caplog):
    live, stale = handles
    for each in function.parameters:
        if each.base in HANDLES:
            for bad in (stale[each.base], live["Model" if each.base == "Event" else "Event"], 1, 2**64 - 8):
                caplog.clear()
                assert outcome(function, live, **{each.name: bad}) == D or function.frees
                assert f"BAD_DATA: the {each.base} handle {bad:#x}" in caplog.text


def test_a_call_that_fails_leaves_a_null_handle():
    assert call("Compilation_create", unary(), ctypes.byref(handle := ctypes.c_void_p(5))) != OK
    assert handle.value is None


def test_python_has_the_same_functions_without_the_library():
    assert len([name for name in ndk.__all__ if re.match("ANeuralNetworks[A-Za-z]*_", name)]) == 69
    assert ndk.ANeuralNetworks_getMaximumLoopTimeout() == 15_000_000_000
    assert ndk.ANeuralNetworksModel_create(ctypes.byref(model := ctypes.c_void_p())) == OK
    assert ndk.ANeuralNetworksModel_addOperand(model, operand(4)) == OK
    assert ndk.ANeuralNetworksModel_setOperandValue(model, 0, X.ctypes, np.int64(16)) == OK
    assert ndk.ANeuralNetworksModel_addOperation(model, -1, *counted([0]), *counted([0])) == D
    assert ndk.ANeuralNetworksModel_finish(None) == NULL
    assert ndk.ANeuralNetworksModel_free(model) is None
    with pytest.raises(TypeError, match=r"0 arguments .* ANeuralNetworksModel_finish\("):
        ndk.ANeuralNetworksModel_finish()


@pytest.mark.parametrize(
    ("compiler", "folder", "status", "message"),
    [
        ("cc -Wall -Wextra -Werror", 'a "new" földer', 0, "Wrote"),
        ("no-such-compiler", "out", 1, "install a C compiler"),
        ("false", "out", 1, "false failed to build"),
        ("cc", "/dev/null/out", 1, "cannot write to"),
    ],
)
def test_the_command(compiler, folder, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(SystemExit) as exited:
        main(["build-abi", "--output", folder])
    assert message in "".join(capsys.readouterr())
    assert (exited.value.code, (tmp_path / folder / "libneuralnetworks.so").exists()) == (status, not status)
