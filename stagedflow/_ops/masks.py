"""`scan(..., where=mask)`, which skips the steps where the mask is false."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Size
from stagedflow._ir.lists import split_list
from stagedflow._ir.values import cast_like
from stagedflow._ops.arguments import get_scalar_kind
from stagedflow._ops.conditionals import cond
from stagedflow._staging.arrays import is_array
from stagedflow._staging.names import describe_value
from stagedflow.extend import Scan, run
from stagedflow.extend.values import zeros


def parse_mask(where: ArrayLike | Sequence[bool]) -> Array | np.ndarray:
    mask = jnp.asarray(where) if isinstance(where, list | tuple) and all(map(get_scalar_kind, where)) else where
    if not is_array(mask) or typeof(mask).ndim != 1 or jnp.iscomplexobj(mask):
        raise TypeError(
            f"scan: where must have one flag for each step, but it is {describe_value(mask)}. "
            "Give a vector of booleans. For a batch of sequences, use `jax.vmap`."
        )
    # Convert a NumPy mask before JAX truncates it to 32 bits.
    return mask.astype(bool) if isinstance(mask, np.ndarray) else cast(Array, mask)


def require_length(mask: Array | np.ndarray, length: Size) -> None:
    if mask.shape[0] != length:
        raise ValueError(f"scan: where has {mask.shape[0]} flags, but there are {length} steps. Give one for each.")


def apply_mask(loop: Scan, mask: Array) -> Scan:
    """Guard each step with a branch. Unlike a select, it gives a skipped step no effects and no NaN gradient."""
    require_length(mask, loop.length)

    def step(carry: list[Array], x: list[Array]) -> list[list[Array]]:
        run_step = lambda: run(loop.body, *cast(Sequence[Array], loop.consts), *carry, *x[1:])
        skip_step = lambda: [*map(cast_like, carry, loop.body.out_avals), *map(zeros, loop.ys)]
        return split_list(cond(x[0], run_step, skip_step), len(carry))

    return Scan.trace(step, loop.carry, [mask, *loop.xs], loop.length, reverse=loop.reverse, unroll=loop.unroll)
