"""Makes files of one operator, in each of several element types, from one description."""

from dataclasses import dataclass, field

import numpy as np

from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write

STORED = {
    "f32": np.float32,
    "hybrid": np.float32,
    "late": np.float32,
    "u8": np.uint8,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "bool": np.bool_,
}
"""The data's type in each variant. In "late", parameters are inputs rather than constants."""
QUANTIZED = ("u8", "i8", "i16")
KEPT, FITTED = "kept", "fitted"
"""An output has the type of the data, with the same scale, or with one that fits its values."""


@dataclass(frozen=True)
class Data:
    """An input of the variant's type, with random values."""

    shape: tuple
    low: float = -4
    high: float = 4


@dataclass(frozen=True)
class Weights:
    """A constant, with a scale for each index along `axis` if there is one."""

    shape: tuple
    axis: int | None = None


@dataclass(frozen=True)
class Bias:
    size: int


@dataclass(frozen=True)
class Given:
    """An input with these values in every variant."""

    value: np.ndarray


@dataclass(frozen=True)
class Case:
    """Any other operand is a constant. An output may also be a dtype, or a quantisation by variant."""

    name: str
    variants: str
    operands: tuple
    outputs: tuple = (FITTED,)
    options: str | None = None
    fields: dict = field(default_factory=dict)


def case(name, variants, *operands, outputs=(FITTED,), options=None, **fields):
    return Case(name, variants, operands, outputs, options and f"{options}Options", fields)


def generate(case, variant):
    """The file and its inputs. Outputs are stored without a shape, as if the converter had not known it."""
    rng, dtype = np.random.default_rng(0), STORED[variant]
    operands, inputs, scales = [], {}, {}
    for operand in case.operands:
        if isinstance(operand, Data):
            real = rng.uniform(operand.low, operand.high, operand.shape)
            scale, zero_point = _fit(variant, operand.low, operand.high)
            made = tensor(operand.shape, dtype, scale, zero_point)
            inputs[made] = _store(real, dtype, scale, zero_point)
            scales.setdefault("data", (scale, zero_point))
        elif isinstance(operand, Weights):
            made = _weights(rng.uniform(-1, 1, operand.shape), variant, operand.axis)
            scales["weights"] = made.scale
        elif isinstance(operand, Bias):
            made = _bias(rng.uniform(-1, 1, operand.size), variant, scales)
        elif operand is None:
            made = None
        else:
            made = constant(operand.value if isinstance(operand, Given) else operand)
            if isinstance(operand, Given) or variant == "late":
                value, made = made.value, tensor(made.shape, made.type)
                inputs[made] = value
        operands.append(made)
    outputs = [_output(case, variant, output, scales) for output in case.outputs]
    only = operator(case.name, operands, outputs, case.options, **case.fields)
    return write(subgraph(inputs, outputs, [only])), list(inputs.values())


def _fit(variant, low, high):
    low, high = min(low, 0), max(high, 1e-3)
    if variant not in QUANTIZED:
        return None, 0
    if variant == "i16":
        return max(-low, high) / 32767, 0
    scale = (high - low) / 255
    return scale, int(np.iinfo(STORED[variant]).min - round(low / scale))


def _store(real, dtype, scale, zero_point):
    if dtype is np.bool_:
        return np.asarray(real > 0)
    if scale is not None:
        real = np.clip(np.round(real / scale) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(real).astype(dtype)


def _weights(real, variant, axis):
    if variant == "u8":
        return constant(_store(real, np.uint8, 1 / 100, 120), None, 1 / 100, 120)
    if variant not in ("i8", "i16", "hybrid"):
        return constant(real, STORED[variant])
    others = None if axis is None else tuple(at for at in range(real.ndim) if at != axis)
    scale = np.abs(real).max(axis=others, keepdims=True) / 127
    return constant(_store(real, np.int8, scale, 0), None, scale.ravel(), axis=axis or 0)


def _bias(real, variant, scales):
    if variant not in QUANTIZED:
        return constant(real, np.float32)
    scale = np.float32(scales["data"][0]) * np.float32(scales["weights"])
    return constant(np.round(real / scale), np.int64 if variant == "i16" else np.int32, scale)


def _output(case, variant, output, scales):
    if isinstance(output, type):
        return tensor([], output, hasRank=False)
    if variant not in QUANTIZED:
        scale = None, 0
    elif isinstance(output, dict):
        scale = output[variant]
    elif output == KEPT:
        scale = scales["data"]
    else:
        (real,) = run_litert(*generate(case, "f32"))
        scale = _fit(variant, real.min(), real.max())
    return tensor([], STORED[variant], *scale, hasRank=False)
