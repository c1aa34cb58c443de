"""The back end for a lowering target."""

from stagedflow._compat.lowering import Target
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.kernel import Backend


def get_backend(target: Target) -> Backend:
    assert target.has_kernels
    return (
        CpuBackend() if target.is_cpu else CudaBackend(target.gpu, is_sharded=target.partitioned or target.in_shard_map)
    )
