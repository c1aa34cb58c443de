"""Fit the damping of an oscillator through an adaptive-step solver. Needs the `progress` extra."""

import jax
import jax.numpy as jnp

import stagedflow as sf

END_TIME, TOLERANCE, MAX_STEPS = 5.0, 1e-4, 10_000


def solve(damping):
    """Integrate a Van der Pol oscillator to `END_TIME` by Heun's method, with Euler's method as the error estimate."""

    def evaluate_field(y):
        return jnp.stack([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])

    def attempt_step(state):
        t, y, h = state["t"], state["y"], jnp.minimum(state["h"], END_TIME - state["t"])
        slope = evaluate_field(y)
        correction = h / 2 * (evaluate_field(y + h * slope) - slope)
        error = jax.lax.stop_gradient(jnp.abs(correction).max()) / TOLERANCE
        t, y = sf.cond(error <= 1, lambda: (t + h, y + h * slope + correction), lambda: (t, y))
        return {"t": t, "y": y, "h": h * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 5)}

    initial_state = {"t": 0.0, "y": jnp.array([2.0, 0.0]), "h": 0.01}
    return sf.while_loop(lambda state: state["t"] < END_TIME, attempt_step, initial_state, max_steps=MAX_STEPS)["y"]


def fit(observed, guess, update_count=200):
    compute_loss = lambda damping: jnp.sum((solve(damping) - observed) ** 2)
    take_gradient_step = lambda _, damping: damping - 0.05 * jax.grad(compute_loss)(damping)
    return sf.fori_loop(0, update_count, take_gradient_step, guess, progress="fitting")


def main():
    print(f"the damping is 0.5, and the fit gives {fit(solve(0.5), guess=0.2):.4f}")


if __name__ == "__main__":
    main()
