"""Build the function and the arguments of a generated program from its specification."""

import math
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CURSOR_MODULUS = 1_000_003


class Context(NamedTuple):
    """What an operation can read besides the state. It updates a buffer by assigning to `operands`."""

    flow: ModuleType
    operands: dict[int, jax.Array]
    step: jax.Array
    cursor: jax.Array  # a pseudorandom integer that differs between steps and between batch elements
    key: jax.Array


class Carry(NamedTuple):
    state: jax.Array
    cursor: jax.Array
    buffers: dict[int, jax.Array]
    loss: jax.Array | None


def _filter_operands(spec, operands, *kinds):
    return {index: x for index, x in operands.items() if spec.operands[index].kind in kinds}


def _get_batch_axes(spec, operands):
    return {index: 0 if spec.operands[index].is_batched else None for index in operands}


def _run_step(spec, body, flow, constants, key, step, carry, inputs):
    cursor = (carry.cursor * 1021 + 12_345) % CURSOR_MODULUS if spec.uses_cursor else carry.cursor
    context = Context(flow, constants | inputs | carry.buffers, step, cursor, key)
    state = carry.state
    for apply in body:
        state = apply(state, context)
    # The step is a contraction, and the offset keeps its fixed point away from zero.
    state = 0.4 * (state + carry.state) + 0.1
    # A loss term in each step keeps the cotangents from decaying to subnormal numbers.
    loss = None if carry.loss is None else carry.loss + jnp.mean(state * state)
    output = None if spec.output == "none" else state if spec.output == "state" else state.sum(dtype=jnp.float32)
    return Carry(state, cursor, {index: context.operands[index] for index in carry.buffers}, loss), output


def _run_loop(spec, body, flow, operands, state, cursor, key, step_count):
    constants = _filter_operands(spec, operands, "parameter", "table", "indices")
    sequences = _filter_operands(spec, operands, "sequence")
    run_step = partial(_run_step, spec, body, flow)
    if spec.batching == "axis":
        run_step = jax.vmap(run_step, (_get_batch_axes(spec, constants), 0, None, 0, 0))
    run_step = partial(run_step, constants, key)
    loss = jnp.zeros(cursor.shape, spec.dtype) if spec.is_differentiated else None
    initial = Carry(state, cursor, _filter_operands(spec, operands, "buffer"), loss)
    steps = jnp.arange(spec.step_count)

    def run_scan_step(carry, xs):
        return run_step(xs[0], carry, xs[1])

    def run_map_step(xs):
        step, state, inputs = xs
        carry, output = run_step(step, initial._replace(state=state, cursor=cursor + step), inputs)
        return carry.loss, output

    def run_indexed_step(step, carry):
        return run_step(step, carry, {index: sequence[step] for index, sequence in sequences.items()})[0]

    def run_while_step(indexed_carry):
        return indexed_carry[0] + 1, run_indexed_step(*indexed_carry)

    if spec.loop == "map":
        loss, outputs = flow.map(run_map_step, (steps, state, sequences))
        return loss, outputs
    outputs = None
    if spec.loop == "scan":
        final, outputs = flow.scan(run_scan_step, initial, (steps, sequences))
    elif spec.loop == "fori":
        final = flow.fori_loop(0, spec.step_count, run_indexed_step, initial)
    else:
        _, final = flow.while_loop(lambda indexed_carry: indexed_carry[0] < step_count, run_while_step, (0, initial))
    return final.loss, (final.state, final.buffers, outputs)


def _draw_arguments(spec, seed):
    generator = np.random.default_rng(seed)
    batch_shape = () if spec.batching == "unbatched" else (spec.batch_size,)
    # The loop runs over the leading axis, unless it is under `vmap`.
    sequence_shape = (spec.step_count, *batch_shape) if spec.batching == "axis" else (*batch_shape, spec.step_count)

    def draw_floats(shape, scale=1.0):
        values = (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(scale * math.sqrt(12))
        return jax.device_put(np.asarray(values, spec.dtype))

    def draw_integers(shape, low, high):
        return jax.device_put(generator.integers(low, high, shape, np.int32))

    def draw_operand(operand):
        leading_shape = sequence_shape if operand.kind == "sequence" else batch_shape if operand.is_batched else ()
        shape = (*leading_shape, *operand.shape)
        if operand.kind == "indices":
            return draw_integers(shape, 0, operand.scale)
        return draw_floats(shape, operand.scale)

    operands = {index: draw_operand(operand) for index, operand in enumerate(spec.operands)}
    state = draw_floats((*(sequence_shape if spec.loop == "map" else batch_shape), *spec.shape))
    keys = jax.device_put(generator.integers(0, 2**32, (*batch_shape, 2), np.uint32))
    step_count = np.int32(spec.step_count)
    if spec.loop == "uneven_while":
        # A larger exponent gives a few long loops among many short ones.
        fractions = generator.random(batch_shape) ** generator.choice([0.2, 1, 4])
        step_count = np.ceil(spec.step_count * fractions / fractions.max()).astype(np.int32)
    return operands, state, draw_integers(batch_shape, 0, CURSOR_MODULUS), keys, jax.device_put(step_count)


def build_program(spec, body, seed, flow):
    """Return the function and its arguments. `flow` is `jax.lax` or `stagedflow`."""

    def run(operands, *args):
        run_loop = partial(_run_loop, spec, body, flow)
        if spec.batching == "vmap":
            step_count_axis = 0 if spec.loop == "uneven_while" else None
            run_loop = jax.vmap(run_loop, (_get_batch_axes(spec, operands), 0, 0, 0, step_count_axis))
        return run_loop(operands, *args)

    def compute_results(*args):
        return run(*args)[1]

    def compute_gradients(operands, state, *args):
        def compute_loss(parameters, state):
            loss, results = run(operands | parameters, state, *args)
            return loss.sum(), results

        return jax.grad(compute_loss, (0, 1), has_aux=True)(_filter_operands(spec, operands, "parameter"), state)

    return compute_gradients if spec.is_differentiated else compute_results, _draw_arguments(spec, seed)
