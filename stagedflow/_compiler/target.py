"""What the shared parts of the compiler know about a processor."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TargetDescription:
    # 4 where there are no SIMD vectors.
    vector_bytes: int
    register_count: int
    # CPU cores, or GPU multiprocessors.
    core_count: int
    # XLA has a CPU flush subnormal numbers to zero, but not a GPU.
    has_subnormals: bool
    # The capacity of each level of data cache.
    cache_bytes: tuple[int, ...] = ()
    # Those of "gather" and "scatter" for which the processor has a fast instruction.
    indexed_opcodes: tuple[str, ...] = ()
    # The remaining fields are for processors with thread blocks.
    warp_size: int = 0
    threads_per_core: int = 1
    shared_memory_bytes: int = 0
    max_buffer_count: int | None = None
    registers_per_core: int = 0
    # Such as 75, for 7.5.
    compute_capability: int = 0
    # The most blocks that can wait for each other: in a cluster, and in a cooperative launch.
    max_cluster_size: int = 1
    max_grid_size: int = 1

    @property
    def has_tensor_cores(self) -> bool:
        """Whether they multiply TF32."""
        return self.compute_capability >= 80

    def count_thread_registers(self, threads_per_core: int) -> int:
        return min(self.register_count, self.registers_per_core // threads_per_core)

    @property
    def has_thread_blocks(self) -> bool:
        return self.warp_size > 0
