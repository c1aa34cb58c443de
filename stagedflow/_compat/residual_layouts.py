"""Keeping the residual layout of a `custom_vjp` equation consistent with its forward jaxpr, before JAX 0.12.

Those releases memoize one forward jaxpr for each pattern of perturbed inputs. But the layout of the residuals (their
tree, forwarded inputs and batch axes) is in `linear_util` stores, which hold only that of the latest trace. With
`symbolic_zeros=True` the layout depends on the pattern, and differentiating a loop traces its body for several
patterns, so a rule could read another pattern's layout. Here the stores are saved with each forward jaxpr, and restored
before each rule runs.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial

from jax._src.linear_util import Store
from jax.extend.core.primitives import custom_vjp_call_p
from jax.extend.linear_util import WrappedFun, transformation2, transformation_with_aux2

from stagedflow._compat.jaxprs import Params
from stagedflow._compat.version import JAX


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    """Stores and their values. For an equation that was staged from another, one value is that equation's snapshot."""

    entries: Sequence[tuple[Store, object]]

    def restore(self) -> None:
        for store, value in self.entries:
            store.reset()
            store.store(value)
            if isinstance(value, _Snapshot):
                value.restore()


def _get_snapshot(thunk: WrappedFun, perturbed: tuple[bool, ...]) -> _Snapshot:
    """Return the snapshot for `thunk`'s forward jaxpr for `perturbed`, tracing that jaxpr if there is none."""
    memo = inspect.getclosurevars(thunk.f).nonlocals
    closure = inspect.getclosurevars(memo["fn"]).nonlocals
    if "fwd" not in closure:  # dead code elimination wraps the original thunk, and shares its stores
        return _get_snapshot(closure["fwd_jaxpr_thunk"], perturbed)
    snapshots = vars(thunk.f).setdefault("stagedflow_snapshots", {})
    if perturbed not in snapshots:
        stores = [store for store in closure["fwd"].stores if store is not None]
        for store in stores:
            store.reset()
        memo["cells"].pop(perturbed, None)  # the layout of a jaxpr that was memoized without a snapshot is lost
        thunk.call_wrapped(*perturbed)
        snapshots[perturbed] = _Snapshot([(store, store.val) for store in stores])
    return snapshots[perturbed]


@transformation_with_aux2
def _record_snapshot(forward: Callable[..., object], store: Store, params: Params, *args: object) -> object:
    """`args` alternates between a primal and whether it is perturbed."""
    snapshot = _get_snapshot(params["fwd_jaxpr_thunk"], tuple(map(bool, args[1::2][params["num_consts"] :])))
    snapshot.restore()
    results = forward(*args)
    snapshot.restore()  # a recursive forward rule may have evaluated the same equation for another pattern
    store.store(snapshot)
    return results


@transformation2
def _restore_snapshot(backward: Callable[..., object], get_snapshot: Callable[[], _Snapshot], *args: object) -> object:
    get_snapshot().restore()
    return backward(*args)


def _get_bind_params(get_default: Callable[[Params], Params], params: Params) -> Params:
    bind_params = get_default(params)
    if not params["symbolic_zeros"]:
        return bind_params
    primal, forward, backward = bind_params["subfuns"]
    forward, get_snapshot = _record_snapshot(forward, params)
    return {**bind_params, "subfuns": (primal, forward, _restore_snapshot(backward, get_snapshot))}


_patched_get_bind_params = partial(_get_bind_params, custom_vjp_call_p.get_bind_params)


def track_residual_layouts() -> None:
    """Enable the snapshots for the rest of the process, because JAX's caches keep equations that we have retraced."""
    if JAX < (0, 12):
        custom_vjp_call_p.get_bind_params = _patched_get_bind_params  # type: ignore[method-assign, assignment]
