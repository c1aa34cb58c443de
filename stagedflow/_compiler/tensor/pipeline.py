"""The order of the tensor passes."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from functools import partial

from stagedflow._compiler import dump
from stagedflow._compiler.tensor.barriers import remove_barriers
from stagedflow._compiler.tensor.complex_legalization import legalize_complex
from stagedflow._compiler.tensor.constant_powers import expand_constant_powers
from stagedflow._compiler.tensor.fusion import plan_fusion
from stagedflow._compiler.tensor.ir import Block, Op, Value, rewrite_ops
from stagedflow._compiler.tensor.layout_assignment import assign_layouts
from stagedflow._compiler.tensor.operations import FIXED_ORDER
from stagedflow._compiler.tensor.ordering import schedule_reads_first
from stagedflow._compiler.tensor.outer_products import expand_outer_products
from stagedflow._compiler.tensor.printer import format_program
from stagedflow._compiler.tensor.reciprocals import rewrite_literal_divisions
from stagedflow._compiler.tensor.scatter_fusion import fuse_scatter_additions
from stagedflow._compiler.tensor.short_axes import should_split_short_axes, split_short_axes
from stagedflow._compiler.tensor.stencils import split_stencils
from stagedflow._compiler.tensor.transpose_folding import fold_transposes
from stagedflow._compiler.tensor.verifier import verify_program

Passes = Mapping[str, Callable[[Block], Block]]


def _fix_summation_order(program: Block) -> Block:
    def mark(op: Op) -> list[Op]:
        is_sum = op.name in ("reduce", "dot_general")
        return [dataclasses.replace(op, attributes={**op.attributes, FIXED_ORDER: ()}) if is_sum else op]

    return rewrite_ops(program, mark)


_CANONICALIZATION: Passes = {
    # It may change the sign of a zero, so it runs while the barriers are still there.
    "fuse_scatter_additions": fuse_scatter_additions,
    "remove_barriers": remove_barriers,
    "fold_transposes": fold_transposes,
    "expand_outer_products": expand_outer_products,
    "split_stencils": split_stencils,
    "schedule_reads_first": schedule_reads_first,
}
_DEFAULT_PASSES: Passes = {
    "legalize_complex": legalize_complex,
    "rewrite_literal_divisions": rewrite_literal_divisions,
    "expand_constant_powers": expand_constant_powers,
    **_CANONICALIZATION,
}
# A literal in one pass of a gradient may be a residual in the other, so no division or power is rewritten.
_REPRODUCIBLE_PASSES: Passes = {
    "legalize_complex": legalize_complex,
    **_CANONICALIZATION,
    "fix_summation_order": _fix_summation_order,
}


def _run_passes(program: Block, passes: Passes) -> Block:
    for name, run_pass in passes.items():
        program = run_pass(program)
        dump.write_stage(f"{name}.tensor", partial(format_program, program))
        if dump.should_verify():
            verify_program(program)
    return program


def canonicalize_program(program: Block, is_reproducible: bool, is_for_gpu: bool) -> Block:
    """Run the passes that do not depend on a schedule. If `is_reproducible`, every schedule gives the same bits."""
    dump.write_stage("import.tensor", partial(format_program, program))
    passes = _REPRODUCIBLE_PASSES if is_reproducible else _DEFAULT_PASSES
    # A thread group would run the regions of a stencil one after another, each with few of its threads.
    return _run_passes(program, {name: f for name, f in passes.items() if not (is_for_gpu and f is split_stencils)})


def create_split_variant(program: Block) -> Block | None:
    """Return `program` with its short last axes split, if that may be faster. It changes the order of sums."""
    if not should_split_short_axes(program) or any(FIXED_ORDER in op.attributes for op in program.walk()):
        return None
    return _run_passes(program, {"split_short_axes": split_short_axes})


def specialize_program(program: Block, varying: Container[Value], vector_bytes: int, register_count: int) -> Block:
    """Run the passes that depend on the schedule. The SIMD lanes of `varying` values hold batch elements."""
    is_vectorized = lambda value: vector_bytes > 4 and value not in varying
    passes: Passes = {
        "assign_layouts": partial(
            assign_layouts, varying=varying, vector_bytes=vector_bytes, register_count=register_count
        ),
        "plan_fusion": partial(plan_fusion, is_vectorized=is_vectorized),
    }
    return _run_passes(program, passes)
