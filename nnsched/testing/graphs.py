"""Seeded random models, with inputs for them."""

from typing import NamedTuple

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Kind
from nnsched.model.builder import Value
from nnsched.model.literals import KindLike, kind_from
from nnsched.model.model import Model
from nnsched.testing.random_model import RandomModel
from nnsched.testing.recipes import CHANNELS, RECIPES, SHRINKING

_KINDS = (Kind.FLOAT32, Kind.QUINT8, Kind.FLOAT32, Kind.QINT8)
_LARGE = 12_000
"""Elements. A tensor above this is only made smaller."""


class Sample(NamedTuple):
    model: Model
    inputs: tuple[Array, ...]


def random_graph(seed: int, *, layers: int = 8, dtype: KindLike | None = None) -> Sample:
    """A small network with branches and odd sizes, whose layers have one to three operations each.

    `dtype` is float32, uint8 or int8; by default the seed chooses. Every operation is one of NNAPI's.
    """
    require(seed >= 0 and layers > 0, "the seed must not be negative, and there must be a layer")
    kind = _KINDS[seed % len(_KINDS)] if dtype is None else kind_from(dtype, scaled=True)
    require(kind in _KINDS, f"random graphs are of float32, uint8 or int8, not {kind}")
    d = RandomModel(f"random graph {seed}", np.random.default_rng(seed), kind)
    d.offer(d.new_input((d.pick(1, 1, 1, 2, 3), d.between(3, 13), d.between(3, 13), d.pick(*CHANNELS))))
    for _ in range(layers):
        x = d.take(d.values[-1:] if d.chance(0.6) else d.values[-4:])
        results = d.pick(*(SHRINKING if x.type.size > _LARGE else RECIPES))(d, x)
        d.offer(*([results] if isinstance(results, Value) else results))
    also_read = [d.pick(*d.values[1:])] if d.chance(0.3) else []
    return Sample(d.b.build(*dict.fromkeys([*d.unread, *also_read])), tuple(d.inputs))
