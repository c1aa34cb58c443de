"""Turns the kernel of each `vmap` in a loop into a map, whose axis may then be a batch axis of the whole loop."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compiler.frontend.runtime_errors import find_error_callbacks
from stagedflow._compiler.kernel import Kernel, kernel_p
from stagedflow._compiler.schedule.cost import estimate_kernel_seconds
from stagedflow._compiler.tensor.operations import FIXED_ORDER
from stagedflow._ir import walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.lists import filter_list, merge_lists
from stagedflow._ir.views import Scan, view
from stagedflow._passes.batch_axes.tile_sizes import iterate_operations


def _can_become_map(kernel: Kernel) -> bool:
    """An unbatched result would couple the batch, and a pass of a gradient must keep its rounding."""
    source, is_reproducible = kernel.source, any(FIXED_ORDER in op.attributes for op in kernel.program.walk())
    has_batched_results = all(None not in axes for axes in source.results)
    return has_batched_results and not (is_reproducible or find_error_callbacks(source.jaxpr))


def has_only_mappable_kernels(body: Jaxpr) -> bool:
    kernels = [eqn.params["kernel"] for eqn in walk.walk(body) if eqn.primitive is kernel_p]
    return bool(kernels) and all(map(_can_become_map, kernels))


def estimate_nested_seconds(jaxpr: Jaxpr) -> float:
    operations = iterate_operations(jaxpr.eqns)
    return sum(n * estimate_kernel_seconds(eqn.params["kernel"]) for eqn, n in operations if eqn.primitive is kernel_p)


def _run_as_map(program: BatchedProgram, level: int, *args: Array) -> list[Array]:
    if level == len(program.sizes):
        return jaxprs.run(program.jaxpr, *args)
    axes = [batch_axes[level] for batch_axes in program.operands]
    is_mapped = [axis is not None for axis in axes]
    xs = [jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True) if axis is not None]
    unmapped = filter_list(args, is_mapped, False)

    def step(_: Sequence[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        return [], _run_as_map(program, level + 1, *merge_lists(is_mapped, rows, unmapped))

    ys = Scan.trace(step, [], xs, program.sizes[level]).bind()
    return [jnp.moveaxis(y, 0, batch_axes[level] or 0) for y, batch_axes in zip(ys, program.results, strict=True)]


def _run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
    if eqn.primitive is kernel_p:
        return _run_as_map(eqn.params["kernel"].source, 0, *inputs)
    return None if (operation := view(eqn, inputs)) is None else operation.map_bodies(run_with_maps).bind()


def run_with_maps(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate `jaxpr`, with a scan that has no carry for each `vmap` of each kernel."""
    return walk.evaluate(jaxpr, args, _run_equation)
