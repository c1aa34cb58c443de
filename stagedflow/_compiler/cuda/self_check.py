"""Before the first kernel runs on a real GPU, a small one is run there and compared with XLA's result."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compat import jaxprs
from stagedflow._compat.lowering import Gpu
from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._compiler.cuda import devices
from stagedflow._compiler.kernel import Backend, Kernel, create_program
from stagedflow._compiler.schedule.schedule import Grid, Layout, Schedule
from stagedflow._ir.batched_program import BatchedProgram

# Two blocks of 32 threads need two iterations, and some threads have no batch element in the second.
_BATCH_SIZE, _BLOCK_SIZE, _BLOCK_COUNT = 100, 32, 2
# The state is too large for registers, so it needs scratch memory.
_STATE_SIZE, _MAX_STEPS = 20, 4


def _advance_state(x: jax.Array, rate: jax.Array) -> jax.Array:
    return jnp.sin(x[::-1]) + rate * x / jnp.sum(x * x + 1)


def _run_element(step_count: jax.Array, x: jax.Array, rate: jax.Array) -> list[jax.Array]:
    def run_step(carry: list[jax.Array]) -> list[jax.Array]:
        return [carry[0] + 1, _advance_state(carry[1], rate)]

    return lax.while_loop(lambda carry: carry[0] < step_count, run_step, [jnp.int32(0), x])


def _create_schedules(block_count: int, is_cluster: bool) -> list[Schedule]:
    """Return that of a group of `block_count` blocks, or if that is 1, those of a thread and of a block."""
    batched = Layout(minor=(0,))
    base = Schedule(
        Grid((_BATCH_SIZE,), 0, 1), (batched, batched, Layout(), batched, batched), max_scratch_bytes=1 << 20
    )
    if block_count > 1:
        return [
            dataclasses.replace(base, threads_per_tile=_BLOCK_SIZE, blocks_per_tile=block_count, is_cluster=is_cluster)
        ]
    base = dataclasses.replace(base, max_group_count=_BLOCK_COUNT)
    return [
        dataclasses.replace(base, tiles_per_block=_BLOCK_SIZE),
        dataclasses.replace(base, threads_per_tile=_BLOCK_SIZE),
    ]


def _run_kernels(
    backend: Backend, schedules: Sequence[Schedule], step_counts: jax.Array, x: jax.Array, rate: jax.Array
) -> list[jax.Array]:
    avals = [jax.core.ShapedArray(array.shape[1:], array.dtype) for array in (step_counts, x, rate)]
    source = BatchedProgram.create_unbatched(jaxprs.trace_closed(_run_element, avals)).add_vmap(
        create_unnamed_axis(_BATCH_SIZE), [0, 0, None], [0, 0]
    )
    program, results = create_program(source.jaxpr), list[jax.Array]()
    for schedule in schedules:
        kernel = Kernel(source, program, schedule, backend)
        results += kernel.bind([step_counts, x, rate], [jax.typeof(step_counts), jax.typeof(x)])
    return results


def _run_reference(step_counts: jax.Array, x: jax.Array, rate: jax.Array) -> list[jax.Array]:
    for i in range(_MAX_STEPS):
        x = jnp.where((i < step_counts)[:, None], jax.vmap(_advance_state, (0, None))(x, rate), x)
    return [step_counts, x]


def _compare_with_xla(backend: Backend, schedules: Sequence[Schedule], device: jax.Device) -> None:
    step_counts = np.arange(_BATCH_SIZE, dtype=np.int32) % (_MAX_STEPS + 1)
    x = np.linspace(-2, 2, _BATCH_SIZE * _STATE_SIZE, dtype=np.float32).reshape(_BATCH_SIZE, _STATE_SIZE)
    args, functions = (
        jax.device_put((step_counts, x, np.float32(0.5)), device),
        (functools.partial(_run_kernels, backend, schedules), _run_reference),
    )
    actual, expected = (jax.device_get(jax.jit(f).lower(*args).compile()(*args)) for f in functions)
    if not all(np.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in zip(actual, len(schedules) * expected, strict=True)):
        raise ArithmeticError("its result differs from XLA's")


@functools.cache
def find_failure(
    create_backend: Callable[[Gpu | None], Backend],
    gpu: Gpu | None = None,
    block_count: int = 1,
    is_cluster: bool = False,
) -> str | None:
    """Return why kernels with `block_count` blocks for each tile cannot run on this process's GPUs, if they cannot."""
    if not (available := devices.list_devices()):
        return None
    device = devices.select_used_device(available)
    try:
        devices.call_in_thread(
            lambda: _compare_with_xla(create_backend(gpu), _create_schedules(block_count, is_cluster), device)
        )
    except Exception as error:
        reason = f"a trial kernel failed on {device.device_kind} ({type(error).__name__}: {error})"
        loops = "loops" if block_count == 1 else f"loops that need {block_count} thread blocks"
        warnings.warn(f"stagedflow leaves {loops} to XLA, because {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return None
