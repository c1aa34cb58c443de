"""Run a loop in chunks of about a tenth of a second, and update a progress bar between them."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import values, walk
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.views import Scan, While, as_arrays, view

if TYPE_CHECKING:
    from tqdm import tqdm

_CHUNK_SECONDS = 0.1
_MAX_CHUNK_STEPS = 1 << 30
_NO_BAR = 0


def import_tqdm() -> "type[tqdm]":
    from tqdm.auto import tqdm  # the `progress` extra

    return tqdm


@dataclasses.dataclass
class _ProgressBars:
    """The open bars of one compiled loop. Each run has its own, because runs can be concurrent."""

    label: str
    total: int | None
    scale: float  # the user's steps per iteration
    runs: dict[int, tuple["tqdm", float, int]] = dataclasses.field(default_factory=dict)
    run_ids: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def open(self, is_visible: Array) -> np.int32:
        if not is_visible:
            return np.int32(_NO_BAR)
        run_id = next(self.run_ids)
        self.runs[run_id] = import_tqdm()(total=self.total, desc=self.label), time.perf_counter(), 0
        return np.int32(run_id)

    def advance(self, run_id: Array, step_count: Array, predicate: Array) -> np.int32:
        """Advance the bar by `step_count`, and return the size of the next chunk."""
        key, steps = int(run_id), int(step_count)
        if key == _NO_BAR:
            return np.int32(_MAX_CHUNK_STEPS)
        bar, start_time, completed_steps = self.runs.pop(key)
        steps_per_second = steps / max(time.perf_counter() - start_time, 1e-9)
        bar.update(round((completed_steps + steps) * self.scale) - round(completed_steps * self.scale))
        if predicate:
            self.runs[key] = bar, time.perf_counter(), completed_steps + steps
        else:
            bar.close()
        return np.int32(np.clip(steps_per_second * _CHUNK_SECONDS, 1, min(16 * steps + 1, _MAX_CHUNK_STEPS)))


def _run_in_chunks(loop: While, bars: _ProgressBars) -> list[Array]:
    result_type = jax.ShapeDtypeStruct((), np.int32)
    manual_axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    run_id = io_callback(bars.open, result_type, lax.axis_index(manual_axes) == 0 if manual_axes else np.True_)
    loop = loop.with_scalar_predicate()
    zero, one = cast(Array, np.int32(0)), cast(Array, np.int32(1))

    def run_step(step_count: Array, _: Array, *carry: Array) -> list[Array]:
        next_carry = loop.step(*carry)
        return [step_count + 1, loop.proceed(*next_carry), *next_carry]

    def run_chunk(size: Array, predicate: Array, _: Array, *carry: Array) -> list[Array]:
        proceed = lambda step_count, predicate, *_: predicate & (step_count < size)
        step_count, predicate, *next_carry = While.trace(proceed, run_step, [zero, predicate, *carry]).bind()
        next_size = values.cast_like(
            io_callback(bars.advance, result_type, run_id, step_count, predicate), typeof(size)
        )
        return [next_size, predicate, predicate, *next_carry]

    # The first chunk always runs, so that the bar is closed.
    predicate = loop.proceed(*as_arrays(loop.carry))
    initial_carry = [one, predicate, jnp.ones_like(predicate), *loop.carry]
    return While.trace(lambda _, __, runs_chunk, *carry: runs_chunk, run_chunk, initial_carry).bind()[3:]


def add_progress_bar(jaxpr: Jaxpr, label: str, steps: int | None) -> Jaxpr:
    """Add a bar to the slowest loop of `jaxpr`. Passes may have changed its trip count from the user's `steps`."""
    loops = [eqn for eqn in jaxpr.eqns if isinstance(view(eqn), While) or eqn.params.get("length")]
    if not loops:
        return jaxpr
    slowest_loop = max(loops, key=get_cost_model(None).estimate_equation_seconds)

    def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        loop = view(eqn, inputs) if eqn is slowest_loop else None
        if isinstance(loop, Scan):
            total = steps or loop.length
            return _run_in_chunks(scan_as_while(loop), _ProgressBars(label, total, total / loop.length))[1:]
        return _run_in_chunks(loop, _ProgressBars(label, steps, 1)) if isinstance(loop, While) else None

    return walk.rewrite_jaxpr(jaxpr, run_equation)
