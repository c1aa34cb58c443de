"""The description of the CPU that this process runs on: its instruction set, cores and caches."""

import dataclasses
import functools
import os
from pathlib import Path

from llvmlite import binding as llvm

_LINUX_CACHE_DIRECTORY = Path("/sys/devices/system/cpu/cpu0/cache")
_AVX2_FEATURES = frozenset({"+avx2", "+fma", "+f16c"})
_AVX512_FEATURES = _AVX2_FEATURES | {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"}


@dataclasses.dataclass(frozen=True)
class Processor:
    """An instruction set, in LLVM's names. `features` is comma-separated."""

    triple: str
    name: str
    features: str

    @property
    def _is_arm64(self) -> bool:
        return self.triple.partition("-")[0] in ("aarch64", "arm64")

    def _has_x86_features(self, features: frozenset[str]) -> bool:
        return self.triple.startswith("x86_64-") and features.issubset(self.features.split(","))

    @property
    def supports_kernels(self) -> bool:
        """Whether the compiler can generate and load code for this architecture and operating system."""
        is_supported_system = "linux" in self.triple or "darwin" in self.triple
        return is_supported_system and (self._is_arm64 or self._has_x86_features(_AVX2_FEATURES))

    @property
    def indexed_opcodes(self) -> tuple[str, ...]:
        """AMD's gathers and scatters are microcode, and NEON has none."""
        features = [] if self.name.startswith("znver") else self.features.split(",")
        return ("gather", "scatter") if "+avx512f" in features else ("gather",) if "+avx2" in features else ()

    @property
    def vector_bytes(self) -> int:
        if self._has_x86_features(_AVX512_FEATURES):
            return 64
        return 32 if self._has_x86_features(_AVX2_FEATURES) else 16

    @property
    def vector_register_count(self) -> int:
        return 32 if self._is_arm64 or self._has_x86_features(_AVX512_FEATURES) else 16


@dataclasses.dataclass(frozen=True)
class Host:
    """The defaults apply where the operating system reports no value."""

    processor: Processor
    core_count: int = 1
    # L1 and L2 are the data caches of one core. L3 is shared between cores.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20


def read_cache_sizes(directory: Path) -> dict[str, int]:
    """Return the cache fields of `Host` that Linux's sysfs `directory` for one core describes."""
    sizes = {}
    for path in directory.glob("index*/size"):
        level, kind = (path.with_name(name).read_text().strip() for name in ("level", "type"))
        kibibytes = int(path.read_text().strip().removesuffix("K"))
        if kind != "Instruction" and level in ("1", "2", "3") and kibibytes:
            sizes[f"l{level}_bytes"] = kibibytes << 10
    return sizes


def _detect_processor() -> Processor:
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        return Processor(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    # A core's name implies extensions such as SVE, which the operating system or hypervisor may have disabled.
    return Processor(triple, "generic", "")


@functools.cache
def get_host() -> Host:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Host(_detect_processor(), core_count, **read_cache_sizes(_LINUX_CACHE_DIRECTORY))
