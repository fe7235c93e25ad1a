import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.lstm_layer import INPUTS, NORMS, STATES, WEIGHTS
from nnsched.ops.operands import names_in
from tests.ops.operands import cost, level, ones, operand, plain_type, quantized, quantized_type, run, run_all
from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write

ONE_WAY, BOTH_WAYS = "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"
FLOAT = plain_type(np.float32)
GATES = ("input", "forget", "cell", "output")


def layer(options="", *, features=5, units=12, seed=0):
    """Random weights and zero states by name, for an input of [2, 7, features]."""
    size = 3 if "projection" in options else units
    shapes = {"projection": (size, units), "projection_bias": (size,)} if "projection" in options else {}
    for gate in GATES[1:] if "coupled" in options else GATES:
        shapes |= {f"input_to_{gate}": (units, features), f"recurrent_to_{gate}": (units, size)}
        shapes[f"{gate}_bias"] = (units,)
        if "peepholes" in options and gate != "cell":
            shapes[f"cell_to_{gate}"] = (units,)
        if "norms" in options:
            shapes[f"{gate}_norm"] = (units,)
    random = np.random.default_rng(seed)
    values = {name: random.uniform(-0.9, 0.9, shape) for name, shape in shapes.items()}
    values |= {"input": random.uniform(-2, 2, (2, 7, features))}
    values |= {"output_state": np.zeros((2, size)), "cell_state": np.zeros((2, units))}
    return {name: value.astype(np.float32) for name, value in values.items()}


def listed(named, names=INPUTS):
    return [named.get(name) for name in names_in(names)]


def in_litert(named, output, intermediates=(), **options):
    def declared(name):
        array, type_ = operand(named[name]).array, operand(named[name]).type
        quantization = (type_.scale or None, type_.zero_point)
        if name == "input" or name.endswith("state"):
            return tensor(array.shape, array.dtype, *quantization, isVariable=name != "input")
        return constant(array, None, *quantization)

    inputs = listed({name: declared(name) for name in named})
    table = "UnidirectionalSequenceLSTMOptions"
    only = operator(ONE_WAY, inputs, [output], table, intermediates=intermediates, **options)
    return run_litert(write(subgraph(inputs[:1], [output], [only])), [operand(named["input"]).array])[0]


