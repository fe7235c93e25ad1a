"""Random calls, mostly wrong, end in a result of the inferred shape or in a BadDataError."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops import families
from nnsched.ops.calls import make_call, output_types
from nnsched.ops.families import blocks, rearranging
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import REQUIRED, Param
from tests.ops.operands import operand, plain_type, quantized_type, run, run_all

FAMILIES = "blocks gathering generation joining padding rearranging reshaping scattering searching slicing"
SIGNATURES = [
    each for name in FAMILIES.split() for each in import_module(f"{families.__name__}.{name}").SIGNATURES
]
NUMBERS = [-(2**31), -2, -1, -1, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 2**31 - 1]


def random_attribute(rng, param, rank):
    if param is Param.BOOL:
        return bool(rng.integers(2))
    if param is not Param.INTS:
        return int(rng.choice(NUMBERS))
    length = rank if rng.random() < 0.5 else rng.integers(4)
    values = rng.choice(NUMBERS, (length, 2) if rng.random() < 0.3 else length).tolist()
    return tuple(tuple(each) if isinstance(each, list) else each for each in values)


def random_input(rng, rank):
    return rng.choice([-1, 0, 0, 0, 0, 1, 1, 2], rng.choice([0, 1, 1, 2, 2, 4], rank)).astype(np.int32)


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: signature.name)
def test_a_random_call_gives_a_result_or_names_its_fault(signature):
    rng, results, faults = np.random.default_rng(0), 0, []
    types = [
        plain_type(np.int32),
        quantized_type(np.uint8, 1.0) if "keys" in signature.inputs else plain_type(np.int32),
    ][: max(signature.outputs or [2])]
    if signature.name == "UNIQUE_ROWS":
        types = [plain_type(np.int64)] * 3
    while results < 10 and len(faults) < 3000:
        ranks = [
            signature.ranks.get(name, rng.choice([0, 0, 1, 1, 2, 2, 3, 4])) for name in signature.input_names
        ]
        inputs = [random_input(rng, rank) for rank in ranks]
        attrs = {
            name: random_attribute(rng, attr.param, ranks[0] if ranks else 0)
            for name, attr in signature.attrs.items()
            if attr.default is REQUIRED or rng.random() < 0.3
        }
        try:
            run_all(signature.name, *inputs, to=types, **attrs)
            results += 1
        except BadDataError as error:
            faults.append(str(error))
    assert results
    assert not [fault for fault in faults if "gave the shape" in fault]


@pytest.mark.parametrize(
    ("kind", "view", "attrs"),
    [
        ("DEPTH_TO_SPACE", blocks.depth_to_space_view, {"block_size": 2}),
        ("DEPTH_TO_SPACE", blocks.depth_to_space_view, {"block_size": 2, "nchw": True}),
        ("SPACE_TO_DEPTH", blocks.space_to_depth_view, {"block_size": 2}),
        ("SPACE_TO_DEPTH", blocks.space_to_depth_view, {"block_size": 2, "nchw": True}),
        ("CHANNEL_SHUFFLE", rearranging.channel_shuffle_view, {"num_groups": 2}),
        ("TILE", rearranging.tile_view, {"multiples": (2, 1, 3, 1)}),
    ],
)
def test_a_view_has_the_elements_of_the_result_without_a_copy(kind, view, attrs):
    image, signature = operand(np.arange(384, dtype=np.int32).reshape(2, 4, 6, 8)), signature_of(kind)
    call = make_call(signature, [image.type], [image.type], attrs)
    viewed = view(replace(call, outputs=output_types(signature, call)), image.array)
    assert np.shares_memory(viewed, image.array)
    assert viewed.ravel().tolist() == run(kind, image, **attrs).ravel().tolist()
