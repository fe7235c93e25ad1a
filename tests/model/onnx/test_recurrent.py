"""Recurrent layers with all their options."""

import numpy as np
import pytest

import nnsched
from tests.onnx_files import agreeing, agreeing_on_the_cpu, kinds_in, noise, onnx_file

SHAPES = {"LSTM": (12, "y, h, c"), "GRU": (9, "y, h"), "RNN": (3, "y, h")}


def layer(kind, options=""):
    rows, outputs = SHAPES[kind]
    further = ", start, p" if kind == "LSTM" else ""
    text = f"""(float[L, N, 2] x, int32[N] lengths, float[2, N, 3] start) => ({outputs}) {{
        {outputs} = {kind} <hidden_size = 3, direction = "bidirectional" {options}>
            (x, w, r, b, lengths, start{further})
    }}"""
    return onnx_file(text, w=noise(2, rows, 2), r=noise(2, rows, 3), b=noise(2, 2 * rows), p=noise(2, 9))


def padded_with(filler):
    lengths = np.int32([5, 1, 0, 3])
    return [
        np.where(np.arange(5)[:, None, None] < lengths[:, None], noise(5, 4, 2), filler),
        lengths,
        noise(2, 4, 3),
    ]


def activations(*names):
    return ", activations = [" + ", ".join(f'"{name}"' for name in names) + "]"


@pytest.mark.parametrize("kind", SHAPES)
def test_what_lies_beyond_the_end_of_a_sequence_has_no_effect(kind):
    graph = agreeing_on_the_cpu(layer(kind), *map(padded_with, (0, np.nan, np.inf, -3e38)))
    assert "RECURRENCE" not in kinds_in(graph)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, ", clip = 0.4") for kind in SHAPES),
        ("GRU", ", clip = 0.4, linear_before_reset = 1"),
        ("LSTM", ", input_forget = 1"),
        (
            "LSTM",
            activations("HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu")
            + ", activation_alpha = [0.3, 0.1, 1.5, 0.7], activation_beta = [0.4, 0.6]",
        ),
        (
            "GRU",
            activations("HardSigmoid", "Affine", "Sigmoid", "ThresholdedRelu")
            + ", activation_alpha = [0.3, 0.5, 0.2], activation_beta = [0.4, 0.1]",
        ),
        ("GRU", activations("HardSigmoid", "LeakyRelu", "Sigmoid", "Tanh")),
        ("RNN", activations("Softplus", "Relu")),
        (
            "RNN",
            activations("LeakyRelu", "Elu") + ", activation_alpha = [0.3, 0.5], activation_beta = [0.0, 0.0]",
        ),
    ],
)
def test_other_activations_clipping_and_coupled_gates_agree(kind, options):
    agreeing(layer(kind, options), padded_with(np.nan))


def test_an_unusual_layer_runs_on_the_cpu():
    agreeing_on_the_cpu(layer("LSTM", ", clip = 0.4"), padded_with(np.nan))


def test_an_unknown_activation_is_refused():
    with pytest.raises(nnsched.BadDataError, match="RNN with the activation Swish"):
        nnsched.load(layer("RNN", activations("Swish", "Swish")))