@pytest.mark.parametrize("activation", [1, 4])
@pytest.mark.parametrize(
    "options",
    ["", "coupled peepholes", "peepholes projection", "norms", "coupled peepholes norms projection"],
)
def test_floats_agree_with_litert(options, activation):
    named = layer(options)
    actual = run(ONE_WAY, *listed(named), activation=activation, cell_clip=0.8, projection_clip=0.5)
    expected = in_litert(
        named, tensor(actual.shape), fusedActivationFunction=activation, cellClip=0.8, projClip=0.5
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def in_integers(named, cell_scale):
    def stored(name, values):
        if name in ("input", "output_state"):
            dtype, scale, zero_point = (np.int8, 0.02, -7) if name == "input" else (np.int8, 0.009, 5)
        elif name.endswith("bias"):
            dtype, scale, zero_point = np.int32, 2**-25 if "forget_norm" in named else 0.02 / 127, 0
        elif name == "cell_state" or values.ndim == 1:
            dtype, scale, zero_point = np.int16, cell_scale if name == "cell_state" else 2**-15, 0
        else:
            dtype, scale, zero_point = np.int8, 1 / 127, 0
        array = (np.round(values / scale) + zero_point).astype(dtype)
        if name == "projection_bias":
            return (values * 10000).astype(dtype)
        return array if dtype is np.int32 else quantized(array, dtype, scale, zero_point)

    return {name: stored(name, values) for name, values in named.items()}


@pytest.mark.parametrize("cell_scale", [2**-15, 2**-11, 2**-9])
@pytest.mark.parametrize(
    "options", ["", "coupled peepholes", "peepholes norms", "coupled norms projection", "projection"]
)
def test_integers_equal_litert(options, cell_scale):
    named = in_integers(layer(options), cell_scale)
    to, scales = named["output_state"].type, np.float32([3e-4, 4e-4, 5e-4, 6e-4]).tolist()
    attrs = {f"{gate}_gate_scale": scale for gate, scale in zip(GATES, scales, strict=True)}
    attrs |= {"hidden_scale": to.scale, "hidden_zero_point": 5, "cell_clip": 0.9, "projection_clip": 1.0}
    actual = run(ONE_WAY, *listed(named), to=to, **attrs)
    inner = [*(tensor([0], np.int16, scale) for scale in scales), tensor([0], np.int8, to.scale, 5)]
    output = tensor(actual.shape, np.int8, to.scale, 5)
    expected = in_litert(named, output, inner, fusedActivationFunction=4, cellClip=0.9, projClip=1.0)
    assert len(np.unique(expected)) > 20
    np.testing.assert_array_equal(actual, expected)
    assert level(ONE_WAY, *listed(named), to=to, **attrs) is None


def test_integers_follow_floats_through_peepholes_and_a_projection():
    """LiteRT is no guide here: it takes the peepholes to be as long as the projected output."""
    named = layer("peepholes projection") | {"projection_bias": np.zeros(3, np.float32)}
    stored = in_integers(named, 2**-11)
    to = stored["output_state"].type
    actual = run(ONE_WAY, *listed(stored), to=to, hidden_scale=0.008, hidden_zero_point=-2)
    expected = run(ONE_WAY, *listed(named), projection_clip=1.1)
    np.testing.assert_allclose(np.clip((actual - 5.0) * to.scale, -1.1, 1.1), expected, atol=0.04)


@pytest.mark.parametrize(
    ("cell_scale", "attrs", "message"),
    [
        (0.0007, {"hidden_scale": 0.01}, "power of two"),
        (2**-8, {"hidden_scale": 0.01}, "power of two"),
        (2**-11, {}, "hidden_scale must be positive"),
        (2**-11, {"hidden_scale": 0.01, "hidden_zero_point": 128}, "hidden_zero_point"),
        (2**-11, {"hidden_scale": 0.01, "activation": 1}, "must be tanh"),
    ],
)
def test_integers_need_their_scales(cell_scale, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(ONE_WAY, *listed(in_integers(layer(), cell_scale)), to=quantized_type(np.int8, 0.01), **attrs)


def test_steps_add_up_to_a_sequence():
    named = layer("peepholes norms projection")
    outputs, *last = run_all(ONE_WAY, *listed(named), to=[FLOAT] * 3)
    for time, x in enumerate(named["input"].swapaxes(0, 1)):
        scratch, state, cell, output = run_all("LSTM", *listed(named | {"input": x}), to=[FLOAT] * 4)
        named |= {"output_state": state, "cell_state": cell}
        np.testing.assert_allclose(output, outputs[:, time], atol=1e-5)
    assert scratch.shape == (2, 48)
    np.testing.assert_allclose(np.hstack([state, cell]), np.hstack(last), atol=1e-5)


def both_ways(forward, backward, aux_input=None):
    groups = [WEIGHTS, STATES, "aux_to_input aux_to_forget aux_to_cell aux_to_output", NORMS]
    weights, states, aux, norms = ([*listed(forward, names), *listed(backward, names)] for names in groups)
    return [forward["input"], *weights, *states, aux_input, *aux, *norms]


def test_the_backward_layer_may_have_its_own_input_and_form():
    forward, backward = layer("norms"), layer("coupled projection", features=4, units=6, seed=1)
    inputs = both_ways(forward, backward, backward["input"])
    merged, *states = run_all(BOTH_WAYS, *inputs, to=[FLOAT] * 5, merge_outputs=True)
    ahead, *ahead_states = run_all(ONE_WAY, *listed(forward), to=[FLOAT] * 3)
    reverse = backward | {"input": backward["input"][:, ::-1]}
    behind, *behind_states = run_all(ONE_WAY, *listed(reverse), to=[FLOAT] * 3)
    np.testing.assert_allclose(merged, np.dstack([ahead, behind[:, ::-1]]), atol=1e-6)
    np.testing.assert_allclose(np.hstack(states), np.hstack([*ahead_states, *behind_states]), atol=1e-6)
    assert level(BOTH_WAYS, *inputs, merge_outputs=True) == 4


def test_an_auxiliary_input_acts_as_more_features():
    whole = layer()
    split = whole | {"input": whole["input"][..., :2]}
    for gate in GATES:
        split[f"input_to_{gate}"], split[f"aux_to_{gate}"] = np.hsplit(whole[f"input_to_{gate}"], [2])
    actual = run(BOTH_WAYS, *both_ways(split, split, whole["input"][..., 2:]), merge_outputs=True)
    np.testing.assert_allclose(
        actual, run(BOTH_WAYS, *both_ways(whole, whole), merge_outputs=True), atol=1e-5
    )
    with pytest.raises(BadDataError, match="aux_input cannot be omitted"):
        run(BOTH_WAYS, *both_ways(split, split), merge_outputs=True)
    with pytest.raises(BadDataError, match="gives 2 outputs, not 1"):
        run(BOTH_WAYS, *both_ways(whole, whole))


def test_every_shape_is_checked():
    named = layer("peepholes norms projection")
    for name, value in named.items():
        for wrong in (value[:-1], value[..., :-1], value[None]):
            if name != "input" or wrong.shape != (2, 6, 5):
                with pytest.raises(BadDataError, match=r"must have (shape|rank)"):
                    run(ONE_WAY, *listed(named | {name: wrong}))


def test_optional_inputs_come_in_whole_groups():
    named = layer("peepholes norms projection")
    for name in named.keys() - {"projection_bias"}:
        with pytest.raises(BadDataError, match="omitted"):
            run(ONE_WAY, *listed(named | {name: None}))
    with pytest.raises(BadDataError, match="cell_to_input must be omitted"):
        run(ONE_WAY, *listed(layer("coupled peepholes") | {"cell_to_input": ones(12)}))
    with pytest.raises(BadDataError, match="need a projection"):
        run(ONE_WAY, *listed(named | {"projection": None, "projection_bias": None}))


@pytest.mark.parametrize(
    ("attrs", "message"), [({"activation": 5}, "activation"), ({"cell_clip": -1}, "clips")]
)
def test_bad_options(attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(ONE_WAY, *listed(layer()), **attrs)


def test_levels_and_work():
    step = {"input": ones(2, 5)}
    assert level("LSTM", *listed(layer() | step), to=[FLOAT] * 4) == 1
    assert level("LSTM", *listed(layer("norms") | step), to=[FLOAT] * 4) == 3
    assert level(ONE_WAY, *listed(layer())) == 3
    assert level(ONE_WAY, *listed(layer()), to=[FLOAT] * 3) == 4
    assert cost(ONE_WAY, *listed(layer("coupled projection"))) == 14 * 12 * (3 * (5 + 3) + 3)
