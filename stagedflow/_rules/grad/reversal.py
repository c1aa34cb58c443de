"""The forward and backward passes of a loop's gradient as primitives, so that `vmap` can resize their checkpoints."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.avals import typeof
from stagedflow._compat.effects import get_external_effects, get_used_axis_names
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.transforms import Batched
from stagedflow._ir import dataflow, values
from stagedflow._ir.batch import Batch
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.define import define
from stagedflow._ir.lists import filter_list, split_list
from stagedflow._ir.options import Options
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import While
from stagedflow._rules.grad import checkpoints
from stagedflow._rules.grad.checkpoints import CheckpointStack
from stagedflow._rules.vmap import batch_elements, recording
from stagedflow._rules.vmap.inactive_elements import fill_inactive

T = TypeVar("T")


def run_with_counter(loop: While) -> list[Array]:
    """Return the final carry, and then the trip count."""

    def run_step(*carry: Array) -> list[Array]:
        return [*loop.step(*carry[:-1]), carry[-1] + 1]

    return While.trace(
        lambda *carry: loop.proceed(*carry[:-1]), run_step, [*loop.carry, cast(Array, np.int32(0))]
    ).bind()


def _run_forward(*args: Array, cond: Jaxpr, body: Jaxpr, saved_mask: Sequence[bool], options: Options) -> list[Array]:
    """Return the final carry, the trip count, and the leaves of a `CheckpointStack` of the carries in `saved_mask`."""
    carry, trip_count, stack = checkpoints.run_forward(While.from_shared_consts(cond, body, args), saved_mask, options)
    return [*carry, trip_count, *jax.tree.leaves(stack)]


def _batch_forward(
    batch: Batch, *args: Array, cond: Jaxpr, body: Jaxpr, saved_mask: Sequence[bool], options: Options
) -> list[Array]:
    """A stack for each batch element could take unbounded memory, so the result is one unbatched, empty stack."""

    def run_element(*inputs: Array) -> list[Array]:
        return run_in_region(lambda: run_with_counter(While.from_shared_consts(cond, body, inputs)), options=options)

    state = [values.zeros(aval) for aval in filter_list(body.out_avals, saved_mask)]
    return [
        *batch.map_keeping_uniform(run_element, *args),
        *jax.tree.leaves(CheckpointStack.create_empty(state, options)),
    ]


save_checkpoints = define("save_checkpoints", _run_forward, vmap=_batch_forward)


@dataclasses.dataclass(frozen=True, eq=False)
class StepJaxprs:
    """`primal(i, *consts, *state)` is the next state. The first constant is the trip count.

    `vjp(i, *consts, *state, *cotangents)` returns the cotangents before step `i`, and then the step's contributions to
    the cotangents of the constants.
    """

    primal: Jaxpr
    vjp: Jaxpr

    def split_args(self, args: Sequence[T]) -> list[list[T]]:
        """Split `args` into the constants, the initial state, the cotangents, and the leaves of any stack."""
        state_count, input_count = len(self.primal.outvars), len(self.primal.invars)
        return split_list(args, input_count - 1 - state_count, state_count, len(self.vjp.invars) - input_count)

    def add_length_mask(self, reaches_final_state: bool = False) -> "StepJaxprs":
        """Return steps that may run past the end of the loop. They take its `length` as a new first constant.

        The state freezes at the input of the last step, so the body only gets values that it had in the forward pass.
        If it `reaches_final_state`, it freezes at the final carry, as that of a finished batch element does in lax.

        A negative `length` marks steps copied from a source element, which are recomputed but add no cotangent.
        Freezing at the source's initial state could repeat a step that holds a long loop, in every iteration.
        """

        def run_primal(i: Array, length: Array, *args: Array) -> list[Array]:
            next_state = jaxprs.run(self.primal, i, *args)
            is_active = (i if reaches_final_state else i + 1) < abs(length)
            return [values.select(is_active, *pair) for pair in zip(next_state, self.split_args(args)[1], strict=True)]

        def run_vjp(i: Array, length: Array, *args: Array) -> list[Array]:
            consts, state, cotangents, _ = self.split_args(args)
            zero_inactive = lambda xs: [values.select(i < length, x, values.zeros_like(x)) for x in xs]
            outputs = jaxprs.run(self.vjp, i, *consts, *state, *zero_inactive(cotangents))
            carry_cts, const_cts = split_list(outputs, len(cotangents))
            # The result of a collective includes the contributions of devices that are still active.
            const_cts = const_cts if get_used_axis_names(self.vjp) else zero_inactive(const_cts)
            return [*(values.select(i < length, *pair) for pair in zip(carry_cts, cotangents, strict=True)), *const_cts]

        def trace_masked(function: Callable[..., list[Array]], original: Jaxpr) -> Jaxpr:
            return jaxprs.trace_closed(function, [original.in_avals[0], *original.in_avals])

        return StepJaxprs(trace_masked(run_primal, self.primal), trace_masked(run_vjp, self.vjp))


def _run_backward(length: Array, *args: Array, steps: StepJaxprs, options: Options) -> list[Array]:
    consts, initial, cotangents, saved = steps.split_args(args)
    stack = CheckpointStack(saved[:-4], *saved[-4:]) if saved else CheckpointStack.create_empty(initial, options)

    def recompute_step(i: Array, state: list[Array]) -> list[Array]:
        return jaxprs.run(steps.primal, i, *consts, *state)

    def reverse_step(i: Array, state: list[Array], totals: list[Array]) -> list[Array]:
        output_cts, accumulators = split_list(totals, len(cotangents))
        carry_cts, const_cts = split_list(jaxprs.run(steps.vjp, i, *consts, *state, *output_cts), len(output_cts))
        return [*carry_cts, *map(jaxprs.add_cotangents, accumulators, const_cts)]

    totals = [*cotangents, *map(values.zeros, steps.vjp.out_avals[len(cotangents) :])]
    return checkpoints.run_backward(recompute_step, reverse_step, initial, length, stack, totals, options)


def _batch_in_lockstep(batch: Batch, length: Array, *args: Array, steps: StepJaxprs, options: Options) -> list[Array]:
    """All batch elements are reversed together from the maximum length, so they share one checkpoint schedule."""
    consts, initial, cotangents, _ = steps.split_args(args)
    is_ragged, (const_mask, state_mask, cotangent_mask, _) = batch.is_batched[0], steps.split_args(batch.is_batched[1:])
    batch, inputs = (
        batch.with_batched_flags([is_ragged, *const_mask, *state_mask, *cotangent_mask]),
        [*consts, *initial, *cotangents],
    )
    are_independent = batch_elements.are_independent(steps.primal) and batch_elements.are_independent(steps.vjp)
    if is_ragged and are_independent and get_external_effects(steps.vjp):  # an inactive element must have no effect
        return batch_elements.map_sequentially(
            batch, functools.partial(reverse_loop.bind, steps=steps, options=options), length, *inputs
        )
    # The state is batched as in the forward pass, because a random draw or a custom vmap rule may depend on that.
    propagate_mask = lambda mask: transforms.find_batched_outputs(steps.primal, batch.axis, [False, *const_mask, *mask])
    state_mask = [True] * len(initial) if is_ragged else dataflow.solve_fixed_point(propagate_mask, state_mask)
    carry_mask = [*state_mask, *[True] * len(cotangents)]
    carry = batch.map_to(carry_mask, lambda _, *xs: xs[len(consts) :], length, *inputs)
    initial, cotangents = split_list(carry, len(initial))
    if is_ragged:
        # An element with a trip count of zero has no valid input for the body, so it copies a source element's.
        copy_mask = [are_independent and flag for flag in (True, *const_mask, *state_mask)]
        source_length, *copies = fill_inactive(length > 0, [length, *consts, *initial], copy_mask)
        consts, initial = split_list([lax.select(length > 0, length, -source_length), *copies], 1 + len(consts))
        steps, const_mask = steps.add_length_mask(reaches_final_state=not are_independent), [True, *const_mask]

    def batch_jaxpr(jaxpr: Jaxpr, output_mask: Sequence[bool], *operands: Array) -> Jaxpr:
        step_batch = batch.with_batched_flags([False, *const_mask, *carry_mask[: len(operands)]])
        run_batched = functools.partial(step_batch.map_to, output_mask, functools.partial(jaxprs.run, jaxpr))
        return jaxprs.trace_closed(run_batched, [jaxpr.in_avals[0], *map(typeof, (*consts, *operands))])

    vjp = batch_jaxpr(steps.vjp, [True] * len(steps.vjp.outvars), *initial, *cotangents)
    steps = StepJaxprs(batch_jaxpr(steps.primal, state_mask, *initial), vjp)
    max_length = jnp.max(length, initial=0) if is_ragged else length
    return reverse_loop.bind(max_length, *consts, *initial, *cotangents, steps=steps, options=options)


def _batch_cotangents(batch: Batch, *args: Array, steps: StepJaxprs, options: Options) -> list[Array]:
    """Only the cotangents are batched, as under `jacrev`, so the saved checkpoints serve all batch elements."""
    run_backward = functools.partial(_run_backward, steps=steps, options=options)
    return batch.map(lambda *xs: run_in_region(run_backward, *xs), *args)


def _batch_backward(batch: Batch, *args: Array, steps: StepJaxprs, options: Options) -> Sequence[Array]:
    """A kernel reverses each batch element independently, with checkpoints in its tile's scratch memory."""
    consts, initial, cotangents, _ = steps.split_args(args[1:])
    has_batched_steps = any(batch.is_batched[: 1 + len(consts) + len(initial)])
    avals, stack_offset = batch.get_element_avals(args), 1 + len(consts) + len(initial) + len(cotangents)
    slot_count = options.checkpoints or checkpoints.select_kernel_slot_count(steps.primal.out_avals)
    kernel_options = options._replace(checkpoints=slot_count)

    def run_element(*inputs: Array) -> list[Array]:
        run_backward = functools.partial(_run_backward, steps=steps, options=kernel_options)
        return run_in_region(run_backward, *inputs[:stack_offset], options=kernel_options)

    def run_batched(*inputs: Array) -> Batched:
        batching_rule = _batch_in_lockstep if has_batched_steps else _batch_cotangents
        outputs = batching_rule(batch, *inputs, steps=steps, options=options)
        return outputs, [0] * len(outputs)

    dims = [0 if flag else None for flag in batch.is_batched]
    program = BatchedProgram.create_unbatched(jaxprs.trace_closed(run_element, avals))
    return recording.record_vmap(program, batch.axis, args, dims, run_batched)[0]


reverse_loop = define("reverse_loop", _run_backward, vmap=_batch_backward)


def reverse_across_devices(
    axes: Sequence[Hashable], length: Array, *args: Array, steps: StepJaxprs, options: Options
) -> list[Array]:
    """`reverse_loop`, where trip counts differ between devices but `steps.vjp` has a collective that all must enter."""
    consts, initial, cotangents, _ = steps.split_args(args)
    max_length = lax.pmax(values.make_varying(length, axes), axes)
    device = lax.axis_index(axes)
    is_source = device == lax.pmax(jnp.where(length == max_length, device, 0), axes)

    def copy_source_if_inactive(x: Array) -> Array:
        if not set(axes) <= typeof(x).mat.varying:
            return x
        source = values.apply_to_bits(lambda bits: lax.psum(jnp.where(is_source, bits, jnp.zeros_like(bits)), axes), x)
        return values.cast_like(values.select(length > 0, x, values.stop_gradient_linear(source)), typeof(x))

    inputs = [jnp.where(length > 0, length, -max_length), *map(copy_source_if_inactive, (*consts, *initial))]
    return reverse_loop.bind(max_length, *inputs, *cotangents, steps=steps.add_length_mask(), options=options)
