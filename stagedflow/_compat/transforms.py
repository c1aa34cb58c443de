"""JAX's transformations of a whole jaxpr, and the analyses of its outputs that they provide."""

from collections.abc import Sequence

from jax import Array
from jax._src.core import no_axis_name
from jax._src.interpreters.ad import jvp_jaxpr, linearize_jaxpr
from jax._src.interpreters.batching import AxisData as AxisData  # JAX's description of one vmap axis
from jax._src.interpreters.batching import BatchTracer, batch_jaxpr2
from jax._src.interpreters.partial_eval import partial_eval_jaxpr_nounits_fwd
from jax._src.state.discharge import discharge_state
from jax.extend.core import mapped_aval

from stagedflow._compat.jaxprs import Aval, Jaxpr

Dims = Sequence[int | None]  # the batch axis of each array, or None if it is unbatched
Batched = tuple[Sequence[Array], Dims]


def get_batch_size(x: Array) -> int:
    """Return the product of the static sizes of the enclosing `vmap`s that `x` is a batch element of."""
    if not isinstance(x, BatchTracer) or x.batch_dim is None:
        return 1
    size = x.val.shape[x.batch_dim]
    return (size if isinstance(size, int) else 1) * get_batch_size(x.val)


def create_unnamed_axis(size: int) -> AxisData:
    return AxisData(no_axis_name, size, None, None)


def get_element_aval(axis: AxisData, aval: Aval, dim: int | None) -> Aval:
    return aval if dim is None else mapped_aval(axis.size, dim, aval)


def find_perturbed_outputs(jaxpr: Jaxpr, perturbed: Sequence[bool]) -> list[bool]:
    """Return which outputs have a derivative with respect to the `perturbed` inputs."""
    return list(linearize_jaxpr(jaxpr, tuple(perturbed), is_vjp=True)[2])


def compute_jvp_jaxpr(jaxpr: Jaxpr, perturbed: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Return the JVP of `jaxpr` for the `perturbed` inputs, and which outputs have a tangent."""
    result, has_tangent = jvp_jaxpr(jaxpr, list(perturbed), False)
    return result, list(has_tangent)


def find_unknown_outputs(jaxpr: Jaxpr, unknown: Sequence[bool]) -> list[bool]:
    """Return which outputs depend on the `unknown` inputs."""
    return list(partial_eval_jaxpr_nounits_fwd(jaxpr, list(unknown), False)[2])


def compute_batched_jaxpr(jaxpr: Jaxpr, axis: AxisData, dims: Dims) -> tuple[Jaxpr, list[int | None]]:
    result, out_dims = batch_jaxpr2(jaxpr, axis, tuple(dims))
    return result, list(out_dims)


def find_batched_outputs(jaxpr: Jaxpr, axis: AxisData, is_batched: Sequence[bool]) -> list[bool]:
    """Return which outputs are batched."""
    unsharded = AxisData(axis.name, axis.size, None, None)
    return [
        dim is not None
        for dim in compute_batched_jaxpr(jaxpr, unsharded, [0 if flag else None for flag in is_batched])[1]
    ]


def discharge_refs(jaxpr: Jaxpr, ref_mask: Sequence[bool]) -> Jaxpr:
    """Return `jaxpr` taking a value for each Ref in `ref_mask`, and returning their final values after its results."""
    return discharge_state(jaxpr, should_discharge=ref_mask)
