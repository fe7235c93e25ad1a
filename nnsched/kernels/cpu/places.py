"""Where each tensor of a graph lies. Reshapes and most concatenations are arranged to move nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnsched.graph.graph import Graph
from nnsched.graph.sizes import equal, larger, less, same
from nnsched.graph.types import Extents
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.commands import JOURNAL
from nnsched.kernels.cpu.native.journal import entry_bytes
from nnsched.kernels.cpu.strided import View, view_of
from nnsched.kernels.lowering.aliasing import homes_of
from nnsched.kernels.lowering.in_place import in_place_pairs
from nnsched.kernels.lowering.layer import Layer
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.lowering.views import broadcast_strides
from nnsched.kernels.simd.records import NULL, Address
from nnsched.ops.movement import replaced
from nnsched.ops.signature import Call
from nnsched.ops.trace import SizeTensor


class Places:
    def __init__(self, assembler: Assembler, graph: Graph, given: Mapping[int, Address]) -> None:
        """`given` has the graph's inputs, and those of its outputs that its operations write."""
        self.assembler, self.graph = assembler, graph
        self.uses = graph.uses()
        self.windows: dict[int, tuple[int, int]] = {}
        """Tensors that a layer writes straight into some channels of another: that one, and the offset."""
        self.extremes: dict[int, tuple[Address, int]] = {}
        """For tensors that are rounded as a whole: where their extremes lie, and how many."""
        self.layers: list[Layer] = []
        """Those of the graph, for a look-up to find the one whose weights it shares."""
        self._addresses = dict(given)
        self._growing: dict[int, int] = {}
        self._patched: set[int] = set()
        self._homes = homes_of(graph, set(given))

    def allow_in_place(self) -> list[int]:
        """Lets a run give one array for an input and for the output that continues it.

        Gives the guards that the room, if there is any, is enough.
        """
        graph, listing = self.graph, self.assembler.listing
        listing.in_place = tuple(in_place_pairs(graph))
        for output, source, axis in listing.in_place:
            if axis is None:
                self._patched.add(graph.outputs[output])
            else:
                self._growing |= dict.fromkeys((graph.inputs[source], graph.outputs[output]), axis)
        listing.room = room = listing.algebra.symbol(0) if self._growing else 0
        lengths = (graph.tensors[index].type.extents[axis] for index, axis in self._growing.items())
        return [1 - less(0, room) * less(room, length) for length in lengths]

    def stored_shape(self, index: int) -> Extents:
        """The shape that gives a tensor's strides. One that grows in place has spare rows."""
        shape = self.graph.tensors[index].type.extents
        if (axis := self._growing.get(index)) is None:
            return shape
        return replaced(shape, axis, larger(shape[axis], self.assembler.listing.room))

    def as_stored(self, site: Site) -> Call:
        """The operation's call, with the stored shape of each input."""
        types = list(site.call.inputs)
        for at, index in enumerate(site.operation.inputs):
            if index is not None:
                types[at] = site.call.input(at).with_shape(self.stored_shape(index))
        return replace(site.call, inputs=tuple(types))

    def lies_apart(self, source: int, result: int) -> int:
        """0 in a run for which `result` is `source` grown in place, and otherwise 1."""
        return equal(self.assembler.listing.room, 0) if {source, result} <= self._growing.keys() else 1

    def journal_for(self, result: int, runs: int, run_bytes: int) -> Address:
        """Where to save the runs of bytes that a patch overwrites, if it may be made in place."""
        if result not in self._patched and result not in self._growing:
            return NULL
        self.assembler.listing.journal_bytes += runs * entry_bytes(run_bytes)
        return JOURNAL

    def __getitem__(self, index: int) -> Address:
        if index not in self._addresses:
            tensor = self.graph.tensors[index]
            if (value := tensor.value) is not None:
                self._addresses[index] = self.assembler.constant("plain", lambda: np.asarray(value), value)
            elif isinstance(tensor, SizeTensor):
                self._addresses[index] = self.assembler.numbers(
                    list(tensor.sizes.flat), tensor.type.dtype.name
                )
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
        return same(self[index], address)

    def view(self, index: int, rank: int | None = None) -> View:
        return view_of(self[index], self.graph.tensors[index].type, rank)

    def stretched(self, index: int, shape: Extents) -> View:
        """The tensor, broadcast to a shape."""
        type_ = self.graph.tensors[index].type
        return self.view(index)._replace(
            strides=broadcast_strides(type_.extents, shape, type_.dtype.itemsize)
        )


@dataclass(frozen=True)
class Rule:
    """Lowers one kind of operation, whose shapes and attributes are all known."""

    emit: Callable[[Places, Site], None]
    accepts: Callable[[Site], bool] = lambda site: True
    takes_empty: bool = False
    """Whether it is right for empty inputs too. No rule's commands run when all its outputs are empty."""
