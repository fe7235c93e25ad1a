"""A random graph that a peer runs one operator at a time while it grows, and the verdict on our results.

Running each operator alone leaves the peer nothing to optimise, tells the generator every shape, and
refuses invalid operators. It also allows noise between operators, which shows for each element how far
rounding could move it. Where no rounding comes before an element, it must be exactly the peer's.
"""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

_NOISE = {"float32": 1e-6, "float16": 1e-3}
_NOISY_PAIRS = 8
_MARGIN = 8
_HUGE = 1e17
"""Beyond this, whether a sum of products overflows depends on its order."""
_MOST_ELEMENTS = 20_000


class RejectedError(Exception):
    """The peer refuses the operator, or the format leaves its result open."""


def needs(condition):
    if not condition:
        raise RejectedError


@dataclass(eq=False)
class Value:
    arrays: list
    """Its contents in each of the graph's runs."""
    is_constant: bool = False
    scale: object = None
    zero_point: int = 0
    axis: int = 0

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """With None for an extent that differs between the runs."""
        columns = zip(*(array.shape for array in self.arrays), strict=True)
        return tuple(column[0] if len(set(column)) == 1 else None for column in columns)

    def extent(self, axis):
        if not -self.rank <= axis < self.rank or self.shape[axis] is None:
            raise RejectedError
        return self.shape[axis]


@dataclass
class Step:
    kind: str
    inputs: list
    attrs: dict
    compute: Callable
    rounds: bool
    floor: float = 0.0
    """The absolute error of an approximation, such as a curve's."""
    role: str | None = None
    """Its part in a pattern that nnsched treats in a way of its own."""
    outputs: list = field(default_factory=list)
    number: int = 0


class Trace:
    """A subclass adds the operators of one format, and writes the file."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.outputs, self.steps, self.runs = [], [], [], 3
        self.may_be_empty, self._replays = False, {}

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def axis(self, x):
        if not x.rank:
            raise RejectedError
        return self.rng.randrange(-x.rank, x.rank)

    def axes(self, x):
        return sorted({self.axis(x) % x.rank for _ in range(self.pick(1, 1, 2, 3))})

    def broadcastable(self, x):
        """A shape that broadcasts with the value's, often along one axis alone."""
        shape, axis = [n or 1 for n in x.shape], self.rng.randrange(x.rank or 1)
        along_one = [n if at == axis else 1 for at, n in enumerate(shape)]
        return self.pick([], [1], shape[-1:], shape[-1:], along_one, along_one[axis:], shape, [1, *along_one])

    def partner(self, x):
        """An earlier value of the same shape and type, or else the value itself."""
        values = [*self.inputs, *(value for step in self.steps for value in step.outputs)]
        alike = [each for each in values if each is not x and _forms(each) == _forms(x)]
        return self.pick(*alike or [x])

    def take(self, step):
        with np.errstate(all="ignore"):
            results = [
                step.compute([each and each.arrays[run] for each in step.inputs]) for run in range(self.runs)
            ]
        step.outputs = [Value(list(arrays)) for arrays in zip(*results, strict=True)]
        for value in step.outputs:
            fits = all(array.size <= _MOST_ELEMENTS and array.ndim == value.rank for array in value.arrays)
            needs(fits and value.rank <= 5)
            needs(self.may_be_empty or all(array.size for array in value.arrays))
        step.number = len(self.steps)
        self.steps.append(step)
        return step.outputs

    def grow(self, x, motifs):
        """A chain of motifs. Further outputs give values a second reader, which can forbid a rewrite."""
        wanted = self.rng.randint(2, 7)
        for motif in self.rng.choices(list(motifs), list(motifs.values()), k=50):
            kept = len(self.steps), len(self.inputs)
            try:
                x, wanted = motif(self, x), wanted - 1
            except RejectedError:
                del self.steps[kept[0] :], self.inputs[kept[1] :]
            if wanted <= 0 and self.steps:
                break
        made = [value for step in self.steps for value in step.outputs]
        self.outputs = list(
            dict.fromkeys([x if x in made else made[-1], *self.rng.choices(made, k=self.pick(0, 0, 1, 2))])
        )

    def as_far_as(self, last):
        """The part of the graph that one step needs."""
        part, needed = copy.copy(self), set(last.outputs)
        part.steps, part.outputs, part._replays = [], last.outputs, {}
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                part.steps.insert(0, step)
                needed.update(step.inputs)
        return part

    @cached_property
    def variants(self):
        """Other ways to compute a step that are as right as the peer's."""
        seeds = self.numbers.integers(2**32, size=_NOISY_PAIRS)
        noisy = [partial(_noisy, seed, sign) for seed in seeds for sign in (1, -1)]
        tamed = [partial(_tamed, power) for power in (0, 1)]  # By chance, one may leave an element as it is.
        return [*noisy[:2], *tamed, *self.own_variants(), *noisy[2:]]

    def own_variants(self):
        return []

    def replayed(self, run, variant):
        if (run, variant) not in self._replays:
            self._replays[run, variant] = self._replay(run, variant)
        return self._replays[run, variant]

    def _replay(self, run, variant):
        known = {}
        for step in self.steps:
            arrays = [each and known.get(each, each.arrays[run]) for each in step.inputs]
            with np.errstate(all="ignore"):
                known.update(zip(step.outputs, variant(step, arrays), strict=True))
        return [known[value] for value in self.outputs]

    def complaint(self, run, results):
        """How these outputs differ from the peer's by more than rounding explains, or None."""
        for at, (result, value) in enumerate(zip(results, self.outputs, strict=True)):
            expected = value.arrays[run]
            if (result.dtype, result.shape) != (expected.dtype, expected.shape):
                return f"output {at} is {result.dtype}{result.shape}, not {expected.dtype}{expected.shape}"
            if np.array_equal(result, expected, equal_nan=True):
                continue
            for count in range(1, len(self.variants) + 1):  # The first is usually enough, and each is slow.
                others = [self.replayed(run, variant)[at] for variant in self.variants[:count]]
                if not (wrong := _unexplained(result, expected, others, value)).any():
                    break
            else:
                found = f"{result[wrong][:3]} where the peer has {expected[wrong][:3]}"
                return f"output {at} differs in {wrong.sum()} of {wrong.size}: {found}"
        return None

    def worded(self, attrs):
        return attrs or ""

    def __str__(self):
        names = {value: f"x{at}" for at, value in enumerate(self.inputs)}

        def described(value):
            if value is None or value in names:
                return names.get(value, "_")
            array = value.arrays[0]
            return " ".join(str(array).split()) if array.size <= 4 else f"{array.dtype}{list(array.shape)}"

        lines = [f"{name}: {x.dtype}{[each.shape for each in x.arrays]}" for x, name in names.items()]
        for step in self.steps:
            names |= {value: f"t{len(names) + at}" for at, value in enumerate(step.outputs)}
            given, taken = (", ".join(map(described, side)) for side in (step.outputs, step.inputs))
            shapes = dict.fromkeys(array.shape for array in step.outputs[0].arrays)
            lines.append(f"{given} = {step.kind}({taken}) {self.worded(step.attrs)} {list(shapes)}")
        return "\n".join([*lines, f"outputs: {', '.join(map(described, self.outputs))}"])


