"""The linear recurrence `h[t] = a[t] * h[t - 1] + b[t]`: sequential on a CPU, and parallel on an accelerator.

Run with `python examples/custom_scan.py`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

import stagedflow as sf
from stagedflow import extend


def scan_sequentially(a: jax.Array, b: jax.Array, start: jax.Array) -> list[jax.Array]:
    def step(h: jax.Array, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = x[0] * h + x[1]
        return h, h

    return [sf.scan(step, start, (a, b))[1]]


def scan_in_parallel(a: jax.Array, b: jax.Array, start: jax.Array) -> list[jax.Array]:
    """Each step is an affine map, and composing those is associative."""
    compose = lambda first, second: (second[0] * first[0], second[0] * first[1] + second[1])
    scale, shift = sf.associative_scan(compose, (a, b))
    return [scale * start[None] + shift]


def _compute_jvp(arrays: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
    """The tangents satisfy the same recurrence, so they use the parallel lowering too."""
    (a, b, start), (da, db, dstart) = arrays, tangents
    [h] = _recurrence(a, b, start)
    previous = jnp.concatenate([start[None], h])[:-1]
    return [h], _recurrence(a, da * previous + db, dstart)


_recurrence = extend.define(
    "linear_recurrence",
    scan_sequentially,
    jvp=_compute_jvp,
    lowering=dict.fromkeys(("cuda", "rocm", "tpu"), scan_in_parallel),
)


@extend.operation
def linear_recurrence(a: jax.Array, b: jax.Array, start: jax.Array) -> jax.Array:
    """Return every `h[t]`, with `h[-1] = start`. Axis 0 of `a` and `b` is time."""
    extend.require_param("linear_recurrence", "b.shape", b.shape, b.shape == a.shape, f"a.shape, {a.shape}")
    extend.require_param("linear_recurrence", "a.ndim", a.ndim, a.ndim > 0, "at least 1")
    dtype = jnp.result_type(a, b, start)
    return _recurrence(a.astype(dtype), b.astype(dtype), jnp.broadcast_to(start.astype(dtype), a.shape[1:]))[0]


def main() -> None:
    decay, signal = jnp.full(4, 0.5), jnp.ones(4)
    print(linear_recurrence(decay, signal, jnp.zeros(())))
    for platform in ("cpu", "cuda"):
        exported = jax.export.export(jax.jit(linear_recurrence), platforms=[platform])(decay, signal, 0.0)
        print(f"{platform}: {'a loop' if 'stablehlo.while' in exported.mlir_module() else 'no loop'}")


if __name__ == "__main__":
    main()
