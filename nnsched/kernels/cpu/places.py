"""Where each tensor of a graph lies. Reshapes and most concatenations are arranged to move nothing."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, TensorType
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.strided import View, view_of
from nnsched.kernels.simd import target
from nnsched.kernels.simd.records import Address
from nnsched.ops.calls import call_of, is_concrete
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.signature import Call

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST")
JOINS = ("CONCATENATION", "PACK")


class Places:
    def __init__(self, assembler: Assembler, graph: Graph, given: Mapping[int, Address]) -> None:
        """`given` has the graph's inputs, and those of its outputs that its operations write."""
        self.assembler, self.graph = assembler, graph
        self.uses = Counter([*graph.outputs, *(index for each in graph.operations for index in each.reads)])
        self.windows: dict[int, tuple[int, int]] = {}
        """Tensors that a layer writes straight into some channels of another: that one, and the offset."""
        self.extremes: dict[int, tuple[Address, int]] = {}
        """For tensors that are rounded as a whole: where their extremes lie, and how many."""
        self._addresses = dict(given)
        self._homes = _homes(graph, set(given))

    def __getitem__(self, index: int) -> Address:
        if index not in self._addresses:
            tensor = self.graph.tensors[index]
            if (value := tensor.value) is not None:
                self._addresses[index] = self.assembler.constant("plain", lambda: np.asarray(value), value)
            elif index in self._homes:
                home, offset = self._homes[index]
                self._addresses[index] = self[home] + offset
            else:
                self._addresses[index] = self.assembler.buffer(tensor.type.nbytes)
        return self._addresses[index]

    def alias(self, index: int, address: Address) -> bool:
        """Lets a tensor be the bytes that are already at an address, unless it must lie elsewhere."""
        if index not in self._homes:
            self._addresses.setdefault(index, address)
        return self[index] == address

    def view(self, index: int, rank: int | None = None) -> View:
        return view_of(self[index], self.graph.tensors[index].type, rank)


def joined_axis(call: Call) -> int:
    return int(call["axis"] % len(call.output.extents))


def _homes(graph: Graph, fixed: set[int]) -> dict[int, tuple[int, int]]:
    """Tensors that are best written inside a later one: that one, and the offset."""
    homes: dict[int, tuple[int, int]] = {}
    movable = {index for operation in graph.operations for index in operation.outputs} - fixed
    for operation in reversed(graph.operations):
        result = operation.outputs[0]
        home, offset = homes.get(result, (result, 0))
        if operation.kind in JOINS:
            call = call_of(graph, operation)
            if math.prod(call.output.extents[: joined_axis(call)]) != 1:
                continue
            if any(needs_requantization(call, at) for at in range(len(call.inputs))):
                continue
        elif operation.kind not in RESHAPES or (home == result and result not in fixed):
            continue
        for index in operation.reads:
            if index in movable:
                homes.setdefault(index, (home, offset))
            offset += graph.tensors[index].type.nbytes
    return homes


@dataclass(frozen=True)
class Site:
    """One operation, as a rule sees it."""

    graph: Graph
    operation: Operation
    call: Call

    def constant(self, position: int) -> Array | None:
        index = self.input(position)
        return None if index is None else self.graph.tensors[index].value

    def input(self, position: int) -> int | None:
        return self.operation.inputs[position] if position < len(self.operation.inputs) else None

    def source(self, position: int = 0) -> int:
        """An input that is present."""
        index = self.operation.inputs[position]
        assert index is not None
        return index

    def are_constant(self, positions: Sequence[int]) -> bool:
        return all(self.input(at) is None or self.constant(at) is not None for at in positions)

    @property
    def result(self) -> int:
        return self.operation.outputs[0]


def site_of(graph: Graph, operation: Operation) -> Site:
    return Site(graph, operation, call_of(graph, operation))


@dataclass(frozen=True)
class Rule:
    """Lowers one kind of operation, whose shapes and attributes are all known."""

    emit: Callable[[Places, Site], None]
    accepts: Callable[[Site], bool] = lambda site: True


def is_workable(call: Call) -> bool:
    """Whether all is known of the call, and none of its tensors is empty."""
    types = filter(None, (*call.inputs, *call.outputs))
    return is_concrete(call) and all(type_.is_static and type_.size for type_ in types)


def is_real(type_: TensorType | None) -> bool:
    """Whether kernels can read and write the tensor as float32."""
    if type_ is None or type_.kind.is_quantized:
        return type_ is None or (type_.channels is None and 1e-30 < type_.scale < 1e30)
    return type_.dtype == np.float32 or (type_.dtype == np.float16 and target.current().has_float16)


def all_real(site: Site) -> bool:
    return all(map(is_real, (*site.call.inputs, *site.call.outputs)))
