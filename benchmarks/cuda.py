"""Checks the CUDA device on a real GPU, and times it beside PyTorch, copies included.

python -m benchmarks.cuda [smoke] [cases] [models] [timing] [split]
compute-sanitizer --error-exitcode 1 python -m benchmarks.cuda smoke cases models

Each part goes on after a failure. It exits with 1 if any result was wrong; a missed target is only shown.
"""

import argparse
import asyncio
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice, Device, ReferenceDevice
from nnsched.devices.cuda import CudaDevice
from nnsched.graph.types import Array
from nnsched.ops.inference import specialised
from nnsched.testing import check_model
from tests.conformance import cases as conformance
from tests.cuda import samples

Checks = Iterator[tuple[str, Callable[[], object]]]
TARGETS = {1: (2.0, 0.8), 32: (0.0, 0.7)}
"""By batch, the least speed relative to eager PyTorch and to its replay."""
HEADINGS = "model", "batch", "precision", "ms", "eager", "replay", "speed on eager", "on replay", "target"
WIDTH, HEADS, LAYERS, TOKENS, VOCABULARY = 384, 12, 6, 128, 30522


def encoder(batch: int) -> nnsched.Model:
    """MiniLM's sizes with random weights, so that it needs no download."""
    b, rng = nnsched.ModelBuilder("encoder"), np.random.default_rng(0)

    def weights(*shape: int) -> object:
        return b.constant(rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1])))

    def dense(x, width: int):
        return b.fully_connected(x, weights(width, x.shape[-1]), weights(width), keep_dims=True)

    def normalized(x, other):
        return b.layer_normalization(b.add(x, other), b.constant(np.ones(WIDTH, np.float32)), weights(WIDTH))

    tokens, mask = b.input("tokens", (batch, TOKENS), "int64"), b.input("mask", (batch, 1, 1, TOKENS))
    x = normalized(b.gather(weights(VOCABULARY, WIDTH), tokens, axis=0), weights(TOKENS, WIDTH))
    for _ in range(LAYERS):
        heads = b.attention(
            *(dense(x, WIDTH) for _ in range(3)), mask, heads=HEADS, scale=(HEADS / WIDTH) ** 0.5
        )
        x = normalized(dense(heads, WIDTH), x)
        x = normalized(dense(b.gelu(dense(x, 4 * WIDTH)), WIDTH), x)
    return b.build(b.mean(x, axes=(1,)))


def mobilenet(batch: int) -> nnsched.Model:
    graph = nnsched.load(models_folder() / "mobilenet_v2_f32.tflite").graph
    return nnsched.Model(specialised(graph, [(batch, 224, 224, 3)], {}).pruned())


def smoke(device: Device, options: argparse.Namespace) -> Checks:
    """Every kernel once, and DLPack."""
    for make, kind in samples.SAMPLES:
        yield f"{make.__name__} in {kind}", partial(samples.check, device, make, kind)

    def exchange() -> None:
        import torch

        b = nnsched.ModelBuilder()
        with nnsched.Runtime([device], strict=True) as runtime:
            net, x = (
                runtime.compile_sync(b.build(b.neg(b.input("x", (999,))))),
                torch.rand(999, device="cuda"),
            )
            net.run_sync(x, out=[kept := nnsched.Memory(net.outputs[0])])
            assert torch.equal(torch.from_dlpack(kept), -x)
            assert torch.from_dlpack(kept).data_ptr() == torch.from_dlpack(kept).data_ptr()

    if not options.emulated:
        yield "DLPack with PyTorch", exchange


def cases(device: Device, options: argparse.Namespace) -> Checks:
    """Android's conformance cases whose operations the device all takes."""

    def check(case: dict, model: nnsched.Model) -> None:
        with nnsched.Runtime([device], strict=True) as runtime:
            conformance.check_outputs(
                case, runtime.compile_sync(model).run_sync(*conformance.inputs_of(case))
            )

    for original in conformance.all_cases()[:: options.every]:
        for case in () if original["expect_failure"] else conformance.variations(original):
            if not any(device.supports(graph := conformance.graph_of(case))):
                yield f"{case['spec']}: {case['name']}", partial(check, case, nnsched.Model(graph))


def _inputs_for(model: nnsched.Model) -> list[Array]:
    if "silero" in model.name:
        return [
            np.sin(np.arange(576, dtype=np.float32))[None],
            np.zeros((2, 1, 128), np.float32),
            np.array(16000),
        ]
    with nnsched.Runtime([ReferenceDevice()]) as runtime:
        return random_inputs(runtime.compile_sync(model))


