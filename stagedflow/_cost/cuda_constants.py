"""The seconds for one occurrence of each term of the CUDA cost model. docs/gpu.md says where they come from."""

SECONDS: dict[str, float] = {
    "kernel_cluster_barrier": 2.5e-07,
    "kernel_cooperative_launch": 3e-05,
    "kernel_copied_elements": 4e-12,
    "kernel_cycles": 5.5e-10,
    "kernel_fresh_bytes": 0,
    "kernel_grid_barrier": 1.1e-06,
    "kernel_launch": 3e-06,
    "kernel_memory_bytes": 4e-13,
    "kernel_transposed_elements": 4e-12,
    "xla_dot_flops": 5e-15,
    "xla_flops": 4e-14,
    "xla_host_synchronization": 1e-05,
    "xla_launch": 2e-06,
    "xla_memory_bytes": 4e-13,
}
