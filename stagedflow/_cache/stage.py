"""`stage` and `stage_branches`: cached tracing of user functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from stagedflow._cache.cache import TraceResult, get_or_trace
from stagedflow._cache.parameters import references_user_objects
from stagedflow._compat.tracebacks import public
from stagedflow._staging.branches import StagedBranches, join_branches, trace_branches
from stagedflow._staging.names import require_callable
from stagedflow._staging.outputs import abstractify_tree
from stagedflow._staging.trace import Function, Staged


def _stage_cached(
    operation: str, functions_by_role: Mapping[str, Callable[..., object]], args: Sequence[object]
) -> StagedBranches:
    require_callable(operation, **functions_by_role)
    typed_args = list(map(abstractify_tree, args))
    structures, avals = [arg.structure for arg in typed_args], [aval for arg in typed_args for aval in arg.avals]

    def trace() -> TraceResult:
        traced = trace_branches(
            [Function(f, operation, role) for role, f in functions_by_role.items()], structures, avals
        )
        joined, has_user_objects = (
            join_branches(traced),
            any(references_user_objects(branch.jaxpr) for branch in traced),
        )
        return TraceResult((joined.jaxprs, joined.out_trees), joined.consts, joined.out_trees, has_user_objects)

    (jaxprs, out_trees), consts = get_or_trace(
        operation, (tuple(functions_by_role.values()), *structures), avals, trace
    )
    return StagedBranches(jaxprs, list(consts), out_trees)


@public
def stage(f: Callable[..., object], *args: object) -> Staged:
    """Trace `f(*args)`. The trace is reused while the state reachable from `f` is unchanged.

    Args:
        f: The function to trace.
        *args: Pytrees of arrays, abstract values and static leaves.

    Returns:
        The jaxpr, its captured constants and the structure of its result.

    Raises:
        TypeError: If `f` is not callable, leaks a tracer, or mutates an argument that it does not return.
    """
    staged = _stage_cached("stage", {"f": f}, args)
    return Staged(staged.jaxprs[0], staged.consts, staged.out_trees[0])


@public
def stage_branches(fs: Iterable[Callable[..., object]], *args: object) -> StagedBranches:
    """Trace each of `fs` on `args`, to jaxprs that have the same inputs. Their result types may differ.

    Args:
        fs: The functions to trace.
        *args: Pytrees of arrays, abstract values and static leaves.

    Returns:
        The jaxprs, the union of their captured constants, and the structure of each result.

    Raises:
        TypeError: If `fs` is not a sequence of callables.
        ValueError: If `fs` is empty.
    """
    if not isinstance(fs, Iterable):
        raise TypeError(f"stage_branches: fs must be a sequence of functions, but it is of type {type(fs).__name__}.")
    if not (functions_by_role := {f"fs[{i}]": f for i, f in enumerate(fs)}):
        raise ValueError("stage_branches: fs is empty. Give at least one function.")
    return _stage_cached("stage_branches", functions_by_role, args)
