import numpy as np
import pytest

from nnsched import Error, ModelBuilder, Runtime, load
from nnsched.devices import BlockingDevice, BlockingStep, CpuDevice
from nnsched.ops.reference import run_graph, run_operation
from nnsched.testing import check_model, random_graph
from tests.data import data_path
from tests.fakes import FakeDevice, doubling_until, floats, model_of


class Altering(BlockingDevice):
    """Computes by the reference, and passes each result through `alter(result, index, indices in step)`."""

    def __init__(self, alter, declines=()):
        super().__init__("npu")
        self.alter, self.declines = alter, declines

    def supports(self, graph):
        return ["no" if each.origin.index in self.declines else None for each in graph.operations]

    def prepare(self, graph, options):
        indices = [each.origin.index for each in graph.operations]

        class Step(BlockingStep):
            def execute(step, request):
                values = {at: slot.array for at, slot in zip(graph.inputs, request.inputs, strict=True)}
                for each in graph.operations:
                    for at, result in zip(each.outputs, run_operation(graph, each, values), strict=True):
                        values[at] = self.alter(result, each.origin.index, indices)
                for at, slot in zip(graph.outputs, request.outputs, strict=True):
                    slot.fill(values[at])

        return Step(self)


def amplifier(layers=30):
    """Of 8 bits. Each layer stirs its input and enlarges it, so that small errors soon become large."""
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", (4, 32), "uint8", scale=0.02, zero_point=128)
    for _ in range(layers):
        weights = b.constant(rng.integers(0, 256, (32, 32), np.uint8), scale=0.005, zero_point=128)
        bias = b.constant(np.zeros(32, np.int32), scale=0.02 * 0.005)
        x = b.fully_connected(x, weights, bias, scale=0.02, zero_point=128)
    return b.build(x), [rng.integers(0, 256, (4, 32), np.uint8)]


def moved(result, units):
    return np.where(result < 128, result + np.uint8(units), result - np.uint8(units))


@pytest.mark.parametrize(
    "rounds_otherwise",
    [lambda index, step: True, lambda index, step: len(step) > 1, lambda index, step: index != step[-1]],
    ids=["always", "in a step", "only what it fuses"],
)
def test_rounding_is_not_blamed_however_far_it_grows(rounds_otherwise):
    def alter(result, index, step):
        chosen = np.random.default_rng(index).random(result.shape) < 0.2
        return np.where(chosen, moved(result, 1), result) if rounds_otherwise(index, step) else result

    model, inputs = amplifier()
    assert check_model(Altering(alter), model, inputs).checked == {"FULLY_CONNECTED": 30}
    with Runtime([Altering(alter)]) as runtime:
        (result,) = runtime.compile_sync(model).run_sync(*inputs)
    assert np.abs(result.astype(int) - run_graph(model.graph, inputs)[0]).max() > 50


@pytest.mark.parametrize("victim", [0, 13, 29])
def test_the_first_small_fault_is_named_with_its_size(victim):
    device = Altering(lambda result, index, _: moved(result, 2) if index >= victim else result, declines=[5])
    with pytest.raises(Error, match=rf"on npu: operation {victim} \(FULLY_CONNECTED\): .* by up to 2: at"):
        check_model(device, *amplifier())


@pytest.mark.parametrize("neighbour", [15, 1])
def test_a_fault_that_needs_another_operation_in_its_step_is_found(neighbour):
    def alter(result, index, step):
        return moved(result, 30) if index == 16 and neighbour in step else result

    with pytest.raises(Error, match=r"operation 16 .* right alone but not in a step from operation 0 "):
        check_model(Altering(alter), *amplifier())


def test_a_failure_that_does_not_recur_still_counts():
    failures = [ZeroDivisionError()]

    def alter(result, index, _):
        if index == 4 and failures:
            raise failures.pop()
        return result

    with pytest.raises(Error, match=r"operation 4 .*ZeroDivisionError"):
        check_model(Altering(alter), *amplifier())


def test_infinities_must_match_and_hide_nothing():
    model, inputs = model_of(lambda b, x: b.log(x)), [floats(-1, 0, 2)]
    assert check_model(Altering(lambda result, *_: result), model, inputs).checked == {"LOG": 1}
    for alter in (lambda result, *_: result + 0.01, lambda result, *_: np.nan_to_num(result, neginf=-np.inf)):
        with pytest.raises(Error, match="1 of 3 elements differ"):
            check_model(Altering(alter), model, inputs)


def test_loops_and_declined_operations_pass():
    assert check_model(FakeDevice(), doubling_until(9), [floats(1)]).checked == {"WHILE": 1}
    agreement = check_model(FakeDevice(level=27), *random_graph(2))
    assert agreement.checked
    assert agreement.declined


@pytest.mark.parametrize(
    ("inputs", "message"),
    [([], "an array for each"), ([np.ones(1)], "takes float32, not float64"), ([floats(1, 2)], "shape")],
)
def test_wrong_inputs_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        check_model(FakeDevice(), doubling_until(9), inputs)


def test_the_cpu_passes_on_a_real_model():
    model = load(data_path("models", "kws_int8.tflite"))
    (type_,) = model.graph.types(model.graph.inputs)
    inputs = [np.random.default_rng(0).integers(-128, 128, type_.shape, np.int8)]
    assert sum(check_model(CpuDevice(), model, inputs).checked.values()) == len(model.graph.operations)
