"""Reversing a loop from a fixed number of checkpoints.

With `s` slots and each step repeated `t` times, `C(s + t, s)` steps can be reversed, and the checkpoints that do it
are binomially spaced (Griewank and Walther, "Algorithm 799: revolve", 2000). A loop of unknown length runs in epochs:
epoch `t` saves the checkpoints that are optimal for `t` repeats, all of which lie past the end of the previous epoch.
It fills the slots from the opposite end, so that it first overwrites the latest old checkpoints, which cost least.

A loop that is known to have a slot for every step needs no schedule, and compiles faster without one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Aval
from stagedflow._ir import array_sizes, values
from stagedflow._ir.lists import filter_list
from stagedflow._ir.options import Options
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import While, as_arrays

State = list[Array]
Count = Array | np.int32
RecomputeStep = Callable[[Array, State], State]  # (i, state) -> the next state
ReverseStep = Callable[[Array, State, State], State]  # (i, state, cotangents) -> the cotangents before step i
_Carry = tuple[Any, ...]  # a different tuple of pytrees for each loop
_ZERO, _ONE = np.int32(0), np.int32(1)

# A kernel touches only the checkpoints that it uses, but XLA zero-fills them all on every call.
DEFAULT_BUDGET_BYTES, MAX_SLOTS = 4 << 20, 4096
# A large state gets `PREFERRED_SLOTS`, unless they would exceed `MAX_BUDGET_BYTES` or the loop is short.
PREFERRED_SLOTS, MAX_BUDGET_BYTES, MIN_SLOTS = 32, 64 << 20, 12
# The limits for each batch element of a kernel, whose tile should stay in a cache.
KERNEL_BUDGET_BYTES, MAX_KERNEL_SLOTS = 4 << 10, 256


def select_slot_count(state: Sequence[Array], options: Options) -> int:
    state_bytes, max_steps = max(1, sum(array_sizes.count_bytes(typeof(x)) for x in state)), options.max_steps
    # With this many slots, no step is computed more than twice.
    sufficient_slots = PREFERRED_SLOTS if max_steps is None else math.isqrt(2 * max_steps) + 1
    slot_count = options.checkpoints or max(
        min(DEFAULT_BUDGET_BYTES // state_bytes, MAX_SLOTS),
        min(PREFERRED_SLOTS, sufficient_slots, max(MAX_BUDGET_BYTES // state_bytes, MIN_SLOTS)),
    )
    return slot_count if max_steps is None else max(1, min(slot_count, max_steps))


def select_kernel_slot_count(state: Sequence[Aval]) -> int:
    return min(
        max(KERNEL_BUDGET_BYTES // max(1, sum(map(array_sizes.count_bytes, state))), MIN_SLOTS), MAX_KERNEL_SLOTS
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CheckpointStack:
    """Checkpoints `0..top`, and below all but the first, `stale_count` of the previous epoch. All zeros is empty."""

    states: State
    step_indices: Array
    top: Count
    stale_count: Count
    is_flipped: Array | np.bool_

    @classmethod
    def create_empty(cls, state: Sequence[Array], options: Options) -> CheckpointStack:
        slot_count = select_slot_count(state, options)
        buffers = [values.allocate_rows(typeof(x), slot_count) for x in state]
        return cls(buffers, jnp.zeros(slot_count, np.int32), _ZERO, _ZERO, np.False_)

    @property
    def slot_count(self) -> int:
        return len(self.step_indices)

    @property
    def _top_slot(self) -> Array:
        return lax.select(self.is_flipped & (self.top > 0), self.slot_count - self.top, self.top)

    def holds_every_step(self, options: Options) -> bool:
        return options.max_steps is not None and self.slot_count >= options.max_steps

    def with_top(self, top: Count) -> CheckpointStack:
        return dataclasses.replace(self, top=top)

    def push(self, state: State, step_index: Array) -> CheckpointStack:
        top = self.top + 1
        slot = self.with_top(top)._top_slot
        states = _store_state(self.states, slot, state)
        stale_count = lax.min(self.stale_count, self.slot_count - 1 - top)
        step_indices = values.set_row(self.step_indices, slot, step_index)
        return CheckpointStack(states, step_indices, top, stale_count, self.is_flipped)

    def peek(self) -> tuple[State, Array]:
        state = [values.get_row(buffer, self._top_slot) for buffer in self.states]
        return state, values.get_row(self.step_indices, self._top_slot)

    def flip_if(self, condition: Array, top: Count, stale_count: Count) -> CheckpointStack:
        """If `condition`, return the stack that grows from the opposite end of the slots."""
        top, stale_count = lax.select(condition, top, self.top), lax.select(condition, stale_count, self.stale_count)
        return dataclasses.replace(self, top=top, stale_count=stale_count, is_flipped=self.is_flipped ^ condition)


def _store_state(buffers: State, slot: Array, state: State) -> State:
    return [values.set_row(buffer, slot, x) for buffer, x in zip(buffers, state, strict=True)]


def _select_state(is_initial: Array, initial: State, saved: State) -> State:
    """An empty stack lacks even the initial state, and storing it there would make XLA copy the stack."""
    return [values.cast_like(values.select(is_initial, a, b), typeof(b)) for a, b in zip(initial, saved, strict=True)]


def _run_while(condition: Callable[..., Array], step: Callable[..., _Carry], *initial: object) -> _Carry:
    return lax.while_loop(lambda carry: condition(*carry), lambda carry: step(*carry), initial)


def _run_nested_while(condition: Callable[..., Array], step: Callable[..., _Carry], *initial: object) -> _Carry:
    """A nested loop gets our rules only from a region of its own."""
    leaves = run_in_region(lambda: jax.tree.leaves(_run_while(condition, step, *initial)))
    return jax.tree.unflatten(jax.tree.structure(initial), leaves)


def _compute_checkpoint_distance(step_count: Array, slot_count: Count) -> Array:
    """Return the optimal distance to the next checkpoint, to reverse `step_count` steps with one slot occupied."""
    n, s = step_count.astype(np.float32), slot_count.astype(np.float32)

    # `capacity` is C(s + t, s), the number of steps that `t` repeats can reverse. `previous` is that for `t - 1`.
    def needs_repeat(t: Array, previous: Array, capacity: Array) -> Array:
        return (capacity < n) & (slot_count > 1)

    def add_repeat(t: Array, previous: Array, capacity: Array) -> _Carry:
        return t + 1, capacity, capacity * (s + t + 1) / (t + 1)

    t, previous, _ = _run_while(needs_repeat, add_repeat, np.float32(1), np.float32(1), s + 1)
    distance = lax.round(lax.min(previous, n - previous * s / (s + t - 1))).astype(np.int32)
    return lax.select(slot_count > 1, lax.clamp(_ONE, distance, step_count), step_count)


def run_forward(loop: While, saved_mask: Sequence[bool], options: Options) -> tuple[State, Array, CheckpointStack]:
    """Return the final carry of `loop`, its trip count, and checkpoints of the carries in `saved_mask`."""
    initial = as_arrays(loop.carry)
    empty = CheckpointStack.create_empty(filter_list(initial, saved_mask), options)

    def save_and_step(i: Array, carry: State, buffers: State) -> _Carry:
        return i + 1, loop.step(*carry), _store_state(buffers, i, filter_list(carry, saved_mask))

    if empty.holds_every_step(options):
        trip_count, carry, buffers = _run_while(
            lambda _, carry, __: loop.proceed(*carry), save_and_step, _ZERO, initial, empty.states
        )
        return carry, trip_count, dataclasses.replace(empty, states=buffers, top=lax.max(trip_count - 1, _ZERO))
    length = options.max_steps if options.is_counted else None

    def run_step(i: Array, _: Array, carry: State) -> _Carry:
        carry = loop.step(*carry)
        return i + 1, loop.proceed(*carry), carry

    def run_segment(
        i: Array, is_running: Array, carry: State, stack: CheckpointStack, repeats: Array, spacing: Array
    ) -> _Carry:
        if length is None:
            is_full = stack.top == stack.slot_count - 1
            stack = stack.flip_if(is_full, _ZERO, np.int32(stack.slot_count - 1))
            repeats, spacing = repeats + is_full.astype(np.float32), lax.select(is_full, i.astype(np.float32), spacing)
        stack = stack.push(filter_list(carry, saved_mask), i)
        free_slots = stack.slot_count - stack.top
        if length is None:
            spacing = spacing * (free_slots.astype(np.float32) + 1) / (free_slots.astype(np.float32) + repeats)
            distance = lax.round(lax.clamp(np.float32(1), spacing, np.float32(1 << 30))).astype(np.int32)
            distance += (free_slots == 1).astype(np.int32)
        else:
            distance = _compute_checkpoint_distance(length - i, free_slots)
        is_in_segment = lambda j, is_running, _: is_running & (j - i < distance)
        return *_run_nested_while(is_in_segment, run_step, i, is_running, carry), stack, repeats, spacing

    start = _ZERO, loop.proceed(*initial), initial, empty.with_top(-_ONE), *np.ones(2, np.float32)
    trip_count, _, carry, stack, _, _ = _run_while(lambda _, is_running, *rest: is_running, run_segment, *start)
    return carry, trip_count, stack.with_top(lax.max(stack.top, _ZERO))


def run_backward(
    recompute_step: RecomputeStep,
    reverse_step: ReverseStep,
    initial: State,
    trip_count: Array,
    stack: CheckpointStack,
    cotangents: State,
    options: Options,
) -> State:
    """Propagate `cotangents` through `trip_count` steps. `stack` is the result of `run_forward`, or is empty."""

    def step_and_save(i: Array, state: State, buffers: State) -> _Carry:
        state = recompute_step(i, state)
        return i + 1, state, _store_state(buffers, i + 1, state)

    def reverse_saved_step(buffers: State, i: Array, cotangents: State) -> _Carry:
        saved = [values.get_row(buffer, i) for buffer in buffers]
        state = _select_state(i == 0, initial, saved)
        return i - 1, reverse_step(i, state, cotangents)

    if stack.holds_every_step(options):
        buffers = _run_while(lambda i, *_: i < trip_count - 1, step_and_save, stack.top, initial, stack.states)[2]
        return _run_while(lambda i, _: i >= 0, partial(reverse_saved_step, buffers), trip_count - 1, cotangents)[1]

    def run_step(i: Array, state: State) -> _Carry:
        return i + 1, recompute_step(i, state)

    def reverse_last_step(end: Array, stack: CheckpointStack, cotangents: State) -> _Carry:
        def run_segment(i: Array, state: State, stack: CheckpointStack) -> _Carry:
            stack = stack.push(state, i)
            stop = lax.min(i + _compute_checkpoint_distance(end - i, stack.slot_count - stack.top), end - 1)
            return *_run_nested_while(lambda j, _: j < stop, run_step, i, state), stack

        state, step_index = stack.peek()
        state = _select_state(stack.top == 0, initial, state)
        # Pop the checkpoint. If steps remain between it and `end`, the first segment pushes it again.
        popped = stack.with_top(stack.top - 1)
        _, state, stack = _run_nested_while(lambda i, *_: i < end - 1, run_segment, step_index, state, popped)
        stack = stack.flip_if((stack.top == 0) & (stack.stale_count > 0), stack.stale_count, _ZERO)
        return end - 1, stack, reverse_step(end - 1, state, cotangents)

    return _run_while(lambda end, *_: end > 0, reverse_last_step, trip_count, stack, cotangents)[2]
