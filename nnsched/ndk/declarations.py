"""The notation in which the table declares a C function.

    Model_addOperation(Model* model, OperationType type, uint32_t count, const uint32_t inputs[count])
    Execution_create(Compilation* compilation) -> Execution* execution

Names lack the prefix ANeuralNetworks. A pointer may be null only if `?` follows it, and an array then only if
it is empty. An array and its count make one argument for Python. What follows the arrow is written through a
last pointer.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PREFIX = "ANeuralNetworks"


@dataclass(frozen=True, slots=True)
class Parameter:
    type: str
    """In C. For an array or an answer, the type of one element."""
    name: str
    count: str | None = None
    """For an array, the parameter that has its length, or nothing if the callee knows it."""
    optional: bool = False

    @property
    def base(self) -> str:
        return self.type.removeprefix("const ").removeprefix(PREFIX).rstrip("*")

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*") or self.count is not None

    @property
    def c_type(self) -> str:
        if self.count is None:
            return self.type
        return f"{self.type} const*" if self.type.endswith("*") else f"{self.type}*"


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    parameters: tuple[Parameter, ...]
    answer: Parameter | None
    implementation: Callable[..., Any]

    @property
    def frees(self) -> bool:
        """Then it returns nothing. All others return a result code."""
        return self.name.endswith("_free")

    @property
    def c_parameters(self) -> list[tuple[str, str]]:
        """The type and name of each."""
        last = [(f"{self.answer.type}*", self.answer.name)] if self.answer else []
        return [(each.c_type, each.name) for each in self.parameters] + last

    @property
    def prototype(self) -> str:
        parameters = ", ".join(f"{type_} {name}" for type_, name in self.c_parameters)
        return f"{'void' if self.frees else 'int'} {self.name}({parameters})"


def declare(declaration: str, implementation: Callable[..., Any]) -> Function:
    name, parameters, answer = re.split(r"[()]", declaration)
    return Function(
        PREFIX + name,
        tuple(_parameter(each) for each in parameters.split(", ") if each),
        _parameter(answer.removeprefix(" -> ")) if answer else None,
        implementation,
    )


def _parameter(text: str) -> Parameter:
    match = re.fullmatch(r"(.+) (\w+)(?:\[(\w*)\])?(\?)?", text)
    assert match, text
    type_, name, count, optional = match.groups()
    return Parameter(re.sub(r"\b(?=[A-Z][a-z])", PREFIX, type_), name, count, bool(optional))
