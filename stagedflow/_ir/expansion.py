"""The entry point of every operation: stage its expansion once, then run it as a region."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import Array

from stagedflow._cache.cache import TraceResult, get_or_trace
from stagedflow._cache.parameters import references_user_objects
from stagedflow._cache.signature import get_signature
from stagedflow._compat import jaxprs
from stagedflow._compat.avals import Tracer, typeof
from stagedflow._compat.jaxprs import Value
from stagedflow._compat.runtime import is_eager
from stagedflow._ir.executables import Runner
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import bind_region, is_plain_mode
from stagedflow._staging import literals
from stagedflow._staging.trace import require_distinct_refs
from stagedflow.tree._structure import Structure

OutTree = TypeVar("OutTree", bound=Structure | None)


def call_expansion(
    name: str,
    expansion: Callable[..., tuple[Sequence[Array], OutTree]],
    statics: Sequence[object],
    arrays: Sequence[Value],
    options: Options = DEFAULTS,
    inline: bool = False,
) -> tuple[list[Array], OutTree]:
    """Call `expansion(*statics, arrays)` through the trace cache.

    It is retraced only if the types of `arrays`, or the state reachable from `statics`, have changed.

    Args:
        name: The name of the operation, for error messages.
        expansion: A top-level function that returns a list of arrays, and a `Structure` or None.
        statics: The untraced arguments of `expansion`.
        arrays: The traced arguments.
        options: The loop options of the enclosing region.
        inline: Whether to omit the region, which gives the control flow stagedflow's rules and passes.

    Returns:
        The result of `expansion`.
    """
    avals = [typeof(array) for array in arrays]
    runs_eagerly = is_eager() and not is_plain_mode() and not any(aval.is_high for aval in avals)

    def trace_expansion() -> TraceResult:
        out_tree = None
        narrowings: list[tuple[int, np.dtype, str]] = []  # (index in `arrays`, dtype, label)

        def run_flat(*tracers: Array) -> Sequence[Array]:
            nonlocal out_tree
            with literals.collect_narrowings() as collected:
                result = expansion(*statics, list(tracers))
            if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Structure | None)):
                raise TypeError(f"{name}: the expansion must return a pair (a list of arrays, a Structure or None).")
            outputs, out_tree = result
            indices = {id(tracer): i for i, tracer in enumerate(tracers)}
            narrowings.extend((indices[id(x)], dtype, label) for x, dtype, label in collected if id(x) in indices)
            return outputs

        jaxpr, consts = jaxprs.trace_flat(run_flat, avals, jaxprs.INTERNAL_DEBUG_INFO._replace(traced_for=name))
        trees: list[Structure] = [] if out_tree is None else [out_tree]
        if runs_eagerly and not any(isinstance(const, Tracer) or typeof(const).is_high for const in consts):
            signature = get_signature(jaxprs.lower_types(jaxpr))
            has_objects = signature.references_user_objects or bool(signature.arrays)
            return TraceResult((Runner(jaxpr, options=options), out_tree, narrowings), consts, trees, has_objects)
        return TraceResult((jaxpr, out_tree, narrowings), consts, trees, references_user_objects(jaxpr))

    mode, key = "eager" if runs_eagerly else "traced", (expansion, *statics, runs_eagerly and tuple(options))
    (code, out_tree, narrowings), consts = get_or_trace(mode, key, avals, trace_expansion)
    for index, dtype, label in narrowings:
        literals.require_representable(arrays[index], dtype, label)
    if any(map(jaxprs.is_ref, avals)):
        require_distinct_refs(name, consts, arrays)
    if isinstance(code, Runner):
        return code(*consts, *arrays), out_tree
    if inline:
        return jaxprs.run(code, *consts, *arrays), out_tree
    return bind_region(code, *consts, *arrays, options=options), out_tree
