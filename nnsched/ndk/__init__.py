"""NNAPI's C functions, constants and structs under their own names, with no compiler needed.

Pointers are given as ctypes would take them, and each function returns what it does in C.
"""

from typing import Any

from nnsched.ndk import codes as _codes
from nnsched.ndk import entries as _entries
from nnsched.ndk import pointers as _pointers

_NAMES: dict[str, Any] = {
    "ANeuralNetworksOperandType": _pointers.OperandType,
    "ANeuralNetworksSymmPerChannelQuantParams": _pointers.SymmPerChannelQuantParams,
    **_entries.for_python(),
    **{f"ANEURALNETWORKS_{name}": code for enum in _codes.ENUMS.values() for name, code in enum.items()},
}
__all__ = sorted(_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _NAMES[name]


def __dir__() -> list[str]:
    return __all__