def models(device: Device, options: argparse.Namespace) -> Checks:
    """Each operation against the reference, alone and as part of a step."""

    def check(load: Callable[[], nnsched.Model]) -> None:
        agreement = check_model(device, model := load(), _inputs_for(model), timeout=600)
        print(
            f"{model.name}: {sum(agreement.checked.values())} operations agree; declined {agreement.declined}"
        )

    files = sorted(each for each in models_folder().iterdir() if each.suffix in (".tflite", ".onnx"))
    loaders = {**{file.name: partial(nnsched.load, file) for file in files}, "encoder": partial(encoder, 1)}
    for name in list(loaders)[:: options.every]:
        yield name, partial(check, loaders[name])


async def _race(device: Device, model: nnsched.Model, options: argparse.Namespace) -> Array:
    import torch

    from benchmarks import torch_peer

    # Float32 is to mean float32 on both sides.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    async with nnsched.Runtime([device], strict=True) as runtime:
        net, place = await runtime.compile(model), "cpu" if options.emulated else "cuda"
        inputs, function = random_inputs(net), torch_peer.in_torch(model.graph, place)
        eager = torch_peer.eager(function, inputs, place)
        peers = eager, eager if options.emulated else torch_peer.replayed(function, inputs)
        (ours,) = await net.run(*inputs)
        for peer in peers:
            tolerance = (0.1 if model.graph.relaxed else 1e-3) * np.abs(ours).max()
            np.testing.assert_allclose(ours, peer(), rtol=0, atol=tolerance)
        return await interleaved([partial(net.run, *inputs), *peers], options.rounds)


def timing(device: Device, options: argparse.Namespace) -> Checks:
    def race(make: Callable[[int], nnsched.Model], batch: int, relaxed: bool) -> None:
        model = nnsched.Model(replace(make(batch).graph, relaxed=relaxed))
        ours, *peers = times = asyncio.run(_race(device, model, options))
        speeds = [ratio(peer, ours) for peer in peers]
        met = all(speed >= target for speed, target in zip(speeds, TARGETS[batch], strict=True))
        figures = *(f"{1e3 * np.median(each):.3f}" for each in times), *(f"{each:.2f}" for each in speeds)
        cells = make.__name__, str(batch), "float16" if relaxed else "float32", *figures
        print(f"| {' | '.join(cells)} | {'met' if met else 'missed'} |")

    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    for make in mobilenet, encoder:
        for batch in [1] if options.emulated else TARGETS:
            for relaxed in False, True:
                yield f"{make.__name__} at batch {batch}", partial(race, make, batch, relaxed)


def split(device: Device, options: argparse.Namespace) -> Checks:
    """The SSD, whose last operation only the CPU has."""

    async def race() -> None:
        path, cpu = models_folder() / "ssd_mobilenet_v1_uint8.tflite", CpuDevice()
        async with nnsched.Runtime([device, cpu], strict=True) as runtime:
            nets = await runtime.compile(path), await runtime.compile(path, devices=[cpu])
            inputs, steps = random_inputs(nets[0]), [step.device.name for step in nets[0].plan.steps]
            both, alone = await interleaved([partial(net.run, *inputs) for net in nets], options.rounds)
        met = set(steps) == {device.name, cpu.name} and ratio(alone, both) > 1
        print(
            f"SSD on {', '.join(steps)}: {1e3 * np.median(both):.3f} ms; on {cpu.threads} CPU threads alone: "
            f"{1e3 * np.median(alone):.3f} ms; target {'met' if met else 'missed'}"
        )

    yield "SSD", lambda: asyncio.run(race())


PARTS = {part.__name__: part for part in (smoke, timing, split, models, cases)}


def main(device: Device, options: argparse.Namespace) -> int:
    costs = device.costs
    print(
        f"{device.version}: launch {costs.launch_seconds * 1e6:.0f} us, transfer "
        f"{costs.transfer_seconds_per_byte * 1e12:.0f} us per MB, time {costs.relaxed.time:.2g} of a CPU's\n"
    )
    failures = 0
    for part in options.parts or PARTS:
        start, outcomes = time.monotonic(), []
        for name, check in PARTS[part](device, options):
            try:
                check()
                outcomes.append(True)
            except Exception as failure:
                outcomes.append(False)
                print(f"FAILED {name}: {''.join(traceback.format_exception(failure, limit=-2))}")
        print(f"{part}: {sum(outcomes)} of {len(outcomes)} passed, in {time.monotonic() - start:.0f} s\n")
        failures += outcomes.count(False)
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth case and model")
    parser.add_argument(
        "--emulated", action="store_true", help="rehearse without a GPU; the times mean nothing"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    with ExitStack() as stack:
        if arguments.emulated:
            from tests.cuda.double import emulated

            sys.exit(main(stack.enter_context(emulated())[0], arguments))
        try:
            gpu = CudaDevice()
        except nnsched.Error as error:
            sys.exit(str(error))
        sys.exit(main(gpu, arguments))
