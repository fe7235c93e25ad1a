"""Trains the digit classifier that `nnsched demo` runs.

    pip install scikit-learn && python -m scripts.make_demo_model

Its layers are of three ages on purpose: every NNAPI driver has the convolutions, only newer ones have
HARD_SWISH and MEAN, and none has GELU.
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits

from tests.tflite_files import constant, operator, subgraph, tensor, write

FOLDER = Path(__file__).parents[1] / "nnsched" / "cli" / "demo_data"
WEIGHT_SHAPES = [(24, 3, 3, 1), (64, 3, 3, 24), (10, 64)]
HELD_OUT, EPOCHS, BATCH, RATE = 300, 60, 32, 0.01


def patches(images):
    """Every 3 by 3 window, as a row in the order of a filter's elements."""
    windows = sliding_window_view(images, (3, 3), axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return windows.reshape(*windows.shape[:3], -1)


def patches_gradient(gradient):
    count, rows, columns, _ = gradient.shape
    taps = gradient.reshape(count, rows, columns, 3, 3, -1)
    images = np.zeros((count, rows + 2, columns + 2, taps.shape[-1]))
    for y, x in np.ndindex(3, 3):
        images[:, y : y + rows, x : x + columns] += taps[:, :, :, y, x]
    return images


def hard_swish(x):
    """The value and the slope."""
    gate = np.clip(x / 6 + 0.5, 0, 1)
    return x * gate, gate + x / 6 * (np.abs(x) < 3)


def gelu(x):
    """The value and the slope, of the approximation by tanh."""
    scale, cubic = np.sqrt(2 / np.pi), 0.044715
    tanh = np.tanh(scale * (x + cubic * x**3))
    return x * (1 + tanh) / 2, (1 + tanh + x * (1 - tanh**2) * scale * (1 + 3 * cubic * x**2)) / 2


def evaluate(parameters, images, labels):
    """Each class's probability, and the gradient of the cross-entropy for each parameter."""
    w1, b1, w2, b2, w3, b3 = parameters
    x1 = patches(images)
    first = np.maximum(x1 @ w1.T + b1, 0)
    x2 = patches(first)
    second, second_slope = hard_swish(x2 @ w2.T + b2)
    x3, x3_slope = gelu(second.mean(axis=(1, 2)))
    logits = x3 @ w3.T + b3
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)

    d3 = (probabilities - np.eye(10)[labels]) / len(labels)
    d2 = (d3 @ w3 * x3_slope)[:, None, None] * second_slope / second[0, ..., 0].size
    d1 = patches_gradient(d2 @ w2) * (first > 0)
    gradients = []
    for x, d in (x1, d1), (x2, d2), (x3, d3):
        rows = d.reshape(-1, d.shape[-1])
        gradients += [rows.T @ x.reshape(len(rows), -1), rows.sum(axis=0)]
    return probabilities, gradients


def train(images, labels, rng):
    """Adam, with a rate that falls to nothing."""
    parameters = []
    for units, *rest in WEIGHT_SHAPES:
        depth = np.prod(rest)
        parameters += [rng.normal(0, np.sqrt(2 / depth), (units, depth)), np.zeros(units)]
    means, squares = ([np.zeros_like(each) for each in parameters] for _ in range(2))
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH)
    ]
    for step, batch in enumerate(batches, 1):
        _, gradients = evaluate(parameters, images[batch], labels[batch])
        rate = RATE * (1 - step / len(batches)) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for parameter, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return parameters


def as_tflite(parameters):
    conv1, conv2, dense = (
        [constant(weights.reshape(shape), np.float32), constant(bias, np.float32)]
        for shape, weights, bias in zip(WEIGHT_SHAPES, parameters[::2], parameters[1::2], strict=True)
    )
    unpadded = {"options": "Conv2DOptions", "padding": 1, "strideW": 1, "strideH": 1}
    layers = [
        ("edges", [6, 6, 24], "CONV_2D", conv1, {**unpadded, "fusedActivationFunction": 1}),
        ("strokes", [4, 4, 64], "CONV_2D", conv2, unpadded),
        ("active_strokes", [4, 4, 64], "HARD_SWISH", [], {}),
        ("pooled", [64], "MEAN", [constant([1, 2])], {"options": "ReducerOptions"}),
        ("features", [64], "GELU", [], {"options": "GeluOptions", "approximate": True}),
        ("logits", [10], "FULLY_CONNECTED", dense, {"options": "FullyConnectedOptions"}),
        ("scores", [10], "SOFTMAX", [], {"options": "SoftmaxOptions", "beta": 1.0}),
    ]
    flow, operators = [tensor([1, 8, 8, 1], name="image")], []
    for name, shape, kind, constants, options in layers:
        flow.append(tensor([1, *shape], name=name))
        operators.append(operator(kind, [flow[-2], *constants], flow[-1:], **options))
    return write(subgraph(flow[:1], flow[-1:], operators))


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.target))
    images, labels = digits.images[order, ..., None] / 16, digits.target[order]
    parameters = train(images[HELD_OUT:], labels[HELD_OUT:], rng)
    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    probabilities, _ = evaluate(parameters, images, labels)
    print(f"{np.sum(probabilities.argmax(axis=1) == labels)} of {HELD_OUT} held-out digits are right")
    _, first_of_each = np.unique(labels, return_index=True)
    samples = np.sort(first_of_each)
    (FOLDER / "digits.tflite").write_bytes(as_tflite(parameters))
    np.savez(FOLDER / "digits.npz", images=images[samples].astype(np.float32), labels=labels[samples])


if __name__ == "__main__":
    main()
