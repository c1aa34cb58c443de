"""The cost of calling a user-defined primitive, against the equivalent built-in operation.

Run with `python -m benchmarks.defined`.
"""

import functools
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

import stagedflow as sf
from examples.custom_cond import lazy_cond
from examples.custom_scan import linear_recurrence, scan_sequentially

ROUNDS = 15
CALL_COUNT = 100


def make_eager_run(call: Callable[..., object], *args: jax.Array) -> Callable[[], object]:
    return lambda: jax.block_until_ready([call(*args) for _ in range(CALL_COUNT)])


def make_traced_run(call: Callable[..., object], *args: jax.Array) -> Callable[[], object]:
    return lambda: jax.make_jaxpr(lambda *xs: [call(*xs) for _ in range(CALL_COUNT)])(*args)


def measure_microseconds(*runs: Callable[[], object]) -> list[float]:
    """Return the minimum time per call of each of `runs`, which alternate so that noise affects them equally."""
    rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(ROUNDS)]
    return [1e6 * min(times) / CALL_COUNT for times in zip(*rounds, strict=True)]


def run_cond(cond: Callable[..., jax.Array], pred: jax.Array, x: jax.Array) -> jax.Array:
    return cond(pred, lambda x: x + 1, lambda x: x * 2, x)


def main() -> None:
    x, steps = jnp.ones(3), jnp.full((8, 3), 0.5)
    programs = {
        "cond": (functools.partial(run_cond, sf.cond), functools.partial(run_cond, lazy_cond), (jnp.array(True), x)),
        "scan": (scan_sequentially, linear_recurrence, (steps, steps, x)),
    }
    print(f"JAX {jax.__version__}\n\n| Call | Built in, us | Defined, us | Ratio |\n|---|---|---|---|")
    for name, (built_in, defined, args) in programs.items():
        for mode_name, make_run in (("eager", make_eager_run), ("traced", make_traced_run)):
            built_in_time, defined_time = measure_microseconds(make_run(built_in, *args), make_run(defined, *args))
            ratio = defined_time / built_in_time
            print(f"| {name}, {mode_name} | {built_in_time:.0f} | {defined_time:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
