"""What bursts and bindings keep from one run to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nnsched.core.errors import require
from nnsched.graph.types import Array
from nnsched.runtime.arguments import Argument
from nnsched.runtime.destinations import Destination
from nnsched.runtime.extras import Token
from nnsched.runtime.options import Terms


@dataclass(frozen=True, slots=True)
class Carried:
    """What a run inherits."""

    state: Sequence[Array]
    defaults: Mapping[int, Array | None]
    """By position, for the inputs that may be left out; None while one has no value yet."""
    burst: Token | None = None


@dataclass(frozen=True, slots=True)
class Bound:
    """Arguments that have been checked."""

    inputs: Sequence[Argument]
    destinations: Mapping[int, Destination]
    are_plain: bool
    """Whether all are on the host, and a device could take the inputs as they are."""
    token: Token = field(default_factory=Token)

    def terms(self, given: Terms, burst: Token | None = None) -> Terms:
        require(given.out is None, "a binding has its outputs already; give out= to bind()")
        return replace(given, binding=self.token, burst=burst)
