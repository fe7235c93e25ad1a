"""Decides which of the inputs' extents are to be symbols, from the shapes that a graph has been given."""

from collections import deque
from collections.abc import Sequence

from nnsched.graph.graph import Graph
from nnsched.graph.sizes import Algebra, Size, identity_of, number_of
from nnsched.graph.types import Shape, is_known

Sample = tuple[Shape, ...]
"""The shape of each input, or None for one that is omitted."""
Pattern = tuple[Shape, ...]
"""A sample in which some extents are symbols."""

_REMEMBERED = 16
_GUESS = 24
"""For an extent of which nothing is known. Most strides divide it."""


class ShapeHistory:
    """An axis is open if the graph says so, or once two samples differ along it."""

    def __init__(self, graph: Graph) -> None:
        self._stored = tuple(type_.shape for type_ in graph.types(graph.inputs))
        self._likely = [each for each in graph.likely_shapes if all(map(is_known, each))]
        self._met = deque[Sample](maxlen=_REMEMBERED)

    def add(self, sample: Sample) -> None:
        self._met.append(sample)

    def example(self) -> Sample | None:
        """The best sample to get ready for, other than the stored one."""
        others = [each for each in self._likely if each != self._stored]
        if others or all(map(is_known, self._stored)) or None in self._stored:
            return others[0] if others else None
        return tuple(shape and tuple(_GUESS if n is None else n for n in shape) for shape in self._stored)

    def expects_stored_shape(self, *, has_other: bool) -> bool:
        """A batch of 1 is common. But where two or more extents are open, nobody uses 1 for them all."""
        if not all(map(is_known, self._stored)):
            return False
        if not has_other or (example := self.example()) is None:
            return True
        shapes = zip(self._stored, example, strict=True)
        pairs = (pair for stored, other in shapes for pair in zip(stored or (), other or (), strict=False))
        varied = {pair for pair in pairs if pair[0] != pair[1]}
        return len(varied) < 2 or any(stored != 1 for stored, _ in varied)

    def pattern(self, sample: Sample, algebra: Algebra) -> Pattern:
        """Axes that have always varied together share a symbol. The sample gives the hints."""
        samples = [sample, self._stored, *self._likely, *self._met]
        symbols: dict[tuple[int | None, ...], int] = {}

        def extent(at: int, axis: int, rank: int) -> int | None:
            shapes = (each[at] for each in samples)
            seen = tuple(shape[axis] for shape in shapes if shape is not None and len(shape) == rank)
            assert seen[0] is not None
            if len(values := set(seen)) == 1:
                return seen[0]
            if len(values - {None}) == 1:  # To be equal once proves nothing.
                return algebra.symbol(seen[0])
            if seen not in symbols:
                symbols[seen] = algebra.symbol(seen[0])
            return symbols[seen]

        return tuple(
            shape and tuple(extent(at, axis, len(shape)) for axis in range(len(shape)))
            for at, shape in enumerate(sample)
        )


class Matcher:
    """Finds the values of a pattern's symbols. A decoder has dozens of like inputs, which cost it little."""

    def __init__(self, pattern: Pattern) -> None:
        firsts: dict[object, int] = {}
        self._like = [
            firsts.setdefault(shape and tuple(identity_of(n) for n in shape if n is not None), at)
            for at, shape in enumerate(pattern)
        ]
        self._distinct = [(at, pattern[at]) for at in firsts.values()]

    def __call__(self, sample: Sequence[Shape]) -> dict[int, int] | None:
        """The value of each symbol by its number, or None if the sample does not fit."""
        if [*map(sample.__getitem__, self._like)] != [*sample]:
            return None
        known: dict[int, int] = {}
        for at, wanted in self._distinct:
            if wanted is None or (shape := sample[at]) is None or len(wanted) != len(shape):
                if wanted is not sample[at]:
                    return None
                continue
            for extent, size in zip(wanted, shape, strict=True):
                assert size is not None
                if size != (known.setdefault(number_of(extent), size) if type(extent) is Size else extent):
                    return None
        return known
