"""The classes of work that take different times for the same size, and a modest CPU's rate for each."""

from collections.abc import Mapping
from enum import Enum, auto


class Work(Enum):
    OPERATIONS = auto()
    FLOAT_PRODUCTS = auto()
    """Multiply-adds of convolutions, dense layers and matrix products, as are the next four."""
    FLOAT_3X3_PRODUCTS = auto()
    """Winograd's method saves many of them."""
    SIGNED_PRODUCTS = auto()
    UNSIGNED_PRODUCTS = auto()
    """Weights with a zero point may not fit a processor's instructions for bytes."""
    DEPTHWISE_PRODUCTS = auto()
    FLOAT_SUMS = auto()
    """Sums of products that are finished and stored, as is the next."""
    QUANTIZED_SUMS = auto()
    WEIGHT_BYTES = auto()
    FUSED_ELEMENTS = auto()
    """Elements that a layer works on while it has them in registers."""
    ELEMENTS = auto()
    CURVED_ELEMENTS = auto()
    """Elements that go through an exponential or the like, on top of being read and written."""
    REDUCED_ELEMENTS = auto()
    COPIED_BYTES = auto()
    SHUFFLED_ELEMENTS = auto()
    INTERPRETED_OPERATIONS = auto()
    INTERPRETED_ELEMENTS = auto()


Amounts = Mapping[Work, float]
"""So many units of each class."""
Rates = Mapping[Work, float]
"""Seconds for one unit of each class."""

NOMINAL_MULTIPLY_ADDS_PER_SECOND = 20e9
_IN_MULTIPLY_ADDS = {
    Work.OPERATIONS: 4000,
    Work.FLOAT_PRODUCTS: 1,
    Work.FLOAT_3X3_PRODUCTS: 0.6,
    Work.SIGNED_PRODUCTS: 0.6,
    Work.UNSIGNED_PRODUCTS: 0.6,
    Work.DEPTHWISE_PRODUCTS: 2,
    Work.FLOAT_SUMS: 5,
    Work.QUANTIZED_SUMS: 10,
    Work.WEIGHT_BYTES: 1,
    Work.FUSED_ELEMENTS: 3,
    Work.ELEMENTS: 8,
    Work.CURVED_ELEMENTS: 15,
    Work.REDUCED_ELEMENTS: 5,
    Work.COPIED_BYTES: 2,
    Work.SHUFFLED_ELEMENTS: 20,
    Work.INTERPRETED_OPERATIONS: 4e6,
    Work.INTERPRETED_ELEMENTS: 100,
}


def nominal_rates(multiply_adds_per_second: float = NOMINAL_MULTIPLY_ADDS_PER_SECOND) -> Rates:
    """Those of a CPU of this speed in float32."""
    return {work: cost / multiply_adds_per_second for work, cost in _IN_MULTIPLY_ADDS.items()}
