"""Sequences of tensors, of known length and of a length that only a run knows."""

import numpy as np
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import agreeing, agreeing_on_the_cpu, kinds_in, noise, onnx_file

NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "parts": [1, 0, 4]}
MAKERS = [
    "s = SplitToSequence <axis = 1> (x, two)",
    "s = SplitToSequence <axis = -2> (x, parts)",
    "s = SplitToSequence <axis = 1> (x)",
    "s = SplitToSequence <axis = 1, keepdims = 0> (x)",
    "s = SplitToSequence <axis = 1, keepdims = 0> (x, one)",
    "s = SplitToSequence <axis = 1, keepdims = 0> (x, parts)",
]
READERS = [
    "y = SequenceAt (s, last)",
    "y = SequenceAt (s, at)",
    "y = SequenceLength (s)",
    "y = ConcatFromSequence <axis = 1> (s)",
    "a = SequenceAt (s, zero) t = SequenceInsert (s, a, at) y = ConcatFromSequence <axis = 1> (t)",
    "a = SequenceAt (s, zero) t = SequenceInsert (s, a, last) y = ConcatFromSequence <axis = 1> (t)",
    "t = SequenceErase (s, at) y = ConcatFromSequence <axis = 1> (t)",
    "t = SequenceErase (s) u = Identity (t) y = SequenceAt (u, last)",
]


def file_of(body, shape="N, L, 3"):
    return onnx_file(f"(float[{shape}] x, int64 at) => (y) {{ {body} }}", **NUMBERS)


@pytest.mark.parametrize("shape", ["2, 5, 3", "N, L, 3"])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_split_tensor_can_be_read_and_changed(maker, shape):
    for reader in READERS:
        agreeing(file_of(f"{maker} {reader}", shape), *([noise(2, 5, 3), np.array(at)] for at in (0, -2)))


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("axis", [0, 2, -2])
def test_pieces_may_be_joined_along_another_axis(axis, new_axis):
    join = f"y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (s)"
    agreeing(file_of(f"{MAKERS[0]} {join}"), [noise(2, 6, 3), np.array(0)])


def test_a_sequence_of_known_length_leaves_no_trace():
    body = """a = Neg (x) s = SequenceConstruct (x, a)
        t = SequenceMap <body = each (float[N, L, 3] v, float[N, L, 3] w) => (float[N, L, 3] r) {
            r = Mul (v, w)
        }> (s, x)
        y = SequenceAt (t, one)"""
    assert kinds_in(agreeing(file_of(body), [noise(2, 5, 3), np.array(0)])) == {"NEG": 1, "MUL": 1}


APPEND = """start = {start}
    s = Loop (at, , start) <body = round (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {{
        on = Identity (go)
        {body}
    }}>
    y = ConcatFromSequence <{join}> (s)"""
ROW = "row = Gather <axis = 1> (x, i) new = SequenceInsert (old, row)"
PREFIX = """a = Constant <value_ints = [0]> () b = Constant <value_ints = [1]> () n = Add (i, a)
    part = Slice (x, a, n, b) new = SequenceInsert (old, part)"""
SOME = """odd = Mod (i, two) skip = Equal (odd, one) new = If (skip) <
    then_branch = yes () => (seq(float) t) { t = Identity (old) },
    else_branch = no () => (seq(float) e) { row = Gather <axis = 1> (x, i) e = SequenceInsert (old, row) }>"""
NEXT = "latest = SequenceAt (old, last) next = Sin (latest) new = SequenceInsert (old, next)"
SCALAR = "sum = ReduceSum <keepdims = 0> (x) new = SequenceInsert (old, sum)"


@pytest.mark.parametrize(
    ("start", "body", "join"),
    [
        ("SequenceEmpty ()", ROW, "axis = 1, new_axis = 1"),
        ("SequenceEmpty ()", ROW, "axis = -1"),
        ("SequenceEmpty ()", PREFIX, "axis = 1"),
        ("SequenceEmpty ()", SOME, "axis = 0"),
        ("SequenceEmpty ()", SCALAR, "axis = 0, new_axis = 1"),
        ("SequenceConstruct (x)", NEXT, "axis = 0, new_axis = 1"),
        (MAKERS[0].removeprefix("s = "), NEXT, "axis = 1"),
    ],
    ids=["stacked", "joined", "ragged", "under a condition", "scalars", "from the last", "after a split"],
)
def test_a_loop_appends_to_a_list(start, body, join):
    file = file_of(APPEND.format(start=start, body=body, join=join))
    check = agreeing_on_the_cpu if body in (ROW, PREFIX) else agreeing
    check(file, [noise(2, 5, 3), np.array(4)], [noise(1, 3, 3), np.array(2)])


def test_a_position_out_of_range_is_an_error():
    with pytest.raises(nnsched.BadDataError, match="position 2 is out of range for 1 tensors"):
        nnsched.load(file_of("s = SequenceConstruct (x) y = SequenceAt (s, two)"))
    graph = nnsched.load(file_of(f"{MAKERS[0]} y = SequenceAt (s, at)")).graph
    for at in (3, -4):
        with pytest.raises(nnsched.BadDataError, match="out of range"):
            run_graph(graph, [noise(2, 5, 3), np.array(at)])


def test_a_sequence_cannot_be_an_output():
    with pytest.raises(nnsched.BadDataError, match=r"sequence values \(first in output 'y'\)"):
        nnsched.load(file_of("y = SequenceConstruct (x)"))
