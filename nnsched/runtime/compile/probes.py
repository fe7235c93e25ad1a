"""Small graphs to time a device on. Between them they have each class of work, in several proportions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnsched.graph.graph import Graph
from nnsched.graph.types import Extents, Kind
from nnsched.model.builder import ModelBuilder, Value

Layer = Callable[[ModelBuilder, Value], Any]

_SCALE = 1 / 64
_ZERO_POINTS = {Kind.QINT8: 0, Kind.QUINT8: 120}


def idle_probe(side: int) -> Graph:
    """A graph that reads one pixel of an image, so that it times only the launch and the transfer."""
    return _chain((1, side, side, 4), [lambda b, x: b.max_pool_2d(x, filter=1, stride=side, padding="valid")])


def work_probes() -> Iterator[Graph]:
    for kind in Kind.FLOAT32, Kind.QINT8, Kind.QUINT8:
        yield _chain((1, 16, 16, 256), [_convolution(512), _convolution(256)], kind)
        yield _chain((1, 96, 96, 16), [_convolution(64), _convolution(16)], kind)
        yield _chain((1, 32, 32, 48), [_convolution(48, taps=3)] * 2, kind)
        yield _chain((1, 48, 48, 64), [_depthwise(3), _depthwise(5)] * 2, kind)
        yield _chain((1, 32, 32, 32), [_convolution(160), _depthwise(3), _convolution(32)] * 2, kind)
        yield _chain((1, 192, 192, 3), [_convolution(24, taps=3, stride=2), _depthwise(3)], kind)
    yield _chain((1, 8, 8, 512), [_convolution(1024), _convolution(512)] * 2)
    yield _chain((1, 1, 1, 1024), [_convolution(1024)] * 2)
    yield _chain((4, 128, 64), [lambda b, x: b.batch_matmul(b.batch_matmul(x, x, adj_y=True), x)] * 2)
    yield _chain((1, 64, 64, 16), [_convolution(16), lambda b, x: b.hard_swish(x)] * 6)
    yield _chain((1, 4, 4, 8), [lambda b, x: b.mul(x, 1)] * 200)
    for layer in _ON_IMAGES:
        yield _chain((1, 64, 64, 32), [layer] * 6)
    for side in 2, 64:  # The CPU has no kernel for this one.
        yield _chain((1, side, side, 32), [lambda b, x: b.atan(x)] * 2)


_ON_IMAGES: Sequence[Layer] = (
    lambda b, x: b.mul(b.add(x, x), 0.5),
    lambda b, x: b.logistic(x),
    lambda b, x: b.softmax(b.reshape(x, shape=(-1, 256))),
    lambda b, x: b.average_pool_2d(x, filter=3, stride=1, padding="same"),
    lambda b, x: b.pad(x, paddings=((0, 0), (1, 1), (1, 1), (0, 0))),
    lambda b, x: b.transpose(x, perm=(0, 3, 1, 2)),
)


def _chain(shape: Extents, layers: Sequence[Layer], kind: Kind = Kind.FLOAT32) -> Graph:
    b = ModelBuilder("probe")
    x = b.input("x", shape, kind, **_coding(kind))
    for layer in layers:
        x = layer(b, x)
    return b.build(x).graph


def _coding(kind: Kind) -> dict[str, Any]:
    return {"scale": _SCALE, "zero_point": _ZERO_POINTS[kind]} if kind.is_quantized else {}


def _convolution(channels: int, taps: int = 1, stride: int = 1) -> Layer:
    def layer(b: ModelBuilder, x: Value) -> Any:
        shape = channels, taps, taps, x.type.extents[-1]
        return b.conv_2d(x, *_weights(b, x, shape, channels), stride=stride, **_options(x))

    return layer


def _depthwise(taps: int) -> Layer:
    def layer(b: ModelBuilder, x: Value) -> Any:
        channels = x.type.extents[-1]
        return b.depthwise_conv_2d(x, *_weights(b, x, (1, taps, taps, channels), channels), **_options(x))

    return layer


def _options(x: Value) -> dict[str, Any]:
    return {"padding": "same", "activation": "relu6", **_coding(x.type.kind)}


def _weights(b: ModelBuilder, x: Value, shape: Extents, channels: int) -> tuple[Value, Value]:
    """Quantised ones use their whole range, as trained ones do."""
    kind, values = x.type.kind, np.resize(np.linspace(-2.2, 2.2, 251, dtype=np.float32), shape)
    bias = np.zeros(channels, np.float32)
    if kind.is_quantized:
        return b.constant(values, kind, **_coding(kind)), b.constant(bias, Kind.INT32, scale=_SCALE**2)
    return b.constant(values), b.constant(bias)
