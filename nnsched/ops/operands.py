"""A call's inputs by name, for operations that have too many to count."""

from dataclasses import dataclass

from nnsched.core.errors import BadDataError
from nnsched.graph.types import Extents, format_shape
from nnsched.ops.signature import Call


def names_in(inputs: str) -> list[str]:
    """The names in a signature's `inputs`, without their marks."""
    return inputs.replace("?", "").split()


@dataclass(frozen=True, slots=True)
class Operands:
    call: Call
    inputs: str
    """As in the signature."""
    prefix: str = ""
    """Goes before each name, to pick one of two like sets of inputs."""

    def find(self, name: str) -> int | None:
        """The input's position, unless the call omits it or the operation has none by that name."""
        names = names_in(self.inputs)
        position = names.index(self.prefix + name) if self.prefix + name in names else None
        return None if position is None or self.call.inputs[position] is None else position

    def position(self, name: str) -> int:
        position = self.find(name)
        if position is None:
            raise BadDataError(f"{self.prefix}{name} cannot be omitted, given the other inputs")
        return position

    def shape(self, name: str) -> Extents:
        return self.call.shape(self.position(name))

    def shaped(self, name: str, *extents: int) -> int:
        """The position of an input that must be present, and have this shape."""
        if (shape := self.shape(name)) != extents:
            raise BadDataError(
                f"{self.prefix}{name} must have shape {format_shape(extents)}, not {format_shape(shape)}"
            )
        return self.position(name)

    def shaped_if(self, wanted: bool, name: str, *extents: int) -> int | None:
        """The same for an input that must be present if `wanted`, and omitted if not."""
        if not wanted and self.find(name) is not None:
            raise BadDataError(f"{self.prefix}{name} must be omitted, given the other inputs")
        return self.shaped(name, *extents) if wanted else None

    def optional(self, name: str, *extents: int) -> int | None:
        return self.shaped_if(self.find(name) is not None, name, *extents)
