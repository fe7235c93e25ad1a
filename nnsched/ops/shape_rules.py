"""Tells the shapes of a graph's tensors for any inputs, without walking the graph again for each."""

import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph
from nnsched.graph.sizes import Algebra, evaluate, identity_of
from nnsched.graph.types import TensorType
from nnsched.ops.patterns import Matcher, Sample, ShapeHistory
from nnsched.ops.tracing import Tracer

_MOST_RULES = 8


@dataclass(frozen=True)
class _Rule:
    match: Matcher
    guards: Sequence[int]
    groups: Sequence[tuple[TensorType, Sequence[int]]]
    """Each type, and the tensors that have it."""

    def types(self, sample: Sample) -> dict[int, TensorType] | None:
        if (known := self.match(sample)) is None:
            return None
        if not all(evaluate(guard, known) for guard in self.guards):
            return None
        types: dict[int, TensorType] = {}
        for type_, tensors in self.groups:
            if type_.is_static:
                type_ = type_.with_shape(tuple([evaluate(extent, known) for extent in type_.extents]))
            types.update(dict.fromkeys(tensors, type_))
        return types


class ShapeRules:
    """The types of some tensors. One whose shape depends on data has no shape."""

    def __init__(self, graph: Graph, tensors: Collection[int]) -> None:
        self._graph, self._tensors, self._history = graph, tensors, ShapeHistory(graph)
        self._rules, self._lock = deque[_Rule](maxlen=_MOST_RULES), threading.Lock()
        if example := self._history.example():
            with suppress(BadDataError):  # It is only a guess.
                self._rules.append(self._rule(example))

    def types(self, sample: Sample) -> Mapping[int, TensorType]:
        """Raises if the graph cannot take inputs of these shapes."""
        for rule in tuple(self._rules):
            if (types := rule.types(sample)) is not None:
                return types
        with self._lock:
            self._history.add(sample)
            self._rules.appendleft(rule := self._rule(sample))
        types = rule.types(sample)
        assert types is not None
        return types

    def _rule(self, sample: Sample) -> _Rule:
        tracer = Tracer(algebra := Algebra())
        pattern = self._history.pattern(sample, algebra)
        known = tracer.known_types(self._graph, tracer.inputs(self._graph, pattern, {}))
        groups: dict[object, tuple[TensorType, list[int]]] = {}
        for index in self._tensors:
            type_ = known.get(index) or self._graph.tensors[index].type.with_shape(None)
            extents = None if type_.shape is None else tuple(map(identity_of, type_.extents))
            groups.setdefault((type_.with_shape(None), extents), (type_, []))[1].append(index)
        algebra.forget()
        return _Rule(Matcher(pattern), algebra.take_guards(), list(groups.values()))
