"""The allow-list of tensor operations, each with the rule that emits its loop IR."""

from stagedflow._compiler.codegen.emitter import Rule
from stagedflow._compiler.codegen.operations import (
    control_flow,
    dots,
    elementwise,
    indexing,
    library_calls,
    reductions,
    shapes,
)

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **shapes.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **dots.RULES,
    **library_calls.RULES,
    **control_flow.RULES,
}
