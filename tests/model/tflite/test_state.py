"""Recurrent layers, resource variables and control flow, over several runs beside LiteRT."""

import numpy as np
import pytest

import nnsched
from tests.tflite_files import constant, invoke, litert, operator, subgraph, tensor, write

BATCH, STEPS, FEATURES, UNITS = 2, 3, 4, 5
TANH = {"fusedActivationFunction": 4}


def assert_follows_litert(runtime, data, atol=1e-5):
    net, oracle, rng = runtime.compile_sync(nnsched.load(data)), litert(data), np.random.default_rng(0)
    feeds = [
        [
            (rng.uniform(-1, 1, each.shape) * (99 if each.scale else 1)).astype(each.dtype)
            for each in net.inputs
        ]
        for _ in range(4)
    ]
    answers = [invoke(oracle, inputs) for inputs in feeds]
    with net.burst() as burst:
        runs = [*(burst.run_sync(*inputs) for inputs in feeds), net.run_sync(*feeds[0])]
    for results, expected in zip(runs, [*answers, answers[0]], strict=True):
        for actual, wanted in zip(results, expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(actual.astype(float), wanted, rtol=0, atol=atol)


class Layers:
    """Makes the operands of recurrent operators."""

    def __init__(self, hybrid):
        self.rng, self.hybrid = np.random.default_rng(1), hybrid

    def vector(self, size=UNITS):
        return constant(self.rng.uniform(-1, 1, size), np.float32)

    def matrix(self, *shape):
        steps = self.rng.integers(-127, 128, shape)
        return constant(steps, np.int8, 1 / 200) if self.hybrid else constant(steps / 200, np.float32)

    def state(self, size=UNITS):
        return tensor([BATCH, size], isVariable=True)

    def rnn(self):
        return [self.matrix(UNITS, FEATURES), self.matrix(UNITS, UNITS), self.vector(), self.state()]

    def lstm(self):
        weights = [self.matrix(UNITS, depth) for depth in (FEATURES, UNITS) for _ in range(4)]
        return [
            *weights,
            None,
            None,
            None,
            *(self.vector() for _ in range(4)),
            self.matrix(UNITS, UNITS),
            None,
        ]

    def states(self, count):
        return [self.state() for _ in range(count)]


RECURRENT = {
    "RNN": ("RNNOptions", {}, Layers.rnn),
    "SVDF": (
        "SVDFOptions",
        {"rank": 2, "fusedActivationFunction": 1},
        lambda make: [make.matrix(6, FEATURES), make.matrix(6, 3), make.vector(3), make.state(18)],
    ),
    "LSTM": ("LSTMOptions", {"cellClip": 0.5, "projClip": 0.2}, lambda make: make.lstm() + make.states(2)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": ("SequenceRNNOptions", {"timeMajor": True}, Layers.rnn),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        "UnidirectionalSequenceLSTMOptions",
        {"timeMajor": True},
        lambda make: make.lstm() + make.states(2) + [None] * 4,
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": (
        "BidirectionalSequenceRNNOptions",
        {"mergeOutputs": True},
        lambda make: make.rnn() + make.rnn() + [None] * 3,
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (
        "BidirectionalSequenceLSTMOptions",
        {"timeMajor": True},
        lambda make: make.lstm() + make.lstm() + make.states(4) + [None] * 9,
    ),
}


@pytest.mark.parametrize("hybrid", [False, True], ids=["float", "hybrid"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_carries_its_state(runtime, name, hybrid):
    options, fields, operands = RECURRENT[name]
    leading = [STEPS, BATCH] if fields.get("timeMajor") else [BATCH, STEPS] if "SEQUENCE" in name else [BATCH]
    x = tensor([*leading, FEATURES])
    outputs = [tensor([]) for _ in range(2 if name == "BIDIRECTIONAL_SEQUENCE_LSTM" else 1)]
    layer = operator(name, [x, *operands(Layers(hybrid))], outputs, options, **TANH | fields)
    assert_follows_litert(runtime, write(subgraph([x], outputs, [layer])), 0.02 if hybrid else 1e-5)


@pytest.mark.parametrize("name", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_an_integer_lstm_carries_its_state(runtime, name):
    make, hidden = Layers(hybrid=True), (np.int8, 1 / 128, 3)
    x = tensor([BATCH, *[STEPS] * ("SEQUENCE" in name), FEATURES], np.int8, 1 / 100, -5)
    biases = [constant(make.rng.integers(-9000, 9000, UNITS), np.int32, 1 / 20000) for _ in range(4)]
    states = [tensor([BATCH, UNITS], *each, isVariable=True) for each in (hidden, (np.int16, 2**-12))]
    operands = [x, *make.lstm()[:11], *biases, None, None, *states, *[None] * 4]
    y, inner = tensor([], *hidden), [*(tensor([0], np.int16, 2**-12) for _ in range(4)), tensor([0], *hidden)]
    layer = operator(name, operands, [y], RECURRENT[name][0], intermediates=inner, **TANH)
    assert_follows_litert(runtime, write(subgraph([x], [y], [layer])), 1)


def handle(name):
    made = tensor([], "RESOURCE")
    return made, operator("VAR_HANDLE", [], [made], "VarHandleOptions", sharedName=name, container="")


def initialiser(**values):
    operators = []
    for name, value in values.items():
        variable, find = handle(name)
        operators += [find, operator("ASSIGN_VARIABLE", [variable, constant(value)], [])]
    return subgraph([], [], operators)


def accumulate(variable, term, total=None):
    old, new = tensor([3]), total or tensor([3])
    return [
        operator("READ_VARIABLE", [variable], [old]),
        operator("ADD", [old, term], [new], "AddOptions"),
        operator("ASSIGN_VARIABLE", [variable, new], []),
    ]


CALL_ONCE = operator("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)


def test_a_variable_that_is_assigned_is_state_and_one_that_is_only_read_is_a_constant(runtime):
    (total, find_total), (gain, find_gain) = handle("total"), handle("gain")
    x, factor, term, before, after = (tensor([3]) for _ in range(5))
    operators = [
        *(CALL_ONCE, find_total, find_gain),
        operator("READ_VARIABLE", [total], [before]),
        operator("READ_VARIABLE", [gain], [factor]),
        operator("MUL", [x, factor], [term], "MulOptions"),
        *accumulate(total, term, after),
    ]
    data = write(subgraph([x], [before, after], operators), initialiser(total=[1.0, 2, 3], gain=[2.0, 4, 8]))
    assert [value.tolist() for value in nnsched.load(data).state] == [[1, 2, 3]]
    assert_follows_litert(runtime, data)


def test_a_loop_updates_a_variable_through_a_handle_that_it_is_passed(runtime):
    def carried():
        return [tensor([], np.int32), tensor([], "RESOURCE"), tensor([3])]

    (total, find), x, y, results = handle("total"), tensor([3]), tensor([3]), carried()
    loop = operator(
        "WHILE", [constant(0), total, x], results, "WhileOptions", condSubgraphIndex=2, bodySubgraphIndex=3
    )
    main = subgraph([x], [y, results[0]], [CALL_ONCE, find, loop, operator("READ_VARIABLE", [total], [y])])
    tested, proceed = carried(), tensor([], bool)
    condition = subgraph(tested, [proceed], [operator("LESS", [tested[0], constant(3)], [proceed])])
    (count, variable, term), following = carried(), tensor([], np.int32)
    step = [operator("ADD", [count, constant(1)], [following], "AddOptions"), *accumulate(variable, term)]
    body = subgraph([count, variable, term], [following, variable, term], step)
    assert_follows_litert(runtime, write(main, initialiser(total=[1.0, 2, 3]), condition, body))


def test_only_the_branch_that_is_taken_updates_a_variable(runtime):
    (total, find), x, mean, is_positive = handle("total"), tensor([3]), tensor([]), tensor([], bool)
    y, seen = tensor([3]), tensor([3])
    operators = [
        *(CALL_ONCE, find),
        operator("MEAN", [x, constant([0])], [mean], "ReducerOptions"),
        operator("GREATER", [mean, constant(0.0)], [is_positive]),
        operator("IF", [is_positive, x], [y], "IfOptions", thenSubgraphIndex=2, elseSubgraphIndex=3),
        operator("READ_VARIABLE", [total], [seen]),
    ]
    (inner, find_inner), term, added, kept, negated = handle("total"), *(tensor([3]) for _ in range(4))
    then = subgraph([term], [added], [find_inner, *accumulate(inner, term, added)])
    otherwise = subgraph([kept], [negated], [operator("NEG", [kept], [negated])])
    data = write(subgraph([x], [y, seen], operators), initialiser(total=[1.0, 2, 3]), then, otherwise)
    assert_follows_litert(runtime, data)


def test_a_loop_may_grow_a_tensor_beyond_its_stored_shape(runtime):
    def growing():
        return tensor([1], shapeSignature=[-1])

    x, y, tested, size, proceed = tensor([1]), growing(), growing(), tensor([1], np.int32), tensor([1], bool)
    loop = operator("WHILE", [x], [y], "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    test = [
        operator("SHAPE", [tested], [size], "ShapeOptions", outType=2),
        operator("LESS", [size, constant(5)], [proceed]),
    ]
    short, long = growing(), growing()
    double = operator("CONCATENATION", [short, short], [long], "ConcatenationOptions")
    graphs = (
        subgraph([x], [y], [loop]),
        subgraph([tested], [proceed], test),
        subgraph([short], [long], [double]),
    )
    assert_follows_litert(runtime, write(*graphs))
