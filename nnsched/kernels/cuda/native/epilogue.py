"""The last steps of a layer: activation, then a formula or a residual, then requantisation and the store."""

from collections.abc import Sequence
from operator import add, mul
from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.formulas import FORMULAS
from nnsched.kernels.cuda.native.tensors import Tensor, read, rounded, write
from nnsched.kernels.simd.value import F32, Value, at_most, clamp


class Epilogue(NamedTuple):
    """The part that is compiled in."""

    storage: str
    formula: str | None = None
    residual: str | None = None
    is_gated: bool = False
    """Whether the residual multiplies."""


class Output(NamedTuple):
    target: Tensor
    channels: int
    low: float
    high: float
    scale: float
    """From a sum to its real value."""
    alpha: float
    residual: Tensor
    residual_channels: int
    """The residual counts as zero beyond these."""


def finish(
    epilogue: Epilogue, out: Any, pixel: Value, channel: Value, count: Value, sums: Sequence[Value]
) -> None:
    """Stores a quad of one pixel's channels. Quantised sums are counted in steps from their zero point."""
    values = [clamp(each, out.low, out.high) for each in sums]
    if epilogue.storage.startswith("q"):
        if epilogue.formula or epilogue.residual:  # As if the tensor in between had been stored.
            values = [rounded(out.target, each).to(F32) for each in values]
        values = [each * out.scale for each in values]
    if epilogue.residual:
        present = at_most(count, out.residual_channels - channel)
        others = read(out.residual, epilogue.residual, pixel * out.residual_channels + channel, present)
        values = list(map(mul if epilogue.is_gated else add, values, others))
    elif epilogue.formula:
        values = [FORMULAS[epilogue.formula](each, out.alpha) for each in values]
    write(out.target, epilogue.storage, pixel * out.channels + channel, count, values)
