"""Recurrent networks, and training loops."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, make_gradient_program, make_sized_programs


def lstm(step_count, batch_size, width, flow):
    def compute_loss(weights, xs):
        def step(state, x):
            input_gate, forget_gate, candidate, output_gate = jnp.split(state[0] @ weights[0] + x @ weights[1], 4, -1)
            cell = jax.nn.sigmoid(forget_gate) * state[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
            hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
            return (hidden, cell), hidden

        return jnp.sum(flow.scan(step, (jnp.zeros((batch_size, width)),) * 2, xs)[1] ** 2)

    return compute_loss, (
        [draw_normal(seed, width, 4 * width, scale=width**-0.5) for seed in (0, 1)],
        draw_normal(2, step_count, batch_size, width),
    )


def language_model(width, flow):
    """The gradient of a recurrent model with an embedding table and a softmax."""
    vocabulary_size = 16 * width

    def compute_loss(weights, tokens):
        def step(h, pair):
            h = jnp.tanh(weights["embed"][pair[0]] + h @ weights["recurrent"])
            return h, -jax.nn.log_softmax(h @ weights["output"])[pair[1]]

        return flow.scan(step, jnp.zeros(width), (tokens[:-1], tokens[1:]))[1].mean()

    shapes = {"embed": (vocabulary_size, width), "recurrent": (width, width), "output": (width, vocabulary_size)}
    weights = {name: draw_normal(i, *shape, scale=width**-0.5) for i, (name, shape) in enumerate(shapes.items())}
    return jax.grad(compute_loss), (weights, draw_integers(3, vocabulary_size, 257))


def policy(width, flow):
    """The gradient of a pendulum's cost with respect to a neural controller."""

    def compute_cost(weights, start):
        def step(state, _):
            angle, speed = state
            hidden = jnp.tanh(weights[0] @ jnp.stack([jnp.cos(angle), jnp.sin(angle), speed]))
            torque = weights[2] @ jnp.tanh(weights[1] @ hidden)
            speed = 0.95 * speed + 0.05 * (torque - jnp.sin(angle))
            return (angle + 0.05 * speed, speed), angle**2 + torque**2

        return flow.scan(step, tuple(start), length=400)[1].mean()

    shapes = (width, 3), (width, width), (width,)
    return jax.grad(compute_cost), (
        [draw_normal(i, *shape, scale=0.5 / width**0.5) for i, shape in enumerate(shapes)],
        draw_normal(3, 2),
    )


def minibatches(feature_count, flow):
    """Logistic regression by stochastic gradient descent."""

    def train(X, y, key):
        def step(w, key):
            rows = jax.random.randint(key, (8,), 0, len(X))
            value, gradient = jax.value_and_grad(lambda w: jax.nn.softplus(-y[rows] * (X[rows] @ w)).mean())(w)
            return w - 0.01 * gradient, value

        return flow.scan(step, jnp.zeros(feature_count), jax.random.split(key, 2000))

    return train, (draw_normal(0, 1000, feature_count), jnp.sign(draw_normal(1, 1000)), jax.random.key(0))


SIZES = {
    language_model: (16, 256),
    policy: (16, 256),
    minibatches: (8, 1024),
}
PROGRAMS = {
    f"lstm gradient {batch}x{width}": make_gradient_program(partial(lstm, steps, batch, width))
    for steps, batch, width in ((200, 1, 256), (50, 4, 512), (50, 32, 256))
} | make_sized_programs(SIZES)
