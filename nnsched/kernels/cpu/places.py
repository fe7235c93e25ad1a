"""Where each tensor of a graph lies. Reshapes and most concatenations are arranged to move nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nnsched.graph.graph import Graph
from nnsched.graph.sizes import same
from nnsched.graph.types import Extents
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.strided import View, view_of
from nnsched.kernels.lowering.aliasing import homes_of
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.lowering.views import broadcast_strides
from nnsched.kernels.simd.records import Address
from nnsched.ops.tracing import SizeTensor


class Places:
    def __init__(self, assembler: Assembler, graph: Graph, given: Mapping[int, Address]) -> None:
        """`given` has the graph's inputs, and those of its outputs that its operations write."""
        self.assembler, self.graph = assembler, graph
        self.uses = graph.uses()
        self.windows: dict[int, tuple[int, int]] = {}
        """Tensors that a layer writes straight into some channels of another: that one, and the offset."""
        self.extremes: dict[int, tuple[Address, int]] = {}
        """For tensors that are rounded as a whole: where their extremes lie, and how many."""
        self._addresses = dict(given)
        self._homes = homes_of(graph, set(given))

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
