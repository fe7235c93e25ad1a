"""Android's conformance cases: reading them, their variations, and their pass rule."""

import base64
import copy
import json
import lzma
from functools import cache

import numpy as np

from nnsched.graph.types import ChannelScales
from nnsched.model.nnapi import SCALAR_KINDS, TENSOR_KINDS, Operand, PositionalOperation, graph_from_nnapi
from tests.data import data_path

UNSIGNED_ONLY = {"CAST", "HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "QUANTIZED_16BIT_LSTM"}


@cache
def all_cases():
    files = sorted(data_path("nnapi-cases").glob("*.jsonl.xz"))
    return [json.loads(line) for file in files for line in lzma.decompress(file.read_bytes()).splitlines()]


def kinds(case):
    return [operation["op"] for operation in case["main"]["operations"]]


def cases_ending_in(kind):
    """The last operation is the one that a case is about; any others feed it."""
    return [case for case in all_cases() if kinds(case)[-1] == kind]


def _bytes(operand):
    return base64.b64decode(operand["data"] or "")


def _operand(case, operand):
    lifetime, value, channels = operand["lifetime"], None, operand["channel_quant"]
    if lifetime == "SUBGRAPH":
        value = _graph(case, case["referenced"][int.from_bytes(_bytes(operand), "little")])
    elif lifetime.startswith("CONSTANT"):
        value = _bytes(operand)
    return Operand(
        operand["type"],
        tuple(operand["dimensions"]),
        operand["scale"],
        operand["zero_point"],
        channels and ChannelScales(channels["channel_dim"], tuple(channels["scales"])),
        value or None,
        omitted=lifetime == "NO_VALUE" or value == b"",
    )


def _graph(case, model, unknown=()):
    operands = [
        _operand(
            case, {**operand, "dimensions": [0] * len(operand["dimensions"])} if at in unknown else operand
        )
        for at, operand in enumerate(model["operands"])
    ]
    operations = [
        PositionalOperation(each["op"], tuple(each["inputs"]), tuple(each["outputs"]))
        for each in model["operations"]
    ]
    return graph_from_nnapi(operands, operations, model["inputs"], model["outputs"], relaxed=case["relaxed"])


def graph_of(case):
    return _graph(case, case["main"], case["main"]["outputs"] if case.get("unknown_outputs") else ())


def dtype_of(operand):
    return (SCALAR_KINDS | TENSOR_KINDS)[operand["type"]].dtype


def _array(operand):
    dtype = dtype_of(operand)
    flat = np.frombuffer(_bytes(operand), np.uint8 if dtype.kind == "b" else dtype)
    return flat.astype(dtype).reshape(operand["dimensions"])


def inputs_of(case):
    operands = [case["main"]["operands"][index] for index in case["main"]["inputs"]]
    return [_array(operand) if operand["data"] else None for operand in operands]


def with_unknown_outputs(case):
    if {"IF", "WHILE", "RANK"}.isdisjoint(kinds(case)):
        return {**case, "name": f"{case['name']} (unknown outputs)", "unknown_outputs": True}
    return None


def signed_twin(case):
    unsigned = any(operand["type"] == "TENSOR_QUANT8_ASYMM" for operand in case["main"]["operands"])
    if not unsigned or len(kinds(case)) > 1 or kinds(case)[0] in UNSIGNED_ONLY or case["referenced"]:
        return None
    twin = copy.deepcopy(case) | {"name": f"{case['name']} (signed)"}
    for operand in twin["main"]["operands"]:
        if operand["type"] == "TENSOR_QUANT8_ASYMM":
            operand["type"] += "_SIGNED"
            operand["zero_point"] -= 128
            if operand["data"]:
                operand["data"] = base64.b64encode(np.frombuffer(_bytes(operand), np.uint8) ^ 0x80)
    return twin


def variations(case):
    """The case itself, and the other ways in which Android runs it."""
    others = [] if case["expect_failure"] else [with_unknown_outputs(case), signed_twin(case)]
    return [case, *filter(None, others)]


def _tolerance(case, dtype):
    models = [case["main"], *case["referenced"]]
    half = any(operand["type"] == "TENSOR_FLOAT16" for model in models for operand in model["operands"])
    if dtype.kind == "f":
        return (5 * 2**-10, 5 * 2**-10) if half or case["relaxed"] else (1e-5, 5 * 2**-23)
    return (0, 0) if dtype.kind == "b" else (1, 0)


def check_outputs(case, outputs):
    for index, actual in zip(case["main"]["outputs"], outputs, strict=True):
        operand = case["main"]["operands"][index]
        if operand["ignored"]:
            continue
        expected = _array(operand)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if case["expected_multinomial_tolerance"]:
            _check_samples(case, actual)
            continue
        atol, rtol = _tolerance(case, expected.dtype)
        wide = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, equal_nan=False)


def _check_samples(case, samples):
    logits = _array(case["main"]["operands"][case["main"]["operations"][0]["inputs"][0]]).astype(float)
    for row, drawn in zip(logits, samples, strict=True):
        odds = np.exp(row - row.max())
        shares = np.bincount(drawn, minlength=len(row)) / len(drawn)
        np.testing.assert_allclose(
            shares, odds / odds.sum(), rtol=0, atol=case["expected_multinomial_tolerance"]
        )


def check_each(cases, check):
    """Runs all the cases, so that one failure does not hide the others."""
    failures = []
    for case in cases:
        try:
            check(case)
        except Exception as error:
            failures.append((case["name"], error))
    if failures:
        names = ", ".join(name for name, _ in failures[:8])
        raise AssertionError(f"{len(failures)} of {len(cases)} failed: {names}") from failures[0][1]
