"""A conditional that, under `vmap`, skips a branch that no batch element takes. Its branches may close over Refs.

Run with `python examples/custom_cond.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stagedflow import extend


def _expand_cond(pred: jax.Array, *args: jax.Array, branches: Sequence[extend.Jaxpr]) -> list[jax.Array]:
    return extend.Cond(pred, branches, args).bind()


def _batch_cond(
    batch: extend.Batch, pred: jax.Array, *args: jax.Array, branches: Sequence[extend.Jaxpr]
) -> list[jax.Array] | None:
    # An effect must not run for batch elements that take the other branch. The default rule ensures that.
    if not batch.is_batched[0] or batch.is_sharded or any(branch.effects for branch in branches):
        return None

    def make_uniform_branch(branch: extend.Jaxpr) -> Callable[[], list[jax.Array]]:
        return lambda: batch.map(lambda _, *element: extend.run(branch, *element), pred, *args)

    def run_divergent() -> list[jax.Array]:
        return batch.map(lambda *element: _expand_cond(*element, branches=branches), pred, *args)

    case_index = pred.any().astype(jnp.int32) + pred.all().astype(jnp.int32)
    return extend.Cond.trace(
        case_index, [make_uniform_branch(branches[0]), run_divergent, make_uniform_branch(branches[1])]
    ).bind()


choose = extend.define("choose", _expand_cond, vmap=_batch_cond)


@extend.operation
def lazy_cond(pred: jax.Array | bool, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if pred else if_false(*operands)`."""
    is_boolean_scalar = isinstance(pred, jax.Array) and pred.shape == () and pred.dtype == bool
    extend.require_param("lazy_cond", "pred", pred, is_boolean_scalar, "a boolean scalar")
    functions = [extend.Function(if_false, "lazy_cond", "if_false"), extend.Function(if_true, "lazy_cond", "if_true")]
    staged = extend.stage_choice(functions, *operands)
    arrays, _ = extend.split(operands)
    return staged.out_trees[0].unflatten(choose(pred, *staged.consts, *arrays, branches=staged.jaxprs))


def main() -> None:
    clip_count = jax.new_ref(0)

    def clip(x: jax.Array) -> jax.Array:
        clip_count[...] += 1
        return jnp.sign(x)

    values = [float(lazy_cond(abs(x) > 1, clip, lambda x: x, x)) for x in (0.5, 3.0, -2.0)]
    print(f"{values}, of which {clip_count[...]} were clipped")
    print(jax.vmap(lambda x: lazy_cond(x > 0, jnp.sqrt, jnp.zeros_like, x))(jnp.array([4.0, -1.0, 9.0])))


if __name__ == "__main__":
    main()
