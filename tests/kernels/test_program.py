from unittest import mock

import numpy as np
import pytest

from nnsched import Error, ModelBuilder, Runtime, load
from nnsched.devices import CpuDevice
from nnsched.kernels.cpu import program
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.program import Program
from nnsched.memory import pages
from nnsched.memory.packing import strategy_for
from tests.data import data_path
from tests.kernels.guarded import table_of

MODELS = """digits_gru_while_f32 dtln1_hybrid face_detection_f16 kws_int8 mnist_lstm_f32 mobilenet_v2_f32
mobilenet_v2_int8 mobilenet_v2_uint8 resnet8_f32 selfie_segmentation_f16 ssd_mobilenet_v1_uint8 vww_int8"""


def most_bytes_live(graph):
    """In the unfused graph, with tensors rounded to 64 bytes."""
    count = len(graph.operations)
    first = dict.fromkeys(graph.inputs, 0) | {
        i: at for at, each in enumerate(graph.operations) for i in each.outputs
    }
    last = (
        first
        | {i: at for at, each in enumerate(graph.operations) for i in each.reads}
        | dict.fromkeys(graph.outputs, count)
    )
    sizes = {index: -(-graph.tensors[index].type.nbytes // 64) * 64 for index in first}
    return max(
        sum(size for index, size in sizes.items() if first[index] <= at <= last[index]) for at in range(count)
    )


@pytest.mark.parametrize("name", MODELS.split())
def test_a_real_model_is_one_native_table_with_a_small_arena(name):
    model = load(data_path("models", f"{name}.tflite"))
    subgraphs = [sub for each in model.graph.operations for sub in each.subgraphs if sub.operations]
    live = most_bytes_live(model.graph) + max(map(most_bytes_live, subgraphs), default=0)
    for threads in (1, 2):
        assert table_of(model, threads).arena_bytes <= 1.05 * live


def test_a_rare_operation_runs_between_native_parts_and_is_named():
    b = ModelBuilder()
    model = b.build(b.neg(b.matrix_diag(b.abs(b.input("x", (4,))))))
    with Runtime([CpuDevice(2)], strict=True) as runtime:
        net = runtime.compile_sync(model)
        assert [origin.name for origin in net.plan.steps[0].interpreted] == ["MATRIX_DIAG"]
        assert net.run_sync(np.float32([1, -2, 3, -4]))[0].tolist() == np.diag([-1, -2, -3, -4]).tolist()


def test_reading_a_free_extent_is_not_left_to_numpy():
    b = ModelBuilder()
    with Runtime([CpuDevice(1)], strict=True) as runtime:
        net = runtime.compile_sync(b.build(b.shape(b.input("x", (None, 3)))))
        assert not net.plan.steps[0].interpreted


def test_shapes_that_the_data_decides_are_specialised_as_they_come():
    b = ModelBuilder()
    x = b.input("x", (5,))
    model = b.build(b.mul(b.gather_nd(x, b.where(b.greater(x, 0))), 2), b.neg(x))
    with Runtime([CpuDevice(1)], strict=True) as runtime:
        net = runtime.compile_sync(model)
        for values in ([1, -2, 3, -4, 5], [0, 0, 7, 0, 0], [-1] * 5):
            doubled, negated = net.run_sync(np.float32(values))
            assert (doubled.tolist(), negated.tolist()) == (
                [2 * v for v in values if v > 0],
                [-v for v in values],
            )


def test_parameters_given_at_run_time_are_checked_before_a_kernel_sees_them():
    b = ModelBuilder()
    model = b.build(b.slice(b.neg(b.input("x", (4,))), begin=b.input("begin", (1,), "int32"), size=[2]))
    with Runtime([CpuDevice(1)], strict=True) as runtime:
        net, x = runtime.compile_sync(model), np.float32([1, 2, 3, 4])
        assert [net.run_sync(x, np.int32([at]))[0].tolist() for at in (0, 2)] == [[-1, -2], [-3, -4]]
        with pytest.raises(Error, match="SLICE"):
            net.run_sync(x, np.int32([3]))


def test_old_specialisations_make_room(monkeypatch):
    monkeypatch.setattr(program, "_MAX_BYTES", 120_000)
    b = ModelBuilder()
    each = Program(b.build(b.neg(b.abs(b.input("x", (None,))))).graph, Context(1, strategy_for(True)))
    inputs = [[np.empty(length, np.float32)] for length in range(2000, 2006)]
    for given in inputs:
        each.schedule(given)
    assert [each.ready_commands(given) is not None for given in inputs] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(Error, match="threads must be"):
        CpuDevice(threads)


def test_large_tables_share_their_arenas():
    b = ModelBuilder()
    with Runtime([CpuDevice(1)]) as runtime:
        net = runtime.compile_sync(b.build(b.neg(b.abs(b.input("x", (None,))))), shapes=[(4_000_000,)])
        net.run_sync(np.ones(4_000_000, np.float32))
        with mock.patch.object(pages, "allocate", wraps=pages.allocate) as allocate:
            for length in (3_000_000, 2_000_000, 4_000_000):
                assert net.run_sync(np.ones(length, np.float32))[0].sum() == -length
        assert all(call.args[0] < 100_000 for call in allocate.call_args_list)
