"""Turns a C call, whose arguments are all numbers, into a Python one, and its outcome into a result code."""

import ctypes
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnsched.core.errors import ResultCode, as_error
from nnsched.ndk import handles, pointers
from nnsched.ndk.codes import UNMEASURED
from nnsched.ndk.declarations import Function, Parameter
from nnsched.ndk.execution import ShortOutput
from nnsched.ndk.table import CONSTANTS, FUNCTIONS, HANDLES

_log = logging.getLogger("nnsched")

_SCALARS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    "ANeuralNetworksOperationType": ctypes.c_int32,
}
"""Any other type is a pointer."""
_READERS: dict[str, Callable[[int], object]] = {
    "OperandType": pointers.operand_at,
    "SymmPerChannelQuantParams": pointers.scales_at,
    "char": lambda address: os.fsdecode(ctypes.string_at(address)),
    **{name: partial(handles.find, kind) for name, kind in HANDLES.items()},
}
"""For the pointers that an implementation does not take as mere addresses."""
_BLANKS = {"int": -1, "uint64_t": UNMEASURED, **dict.fromkeys(HANDLES, 0)}
"""What a call that fails leaves as its answer. Other types are left alone."""

_Numbers = Sequence[Any]


def _entry(function: Function) -> Callable[..., int]:
    parameters, answer, frees = function.parameters, function.answer, function.frees
    names = [name for _, name in function.c_parameters]
    counts = {each.count for each in parameters}
    readers = [_reader(each, names) for each in parameters if each.name not in counts]
    required = [at for at, each in enumerate(parameters) if each.is_pointer and not each.optional]
    required += [len(parameters)] if answer else []
    write, blank = (_writer(answer), _BLANKS.get(answer.base)) if answer else (None, None)

    def call(*numbers: Any) -> int:
        if frees and not numbers[0]:
            return 0
        try:
            if write and blank is not None and numbers[-1]:
                write(numbers[-1], blank)
            for at in required:
                if not numbers[at]:
                    raise pointers.null(names[at])
            result = function.implementation(*[read(numbers) for read in readers])
            if write:
                write(numbers[-1], result)
            elif frees:
                handles.forget(numbers[0])
        except ShortOutput as short:
            assert write
            write(numbers[-1], short.answer)
            return ResultCode.OUTPUT_INSUFFICIENT_SIZE.value
        except Exception as failure:
            error = as_error(failure)
            _log.warning("%s: %s: %s", function.name, error.code.name, str(error))
            return error.code.value
        return 0

    return call


def _reader(parameter: Parameter, names: list[str]) -> Callable[[_Numbers], object]:
    at, read = names.index(parameter.name), _READERS.get(parameter.base)
    if parameter.count:
        return partial(_array, parameter, at, names.index(parameter.count))
    return lambda numbers: (read(numbers[at]) if numbers[at] else None) if read else numbers[at]


def _array(parameter: Parameter, at: int, count_at: int, numbers: _Numbers) -> tuple[object, ...]:
    pointer = ctypes.cast(numbers[at], ctypes.POINTER(_SCALARS.get(parameter.base, ctypes.c_size_t)))
    items = pointers.items_at(pointer, numbers[count_at], parameter.name)
    if parameter.base not in HANDLES:
        return items
    if not all(items):
        raise pointers.null(f"one of the {parameter.name}")
    return tuple(map(_READERS[parameter.base], items))


def _writer(answer: Parameter) -> Callable[[int, Any], None]:
    scalar, is_array = _SCALARS.get(answer.type, ctypes.c_size_t), answer.count is not None

    def write(address: int, value: Any) -> None:
        if is_array:
            (scalar * len(value)).from_address(address)[:] = value
        else:
            is_object = isinstance(value, handles.Handled)
            scalar.from_address(address).value = handles.handle_of(value) if is_object else value

    return write


ENTRIES = {function.name: _entry(function) for function in FUNCTIONS}
"""The library looks these up by name."""


def for_python() -> dict[str, Callable[..., int | None]]:
    constants = {name: partial(int, value) for name, (_, value) in CONSTANTS.items()}
    return {**constants, **{function.name: _for_python(function) for function in FUNCTIONS}}


def _for_python(function: Function) -> Callable[..., int | None]:
    scalars = [_SCALARS.get(type_) for type_, _ in function.c_parameters]

    def call(*arguments: Any) -> int | None:
        if len(arguments) != len(scalars):
            raise TypeError(f"{len(arguments)} arguments were given to {function.prototype}")
        code = ENTRIES[function.name](*map(_number, scalars, arguments))
        return None if function.frees else code

    call.__name__, call.__doc__ = function.name, function.prototype
    return call


def _number(scalar: Any, argument: Any) -> Any:
    if scalar:
        return scalar(getattr(argument, "value", argument)).value
    if isinstance(argument, str):  # ctypes would make it wide characters, and free them at once.
        raise TypeError(f"C takes bytes, not the str {argument!r}")
    return ctypes.cast(argument, ctypes.c_void_p).value or 0
