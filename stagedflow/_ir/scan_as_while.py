"""The conversion of a scan to a while loop with an explicit counter and output buffers."""

from collections.abc import Callable, Hashable, Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Aval, Size
from stagedflow._ir import values
from stagedflow._ir.counters import get_counter_type
from stagedflow._ir.lists import split_list
from stagedflow._ir.views import Scan, While, as_arrays


def scan_as_while(
    loop: Scan,
    proceed: Callable[..., Array] | None = None,
    axes: Iterable[Hashable] = (),
    *,
    allocate: Callable[[Aval, Size], Array] = values.zeros,
    trip_count: Array | None = None,
) -> While:
    """Return a while loop whose carry is a step counter, the carry of `loop`, and its stacked outputs.

    `proceed(is_in_range, *carry)` is the predicate, which varies along the `shard_map` `axes`. `allocate(row, length)`
    creates each output buffer. `trip_count` overrides the length of a scan without `xs` or outputs, and sets the
    counter's type. `loop.length` must not be 0 if there are `xs` or outputs.
    """
    counter_type = get_counter_type(loop.length) if trip_count is None else trip_count.dtype.type

    def to_counter(size: Size) -> ArrayLike:
        return counter_type(size) if isinstance(size, int) else jnp.asarray(size, counter_type)

    # These use lax, because the operators of `jnp` would add a `jit` equation each.
    def run_step(counter: Array, *state: Array) -> list[Array]:
        carry, buffers = split_list(state, len(loop.carry))
        index = lax.sub(to_counter(loop.length - 1), counter) if loop.reverse and (loop.xs or buffers) else counter
        slices = [values.get_row(xs, index) for xs in as_arrays(loop.xs)]
        carry, rows = split_list(jaxprs.run(loop.body, *as_arrays(loop.consts), *carry, *slices), len(carry))
        pairs = zip(buffers, rows, strict=True)
        buffers = [values.cast_like(values.set_row(buffer, index, row), typeof(buffer)) for buffer, row in pairs]
        return [lax.add(counter, to_counter(1)), *carry, *buffers]

    def should_continue(counter: Array, *state: Array) -> Array:
        is_in_range = lax.lt(counter, to_counter(loop.length) if trip_count is None else trip_count)
        return is_in_range if proceed is None else proceed(is_in_range, *state[: len(loop.carry)])

    buffers = [values.make_varying(allocate(row, loop.length), axes) for row in loop.ys]
    initial = [values.make_varying(to_counter(0), axes), *loop.carry, *buffers]
    return While.trace(should_continue, run_step, initial, like=loop.body)


def lower_scan(loop: Scan) -> list[Array]:
    """Evaluate `loop` as a while loop that is never unrolled and does not initialize its outputs.

    Raises `OverflowError` if `loop.length` needs a 64-bit counter and JAX's settings allow none.
    """
    if loop.length == 0:
        return [*as_arrays(loop.carry), *(values.allocate_rows(row, 0) for row in loop.ys)]
    return scan_as_while(loop, allocate=values.allocate_rows).bind()[1:]
