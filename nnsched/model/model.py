"""A model: a checked graph, with its state and the shapes that it accepts."""

from dataclasses import dataclass, field

from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """Immutable, and shared freely between runtimes and threads."""

    graph: Graph = field(repr=False)
    """It has been through `checked`."""
    name: str = "model"
    state: tuple[Array, ...] = field(default=(), repr=False)
    """The initial values of the variable tensors.

    The graph's last inputs take the current values, and its last outputs give the next ones.
    """
    free_axes: tuple[frozenset[int], ...] = field(default=(), repr=False)
    """For each input, the axes along which a run may depart from the stored extent."""
    signatures: tuple[str, ...] = ()
    """The names of the entry points in the file that this model came from."""
    loop_timeout: float = field(default=DEFAULT_LOOP_TIMEOUT, repr=False)
    """Seconds for each WHILE, unless a run says otherwise. A model from a file has no such limit."""
