"""A family of kernels, each compiled by numba-cuda when a model first needs it, and then kept."""

import hashlib
import re
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from nnsched.kernels.simd import cache as disk
from nnsched.kernels.simd.kernel import sources_of
from nnsched.kernels.simd.records import is_record, layout_of
from nnsched.kernels.simd.staging import emitting
from nnsched.kernels.simd.value import Value

ARCHITECTURE = 8, 0
"""The oldest GPUs with the matrix instructions that are used. PTX for them suits all later ones."""

_lock = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """`body(record, *variant)` emits the code. A variant holds tile sizes and types, never shapes.

    The variant's repr must say all about it, since it names the code in the cache.
    """

    body: Callable[..., None]
    record: type
    threads: int
    """In each block."""
    variant: tuple[Hashable, ...] = ()

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def formats(self) -> str:
        """For each parameter, its letter in the `struct` module."""
        fields = layout_of(self.record).fields
        return "".join("I" if field is int else "f" if field is float else "Q" for field in fields)

    def packed(self, arguments: Iterable[Any]) -> bytes:
        """Each parameter at the start of a word of 8 bytes."""
        with np.errstate(over="ignore"):
            values = [
                np.float32(each) if letter == "f" else each % 2**32 if letter == "I" else each
                for letter, each in zip(self.formats, arguments, strict=True)
            ]
        return struct.pack("=" + self.formats.replace("I", "I4x").replace("f", "f4x"), *values)


def emit(kernel: Kernel, builder: ir.IRBuilder, parameters: Iterable[ir.Value]) -> None:
    with emitting(builder):
        kernel.body(_nested(kernel.record, map(Value, parameters)), *kernel.variant)


def _nested(record: Any, values: Iterator[Value]) -> Any:
    fields = record.__annotations__.values()
    return record(*(_nested(field, values) if is_record(field) else next(values) for field in fields))


def ptx_of(kernel: Kernel) -> str:
    """It needs no GPU. The entry has the kernel's name, and a parameter for each field of its record."""
    from numba import cuda
    from numba.cuda import extending, types

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit(kernel, builder, [builder.extract_value(arguments[0], at) for at in range(len(kernel.formats))])
        return context.get_dummy_value()

    body = extending.intrinsic(lambda context, record: (types.none(record), generate))

    def entry(record: Any) -> None:
        body(record)

    scalars = {"I": types.int32, "f": types.float32, "Q": types.int64}
    record = types.Tuple([scalars[letter] for letter in kernel.formats])
    ptx: str = cuda.compile_ptx(entry, (record,), cc=ARCHITECTURE, launch_bounds=kernel.threads)[0]
    (mangled,) = re.findall(r"\.entry (\S+)\(", ptx)
    return ptx.replace(mangled, kernel.name)


def binary_of(kernel: Kernel, architecture: tuple[int, int]) -> bytes:
    """Machine code, since a driver refuses PTX from a newer toolkit than its own."""
    identity = _fingerprint(), architecture, kernel.name, kernel.threads, kernel.variant
    name = f"cuda_{kernel.name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    with _lock:
        code = disk.read(name)
        if code is None:
            disk.write(name, code := _assembled(ptx_of(kernel).encode(), architecture))
    return code


def _assembled(ptx: bytes, architecture: tuple[int, int]) -> bytes:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*architecture)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)


@cache
def _fingerprint() -> str:
    """Covers the compiler and the sources."""
    files = [Path(__file__), *sources_of(Path(__file__).parent / "native")]
    version = metadata.version("numba-cuda").encode()
    return hashlib.sha256(b"\0".join([version, *map(Path.read_bytes, files)])).hexdigest()
