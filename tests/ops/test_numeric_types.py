"""Every row of types that a numeric operation lists can be computed, on any shape that it accepts."""

import contextlib

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.types import Kind, TensorType
from nnsched.ops.families import (
    arithmetic,
    comparison,
    conversion,
    normalization,
    pooling,
    reduction,
    resize,
    unary,
)
from nnsched.ops.numeric import Activation
from tests.ops.operands import Operand, run

FAMILIES = arithmetic, comparison, conversion, normalization, pooling, reduction, resize, unary
ATTRS = {
    "axes": (0,),
    "radius": 1,
    "filter_w": 2,
    "filter_h": 1,
    "width": 3,
    "height": 1,
    "activation": Activation.RELU1,
}


def typed(kind, shape):
    return TensorType(kind, shape, 0.5 if kind.is_quantized else 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "signature", [each for family in FAMILIES for each in family.SIGNATURES], ids=lambda s: s.name
)
def test_each_row_gives_a_result_or_a_clear_error(signature):
    attrs = {name: value for name, value in ATTRS.items() if name in signature.attrs}

    def compute(row, shape):
        kinds = [row.inputs[min(at, len(row.inputs) - 1)] for at in range(len(signature.input_names))]
        values = np.arange(np.prod(shape)).reshape(shape)
        inputs = [Operand(values.astype(kind.dtype), typed(kind, shape)) for kind in kinds]
        return run(signature.name, *inputs, to=typed(row.outputs[0], None), **attrs)

    for row in signature.types:
        if Kind.QCHANNEL8 not in (*row.inputs, *row.outputs):
            assert compute(row, (2, 2, 3, 2)).dtype == row.outputs[0].dtype
            for shape in ((), (0,), (0, 2, 2, 1), (1, 2, 2, 0)):
                with contextlib.suppress(BadDataError):
                    compute(row, shape)
