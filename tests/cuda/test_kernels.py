import argparse
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import nnsched
from nnsched.kernels.cuda.kernel import Kernel, binary_of, ptx_of
from nnsched.kernels.cuda.native import elementwise, formulas
from nnsched.kernels.cuda.native.language import divisor, memory, thread
from nnsched.kernels.cuda.rules import products
from nnsched.kernels.simd.value import F32, I32
from nnsched.testing import check_device
from nnsched.testing.trial import run_on
from tests.attention_cases import CASES
from tests.cuda import samples
from tests.cuda.samples import SAMPLES, check

ROOT = Path(nnsched.__file__).parent.parent
BODIES = {
    name
    for file in ROOT.glob("nnsched/kernels/cuda/native/*.py")
    for name in re.findall(r"^def ([a-z]\w+)\(\s*p: Any", file.read_text(), re.MULTILINE)
}


def test_every_kernel_agrees_with_the_reference_in_numbas_simulator(doubles):
    command, environment = (
        [sys.executable, "-m", samples.__name__],
        {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"},
    )
    ran = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    assert set(ran.stdout.split()) == BODIES


def test_every_kernel_compiles_to_ptx_with_the_parameters_that_the_host_packs(device, gpu):
    for make, kind in SAMPLES:
        check(device, make, kind)
    assert {kernel.name for kernel in gpu.kernels} == BODIES
    for kernel in gpu.kernels:
        ptx = ptx_of(kernel)
        parameters = re.findall(rf"^\s*\.param \.\w(\d+) .*{kernel.name}_param_\d+,?$", ptx, re.MULTILINE)
        assert parameters == ["64" if letter == "Q" else "32" for letter in kernel.formats]
        assert ("mma.sync" in ptx) == (kernel.name == "gemm" and kernel.variant[0] != "float32")
        assert ".extern" not in ptx
        assert ".local" not in ptx


def all_formulas(p):
    floats, integers = (memory(p.result.tensor.address, each) for each in (F32, I32))
    for at, (name, formula) in enumerate(formulas.FORMULAS.items()):
        numbers = integers if name in ("TRUNCATED_DIV", "BITWISE_XOR", "RIGHT_SHIFT") else floats
        operands = [numbers.load(thread() + 4 * at + n)[0] for n in range(formula.__code__.co_argcount)]
        floats.store(thread() + 4 * at, [formula(*operands).to(F32)])


def test_every_formula_assembles_for_a_real_gpu(doubles, tmp_path, monkeypatch):
    monkeypatch.setenv("NNSCHED_CACHE_DIR", str(tmp_path))
    kernel = Kernel(all_formulas, elementwise.Elementwise, elementwise.THREADS)
    code = binary_of(kernel, (9, 0))
    assert code.startswith(b"\x7fELF")
    assert b".text.all_formulas\0" in code
    monkeypatch.delattr("nnsched.kernels.cuda.kernel.ptx_of")
    assert binary_of(kernel, (9, 0)) == code


@pytest.mark.parametrize("kind", ["float32", "relaxed", "uint8"])
@pytest.mark.parametrize("tile", [*products.BROAD_TILES, *products.DEEP_TILES], ids=str)
def test_each_tile_past_its_edges(device, monkeypatch, tile, kind):
    monkeypatch.setattr(products, "tile_for", lambda *_: tile)
    check(device, samples.dense, kind, rows=tile.rows + 3, depth=140 * tile.slices, columns=tile.columns + 5)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_several_tiles(device, causal):
    check(device, samples.attention, "float32", queries=37, keys=70, depth=20, value_depth=32, causal=causal)


@pytest.mark.parametrize("make", CASES)
def test_attention_in_every_layout_and_at_the_extremes(device, make):
    device.open()
    with closing(device):
        for case in make(3):
            graph = case.model.graph
            values = dict(zip(graph.inputs, case.inputs, strict=True))
            values[graph.outputs[0]] = case.expected
            case.check(*run_on(device, graph, graph.operations, values, 300).values())


def test_random_graphs(device):
    agreement = check_device(device, range(6))
    assert agreement.checked
    assert not agreement.declined


def test_division_by_multiplication(doubles):
    for value in (1, 2, 3, 7, 640, 641, 2**30 - 1, 2**30 + 1):
        _, multiplier, shift = divisor(value)
        assert multiplier < 2**32
        for number in (0, value - 1, value, (2**31 - 1) // value * value - 1, 2**31 - 1):
            assert (number * multiplier >> 32) + number >> shift == number // value


def test_the_emulation_notices_a_missing_barrier_and_a_stray_read(doubles, monkeypatch):
    from nnsched.kernels.cuda.native import statistics, windows
    from tests.cuda import emulation

    monkeypatch.setattr(emulation, "_compiled", emulation._compiled.__wrapped__)
    monkeypatch.setattr(statistics, "barrier", lambda: None)
    monkeypatch.setattr(windows, "at_most", lambda value, _: value)
    with doubles.emulated() as (device, gpu):
        with pytest.raises(AssertionError, match="differ from the reference"):
            check(device, lambda s: s.b.mean(s.input(2, 999), axes=(1,)), "float32")
        with pytest.raises(nnsched.Error, match="ILLEGAL_ADDRESS"):
            check(device, samples.pooling, "float32")
        assert "out of bounds" in gpu.faults.pop()


def test_a_share_of_the_conformance_cases_through_the_script_for_real_gpus(device, capsys):
    from benchmarks import cuda as script

    status = script.main(device, argparse.Namespace(parts=["cases"], every=97))
    report = capsys.readouterr().out
    assert status == 0, report
    assert int(re.search(r"cases: (\d+) of", report)[1]) > 50
