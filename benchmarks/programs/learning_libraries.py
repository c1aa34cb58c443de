"""Networks, optimizers and simulated environments, in other libraries."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, draw_uniform, index_by_name, make_keys, optimize_unless_lax


def flax_gru(flow, steps=200, width=128):
    from flax import linen

    model, xs = linen.RNN(linen.GRUCell(width)), draw_normal(0, 2, steps, width)
    compute_loss = lambda parameters, xs: jnp.mean(model.apply(parameters, xs) ** 2)
    return jax.grad(optimize_unless_lax(flow, compute_loss)), (model.init(jax.random.key(0), xs), xs)


def flax_lstm(flow):
    """The gradient of a classifier of padded sentences."""
    from flax import linen

    class Classifier(linen.Module):
        @linen.compact
        def __call__(self, tokens, lengths):
            encoder = linen.RNN(linen.OptimizedLSTMCell(32), return_carry=True)
            (_, hidden), _ = encoder(linen.Embed(1000, 16)(tokens), seq_lengths=lengths)
            return linen.Dense(1)(hidden)[:, 0]

    model, batch = Classifier(), (draw_integers(0, 1000, 16, 100), 20 + draw_integers(1, 80, 16))
    compute_loss = lambda weights, batch, signs: jnp.mean(jax.nn.softplus(-signs * model.apply(weights, *batch)))
    return optimize_unless_lax(flow, jax.grad(compute_loss)), (
        model.init(jax.random.key(0), *batch),
        batch,
        jnp.sign(draw_normal(2, 16)),
    )


def optax_training(flow):
    """A small network, trained with clipping, a schedule and AdamW."""
    import optax

    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.01, 50, 500)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    compute_loss = lambda w, x, y: optax.softmax_cross_entropy_with_integer_labels(jnp.tanh(x @ w[0]) @ w[1], y).mean()

    def train(weights, batches):
        def step(state, batch):
            weights, moments = state
            value, gradient = jax.value_and_grad(compute_loss)(weights, *batch)
            updates, moments = optimizer.update(gradient, moments, weights)
            return (optax.apply_updates(weights, updates), moments), value

        (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), batches)
        return weights, losses

    x = draw_normal(0, 500, 16, 8)
    weights = draw_normal(1, 8, 32, scale=0.3), draw_normal(2, 32, 2, scale=0.2)
    return optimize_unless_lax(flow, train), (weights, (x, (x[..., 0] * x[..., 1] > 0).astype(int)))


def gymnax_rollouts(flow):
    import gymnax

    env, settings = gymnax.make("CartPole-v1")

    def rollout(hidden, out, key):
        def step(state, key):
            action_key, environment_key = jax.random.split(key)
            action = jax.random.categorical(action_key, jnp.tanh(state[0] @ hidden) @ out)
            observation, environment_state, _, done = env.step(environment_key, state[1], action, settings)[:4]
            return (observation, environment_state), done

        return jax.lax.scan(step, env.reset(key, settings), jax.random.split(key, 200))[1].sum()

    return jax.vmap(optimize_unless_lax(flow, rollout), (None, None, 0)), (
        draw_uniform(0, 4, 64) - 0.5,
        draw_uniform(1, 64, 2) / 10,
        make_keys(256),
    )


CART_POLE = """
<mujoco>
  <option timestep="0.01" iterations="4" ls_iterations="8"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0" range="-1 1" damping="0.1"/>
      <geom type="box" size="0.2 0.1 0.05" mass="1"/>
      <body>
        <joint type="hinge" axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.6" size="0.03" mass="0.2"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="10"/></actuator>
</mujoco>
"""


def mjx_rollouts(flow):
    """A cart and pole under random controls."""
    import mujoco
    from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(CART_POLE))
    start = mjx.make_data(model)

    def rollout(controls):
        def step(data, control):
            data = mjx.step(model, data.replace(ctrl=control))
            return data, data.qpos

        return jax.lax.scan(step, start, controls)[1]

    return optimize_unless_lax(flow, jax.vmap(rollout)), (draw_uniform(0, 64, 100, 1, low=-1),)


PROGRAMS = index_by_name(flax_gru, flax_lstm, optax_training, gymnax_rollouts, mjx_rollouts)