def _forms(value):
    return [(array.shape, array.dtype) for array in value.arrays]


def is_float(array):
    return array is not None and array.dtype.kind == "f"


def _noisy(seed, sign, step, arrays):
    """Noise on the inputs stands for the error of a sum whose terms cancel."""
    if not step.rounds:
        return step.compute(arrays)
    rng = np.random.default_rng(seed + step.number)  # The two signs must meet the same noise.

    def shaken(array, floor=0.0):
        if not is_float(array):
            return array
        noise = sign * _away_from_zero(rng.random(array.shape) * 2 - 1)
        moved = array * (1 + noise * _NOISE[array.dtype.name]) + noise * floor
        return np.asarray(np.where(abs(moved) < np.finfo(np.float32).tiny, moved * 0, moved), array.dtype)

    def stepped(array):
        limits = np.iinfo(array.dtype)
        moved = array + sign * np.rint(rng.uniform(-1.49, 1.49, array.shape))  # Staying put makes ties.
        return np.asarray(np.clip(moved, limits.min, limits.max), array.dtype)

    count = 1 if step.kind in ("Pow", "Resize") else len(arrays)  # Exponents and scales are exact.
    results = step.compute([*map(shaken, arrays[:count]), *arrays[count:]])
    pairs = zip(results, step.outputs, strict=True)
    return [shaken(array, step.floor) if value.scale is None else stepped(array) for array, value in pairs]


def _away_from_zero(numbers):
    return numbers + np.copysign(0.5, numbers)


def _tamed(power, step, arrays):
    """Without overflow, so an element that changes is one that an order of operations decides."""

    def smaller(array):
        is_huge = is_float(array) and np.isfinite(array) & (abs(array) > np.float64(_HUGE))
        if not np.any(is_huge):
            return array
        squeezed = np.sign(array) * _HUGE * (np.log(abs(array)) / np.log(_HUGE)) ** power
        return np.where(is_huge, squeezed, array).astype(array.dtype)

    return step.compute(list(map(smaller, arrays)) if step.rounds else arrays)


@np.errstate(all="ignore")
def _unexplained(result, expected, others, value):
    result, expected, others = (np.asarray(each, np.float64) for each in (result, expected, others))

    def distance(array):
        same = (array == expected) | (np.isnan(array) & np.isnan(expected))
        return np.where(same, 0, np.nan_to_num(abs(array - expected), nan=np.inf, posinf=np.inf))

    spread = distance(others).max(axis=0)
    margin = _MARGIN if value.scale is None else 2
    if (usual := spread[np.isfinite(spread)]).size:  # By chance, the noise may leave one element in place.
        spread = np.maximum(spread, np.sort(usual)[(usual.size - 1) // 2])
    return distance(result) > margin * spread + np.finfo(np.float32).tiny
