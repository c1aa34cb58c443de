"""Recognizing the primitives of Equinox, on which Diffrax, Optimistix and Lineax build their loops.

Those loops reduce over the batch, so that all batch elements take the same steps, and mask the updates of inactive
elements. Each element gets its unbatched result, so a kernel may compute it independently. Equinox is never imported.
"""

import os
import sys
from collections.abc import Callable, Iterator

from jax import lax

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tracebacks import iterate_source_files
from stagedflow._ir import traits, walk
from stagedflow._ir.views import Scan, While, view

# The module of each primitive, where it is named with the suffix `_p`. Each is lowered as its implementation.
_PRIMITIVE_MODULES = {
    **dict.fromkeys(["unvmap_any", "unvmap_all", "unvmap_max"], "equinox._unvmap"),
    **dict.fromkeys(["nonbatchable", "nontraceable", "nondifferentiable_backward"], "equinox.internal._nontraceable"),
    **dict.fromkeys(["select_if_vmap", "maybe_set"], "equinox.internal._loop.common"),
    "vprim": "equinox.internal._primitive",
    "linear_solve": "lineax._solve",
}
_SOLVER_LIBRARIES = ("diffrax", "optimistix", "lineax")
_LOOP_FILE, _ERRORS_FILE = os.path.join("internal", "_loop", "common.py"), os.sep + "_errors.py"


def get_equinox_name(eqn: Eqn) -> str | None:
    name = eqn.primitive.name
    namespace = vars(sys.modules[_PRIMITIVE_MODULES[name]]) if _PRIMITIVE_MODULES.get(name) in sys.modules else {}
    return name if eqn.primitive in (namespace.get(f"{name}_p"), namespace.get(f"_{name}_p")) else None


def is_checkpointed_loop(function: object) -> bool:
    """Whether `function` is the one under the `custom_vjp` of Equinox's checkpointed while loop."""
    loop = getattr(sys.modules.get("equinox.internal._loop.checkpointed"), "_checkpointed_while_loop", None)
    return function is getattr(getattr(loop, "fn_wrapped", None), "fun", False)


def _walk_outside_loops(jaxpr: Jaxpr) -> Iterator[Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in () if traits.get_name(eqn) in ("while", "scan") else traits.get_subjaxprs(eqn):
            yield from _walk_outside_loops(body)


def may_be_gradient_pass(eqn: Eqn) -> bool:
    """Whether `eqn` is one of Equinox's loops, and saves or loads the checkpoints of a gradient.

    A checkpointed loop then marks the step indices of its checkpoints as `nonbatchable`. A bounded loop is a scan that
    marks its predicate so, and has `xs` or `ys` only under a gradient.
    """
    loop = view(eqn)
    if isinstance(loop, Scan):
        return bool(loop.xs or loop.ys) and any(map(_is_loop_predicate, _walk_outside_loops(loop.body)))
    if not isinstance(loop, While) or "nonbatchable" not in map(get_equinox_name, _walk_outside_loops(loop.cond)):
        return False
    marked = (inner.outvars[0] for inner in _walk_outside_loops(loop.body) if get_equinox_name(inner) == "nonbatchable")
    return any(get_array_type(var).ndim for var in marked)


def _is_loop_predicate(eqn: Eqn) -> bool:
    return get_equinox_name(eqn) == "nonbatchable" and get_array_type(eqn.outvars[0]).dtype == bool


def is_batch_reduction(eqn: Eqn) -> bool:
    return (get_equinox_name(eqn) or "").startswith("unvmap")


def _get_directories(*packages: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for name in packages for path in getattr(sys.modules.get(name), "__path__", ()))


def _is_early_exit_test(reduction: Eqn, jaxpr: Jaxpr) -> bool:
    """Whether an `unvmap` equation of `jaxpr` may be evaluated on a single batch element.

    The solver libraries and Equinox's loops use one to skip what no batch element needs. Other callers may use it as
    data, also through a wrapper such as `filter_jit`.
    """
    equinox, solvers = _get_directories("equinox"), _get_directories(*_SOLVER_LIBRARIES)
    is_equinox_use = lambda path: path.startswith(equinox) and path.endswith((_LOOP_FILE, _ERRORS_FILE))
    wrappers = _get_directories("equinox", "jaxtyping")  # jaxtyping's import hook wraps each function of a library
    caller = next(
        (path for path in iterate_source_files(reduction) if is_equinox_use(path) or not path.startswith(wrappers)), ""
    )
    if not (is_equinox_use(caller) or caller.startswith(solvers)):
        return False
    # An `error_if` that does not raise replaces the values of every batch element. In a derivative rule the traceback
    # is that of the rule's call, so it is also recognized by its `custom_jvp`.
    users = (eqn for eqn in jaxpr.eqns if any(x is reduction.outvars[0] for x in eqn.invars))
    is_error_if = caller.startswith(equinox) and caller.endswith(_ERRORS_FILE)
    if is_error_if or "custom_jvp_call" in map(traits.get_name, users):
        return any(map(get_error_callback_name, walk.walk(jaxpr)))
    return True


def get_expansion(eqn: Eqn, jaxpr: Jaxpr, is_batch_element: bool) -> Callable[..., object] | None:
    """Return a function equivalent to `eqn` of `jaxpr`, for the whole program or for one batch element."""
    name = get_equinox_name(eqn)
    if name is None or (is_batch_element and is_batch_reduction(eqn) and not _is_early_exit_test(eqn, jaxpr)):
        return None
    # Unbatched, it assumes a true predicate. But a batch element staged in lockstep may run past its last step.
    if is_batch_element and name == "select_if_vmap":
        return lax.select
    return lambda *operands: eqn.primitive.impl(*operands, **eqn.params)


def get_error_callback_name(eqn: Eqn) -> str | None:
    """Return which of the two consecutive callbacks of `error_if` this is, if any.

    The first, "raises", never returns. It takes the scalar index of a message, after a scalar predicate in newer
    versions. The second takes the results of the first, and then the same operands.
    """
    if traits.get_name(eqn) != "pure_callback":
        return None
    function = getattr(eqn.params["callback"], "callback_func", None)
    name = getattr(function, "__name__", None) if getattr(function, "__module__", None) == "equinox._errors" else None
    if name not in ("raises", "tpu_msg"):
        return None
    avals = [get_array_type(atom) for atom in eqn.invars[len(eqn.outvars) if name == "tpu_msg" else 0 :]]
    is_known = all(aval.shape == () for aval in avals) and "".join(aval.dtype.kind for aval in avals) in ("i", "bi")
    return name if is_known else None
