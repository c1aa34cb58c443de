"""Loops that have been slower in a kernel than in XLA. One needs Optax."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_normal, index_by_name


def mapped_matmuls(flow):
    """Each step is one dense matrix multiplication."""

    def multiply_all(lefts, rights):
        return flow.map(lambda operands: jnp.matmul(*operands), (lefts, rights))

    return multiply_all, (draw_normal(0, 256, 64, 64), draw_normal(1, 256, 64, 64))


def unbatched_matrix_iteration(flow):
    """All batch elements multiply by one large matrix, for nearly the same number of steps."""

    def iterate(weights, start, step_count):
        def step(carry):
            index, state = carry
            return index + 1, jnp.tanh(state @ weights)

        return flow.while_loop(lambda carry: carry[0] < step_count, step, (0, start))[1]

    step_counts = 18 + jnp.arange(64) % 5
    return jax.vmap(iterate, (None, 0, 0)), (
        draw_normal(0, 512, 512, scale=512**-0.5),
        draw_normal(1, 64, 512),
        step_counts,
    )


def vmapped_lstm_gradient(flow, width=64):
    """The gradients of unbatched weights are sums over the steps and the batch elements."""

    def compute_sequence_loss(weights, sequence):
        def step(carry, x):
            hidden, cell = carry
            input_gate, forget_gate, candidate, output_gate = jnp.split(hidden @ weights[0] + x @ weights[1], 4, -1)
            cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
            hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
            return (hidden, cell), hidden

        return jnp.sum(flow.scan(step, (jnp.zeros(width),) * 2, sequence)[1] ** 2)

    def compute_loss(weights, sequences):
        return jax.vmap(compute_sequence_loss, (None, 0))(weights, sequences).sum()

    weights = [draw_normal(seed, width, 4 * width, scale=width**-0.5) for seed in (0, 1)]
    return jax.grad(compute_loss), (weights, draw_normal(2, 32, 40, width))


def large_angle_cosines(flow):
    """The angles reach about 5e6, so most vectors need the Payne-Hanek reduction."""

    def sum_cosines(frequencies):
        def step(total, time):
            return total + jnp.cos(frequencies * time), None

        return flow.scan(step, jnp.zeros_like(frequencies), jnp.arange(20_000.0))[0]

    return sum_cosines, (100 * abs(draw_normal(0, 256)),)


def binary_searches(flow):
    """Each batch element reads 13 of the 8,000 numbers in its row."""

    def search(row, target):
        def step(interval):
            start, stop = interval
            middle = (start + stop) // 2
            is_in_upper_half = row[middle] < target
            return jnp.where(is_in_upper_half, middle + 1, start), jnp.where(is_in_upper_half, stop, middle)

        return flow.while_loop(lambda interval: interval[0] < interval[1], step, (0, len(row)))[0]

    return jax.vmap(search), (jnp.sort(draw_normal(0, 128, 8000)), draw_normal(1, 128))


def batched_buffer_updates(flow):
    """The outer scan stays in XLA because of its FFT, and passes 4 MB to an inner loop that updates little of it."""

    def fill_prefix(buffer, increment):
        return flow.fori_loop(0, 100, lambda i, buffer: buffer.at[i].set(buffer[i - 1] + increment), buffer)

    def update_buffers(buffers, signals):
        def step(buffers, signal):
            return jax.vmap(fill_prefix)(buffers, jnp.fft.fft(signal).real), None

        return flow.scan(step, buffers, signals)[0]

    return update_buffers, (draw_normal(0, 64, 2**14), draw_normal(1, 100, 64))


def online_sgd(flow):
    """One gradient step for each sample. The gradient is a transposed outer product."""

    def compute_loss(weights, sample):
        return jnp.tanh(sample @ weights).sum()

    def step(weights, sample):
        return weights - 1e-4 * jax.grad(compute_loss)(weights, sample), None

    def train(weights, samples):
        return flow.scan(step, weights, samples)[0]

    return train, (draw_normal(0, 128, 128, scale=0.06), draw_normal(1, 1000, 128))


def adam_training(flow, width=128, batch_size=8):
    """Minibatch training of a three-layer network."""
    import optax

    optimizer = optax.adam(1e-3)

    def compute_loss(weights, inputs, targets):
        hidden = jnp.tanh(jnp.tanh(inputs @ weights[0]) @ weights[1])
        return jnp.mean((hidden @ weights[2] - targets) ** 2)

    def step(carry, batch):
        weights, moments = carry
        loss, gradients = jax.value_and_grad(compute_loss)(weights, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    def train(weights, batches):
        return flow.scan(step, (weights, optimizer.init(weights)), batches)[1]

    weights = (
        draw_normal(0, 16, width, scale=0.2),
        draw_normal(1, width, width, scale=0.08),
        draw_normal(2, width, scale=0.1),
    )
    return train, (weights, (draw_normal(3, 300, batch_size, 16), draw_normal(4, 300, batch_size)))


def cheap_stacked_outputs(flow):
    """A vmapped scan that does little but write 16 MB."""

    def accumulate(row):
        return flow.scan(lambda total, _: (0.9 * total + 1, total), row, length=256)[1]

    return jax.vmap(accumulate), (draw_normal(0, 1024, 16),)


def time_major_scan(flow):
    """The batch is axis 1 of the inputs and outputs, where lax's loop has it too."""

    def smooth(rows):
        return flow.scan(lambda mean, row: (0.9 * mean + row, mean), rows[0], rows)[1]

    return jax.vmap(smooth, 1, 1), (draw_normal(0, 256, 512, 4),)


def cheap_complex_steps(flow):
    """A kernel copies a complex array into its components."""

    def rotate(phases):
        factors = jnp.exp(1j * phases)
        return flow.fori_loop(0, 8, lambda _, z: z * factors + 1, factors)

    return rotate, (draw_normal(0, 50_000),)


def half_unbatched_work(flow):
    """Each tile would repeat the unbatched half of the work."""

    def iterate(field, x):
        def step(_, carry):
            field = jnp.tanh(carry[0] + jnp.roll(carry[0], 1))
            return field, jnp.tanh(carry[1] + field[0])

        return flow.fori_loop(0, 200, step, (field, x))[1]

    return jax.vmap(iterate, (None, 0)), (draw_normal(0, 4096), draw_normal(1, 4096))


PROGRAMS = index_by_name(
    mapped_matmuls,
    unbatched_matrix_iteration,
    vmapped_lstm_gradient,
    large_angle_cosines,
    binary_searches,
    batched_buffer_updates,
    online_sgd,
    adam_training,
    cheap_stacked_outputs,
    time_major_scan,
    cheap_complex_steps,
    half_unbatched_work,
)
