"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """As LLVM spells them: "+avx2,-avx512f"."""
    emulate_byte_products: bool = False
    """Takes the path meant for VNNI on a processor without it, so that it can be tested anywhere."""

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    @cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def lanes(self) -> int:
        """Float32 values in a vector register."""
        return 16 if self.has("avx512bw") and self.has("avx512vl") else 8 if self.has("avx2") else 4

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.lanes < 16 else 32

    @property
    def has_masks(self) -> bool:
        """Whether part of a vector costs no more to load or store than all of it."""
        return self.lanes == 16

    @property
    def has_word_masks(self) -> bool:
        """Whether there is an instruction to load or store part of a vector of 32-bit elements."""
        return self.lanes >= 8

    @property
    def has_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith("aarch64")

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni") if self.lanes == 16 else self.has("avxvnni")

    @property
    def has_byte_products(self) -> bool:
        return self.has_vnni or self.emulate_byte_products


@cache
def current() -> Target:
    """This machine's processor, unless numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name a lesser one."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    host = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", host))


@cache
def private_cache_bytes() -> int:
    """The size of one core's second-level cache."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        return 512 * 1024
