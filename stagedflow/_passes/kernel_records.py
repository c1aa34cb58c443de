"""Reporting a kernel that was selected."""

import contextlib

from stagedflow._compat import markers
from stagedflow._compiler.kernel import Kernel
from stagedflow._compiler.schedule import cost
from stagedflow._ir import sites
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.sites import KernelRecord, Site
from stagedflow._passes.context import KERNELS, PassContext
from stagedflow._passes.kernel_names import get_kernel_name
from stagedflow._passes.site_outcomes import collect_sites


def _create_generated_site(root: Site) -> Site:
    """JAX creates some loops, such as those of `jax.random.gamma`, only while it lowers the program."""
    return root.children.setdefault(len(root.children), Site(kind="while", description="loop that JAX generates"))


def report_kernel(
    context: PassContext, kernel: Kernel, baseline: BatchedProgram, is_partitioned: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Return the context in which to bind `kernel`, which replaces `baseline`.

    Its sites count as compiled only if the equations that are staged in the context reach the final program.
    """
    is_batched = bool(kernel.source.sizes)
    has_threads = max(kernel.code.thread_count, kernel.schedule.threads_per_tile) > 1
    schedule = kernel.summary + " on each device" * is_partitioned if is_batched or has_threads else ""
    context.report_applied(KERNELS, schedule)
    if (root := sites.current_root.get()) is None:
        return contextlib.nullcontext()
    held_sites = (*context.sites, *collect_sites(baseline.jaxpr)) or (_create_generated_site(root),)
    seconds = cost.estimate_kernel_seconds(kernel), kernel.backend.cost_model.estimate_xla_seconds(baseline)
    record = KernelRecord(held_sites, get_kernel_name(kernel), schedule, is_batched, *seconds)
    return markers.mark_staged_equations(record)
