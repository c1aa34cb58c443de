"""Traversal and rewriting of the calls in a jaxpr, both JAX's and stagedflow's."""

from collections.abc import Sequence

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import inlining, traits, walk
from stagedflow._ir.views import view
from stagedflow._staging.trace import Staged


def close(staged: Staged) -> Jaxpr:
    """Embed the constants of a traced function in its jaxpr.

    Args:
        staged: The traced function.

    Returns:
        A jaxpr that takes only the arguments' arrays.
    """
    avals = staged.jaxpr.in_avals[len(staged.consts) :]
    return jaxprs.trace_closed(lambda *args: jaxprs.run(staged.jaxpr, *staged.consts, *args), avals)


def callee(eqn: Eqn) -> Jaxpr | None:
    """Return the jaxpr that a call equation evaluates.

    Regions, defined primitives, `jit`, `checkpoint`, custom derivatives and `custom_linear_solve` are calls.

    Args:
        eqn: The equation.

    Returns:
        The jaxpr from the inputs of `eqn` to its results, or None if `eqn` is not a call.
    """
    return traits.get_callee(eqn) or inlining.get_inlinable_body(eqn)


def rewrite(jaxpr: Jaxpr, rule: walk.Replacement) -> Jaxpr:
    """Apply `rule` to every equation, recursing into loops, branches and calls.

    Calls and custom derivative rules are preserved. The bodies of `shard_map` and of kernels are not visited.

    Args:
        jaxpr: The jaxpr to rewrite.
        rule: `rule(eqn, inputs)` returns the results of `eqn`, or None to keep it. It must not capture a tracer.

    Returns:
        The rewritten jaxpr, or `jaxpr` itself if `rule` replaced nothing.
    """
    is_changed = False

    def apply_recursively(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        nonlocal is_changed
        results = rule(eqn, inputs)
        if results is None and (view(eqn) or callee(eqn)):
            new_eqn = walk.map_subjaxprs(eqn, lambda body: rewrite(body, rule))
            results = None if new_eqn is eqn else jaxprs.run_eqn(new_eqn, inputs)
        is_changed |= results is not None
        return results

    rewritten = walk.rewrite_jaxpr(jaxpr, apply_recursively)
    # A defined primitive keeps its own rules only while its jaxpr is the same object.
    return rewritten if is_changed else jaxpr
