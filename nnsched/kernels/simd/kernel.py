"""A family of kernels, each compiled when a model first needs it and then kept."""

import atexit
import hashlib
import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from nnsched.kernels.simd import cache as disk
from nnsched.kernels.simd import compiler, target

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
atexit.register(_lock.acquire)  # LLVM must not be torn down under a thread that is compiling.


class Call(NamedTuple):
    """One use of a kernel."""

    function: int
    record: tuple[Any, ...]


class Kernel:
    """Wraps a function that takes a variant (tile sizes and types, never shapes) and gives `run(record)`.

    The variant's repr must say all about it, since it names the code in the cache.
    """

    def __init__(self, make: Callable[..., Callable[[Any], Any]]) -> None:
        self.make = make
        self._addresses: dict[Hashable, int] = {}

    def __call__(self, record: tuple[Any, ...], *variant: Hashable) -> Call:
        return Call(self.address(type(record), *variant), record)

    def address(self, record: type, *variant: Hashable) -> int:
        key = target.current(), variant
        if key not in self._addresses:
            with _lock:
                if key not in self._addresses:
                    self._addresses[key] = self._load(record, variant)
        return self._addresses[key]

    def _load(self, record: type, variant: tuple[Hashable, ...]) -> int:
        sources = _fingerprint(Path(inspect.getfile(self.make)).parent)
        digest = hashlib.sha256(repr((sources, target.current(), variant)).encode()).hexdigest()
        symbol = f"{self.make.__name__}_{digest[:32]}"
        code = disk.read(symbol)
        if code is None:
            code = compiler.object_code(self.make(*variant), record, symbol, target.current())
            disk.write(symbol, code)
        engine = _engine()
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(symbol))


def sources_of(kernels: Path) -> list[Path]:
    """Every file that can shape the code of the kernels in a folder."""
    simd = Path(__file__).parent
    shared = (simd.parent / "lowering" / name for name in ("coding.py", "formulas.py"))
    return sorted([*simd.glob("*.py"), *shared, *kernels.glob("*.py")])


@cache
def _fingerprint(kernels: Path) -> str:
    """Covers the compilers and the sources."""
    numba = importlib.util.find_spec("numba")
    assert numba is not None
    files = [Path(str(numba.origin)).with_name("_version.py")]  # Read, because importing numba is slow.
    files += sources_of(kernels)
    return hashlib.sha256(
        b"\0".join([llvmlite.__version__.encode(), *map(Path.read_bytes, files)])
    ).hexdigest()


@cache
def _engine() -> binding.ExecutionEngine:
    machine = compiler.machine_for(target.current())
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
