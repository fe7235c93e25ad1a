"""Fourier transforms, of a whole signal or frame by frame."""

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator, widening
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.optimize.movement import cast, expanded, extent, reshaped
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis


def _count(given: Value) -> Value:
    return reshaped(cast(given, Kind.INT64), ())


def _dft(op: Operator) -> Value:
    x, inverse, onesided = op.input(), bool(op["inverse"]), bool(op["onesided"])
    named, given = op.argument("axis"), op.optional(1)
    axis = _count(named) if named else op.builder.constant(-2)
    if axis.number is not None:
        held = extent(x, normalized_axis(int(axis.number), x.rank))
    else:
        held = x.apply("SHAPE", to=Kind.INT64).apply("GATHER", axis.apply("FLOOR_MOD", x.rank))
    length = _count(given) if given else (held - 1) * 2 if inverse and onesided else held
    return x.apply("DFT", axis=axis, length=length, inverse=inverse, onesided=onesided)


def _stft(op: Operator) -> Value:
    signal, step, window, given = op.input(), _count(op.input(1)), op.optional(2), op.optional(3)
    signal = expanded(signal, 2) if signal.rank == 2 else signal  # As PyTorch writes it.
    require(signal.rank == 3, f"the signal must have rank 3, but is {signal.type}")
    length = _count(given) if given else extent(window, 0) if window else extent(signal, 1)
    starts = op.builder.apply("RANGE", to=Kind.INT64, limit=extent(signal, 1) - length + 1, delta=step)
    frames = signal.apply("GATHER", expanded(starts, 1) + positions(length), axis=1)
    frames = frames * expanded(window, 1) if window else frames
    return frames.apply("DFT", axis=2, length=length, onesided=bool(op["onesided"]))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": widening(_stft)}
