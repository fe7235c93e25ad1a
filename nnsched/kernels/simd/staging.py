"""Marks the functions that a kernel calls. Importing this does not import numba.

A kernel's loops are ordinary numba code. What happens in registers is `staged`: a Python function
that runs at compile time on `Value`s, so that its own loops unroll and its branches vanish.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


@dataclass(frozen=True)
class _Marked:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class staged(_Marked):
    """Emits its instructions in place of each call. It takes and gives `Value`s, or tuples of them."""


class subroutine(_Marked):
    """numba code that kernels share. It is inlined."""


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)
