"""The error of float32 gradients of a long adaptive ODE solve: `python -m benchmarks.gradient_accuracy`."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import stagedflow

MUS = np.linspace(1, 3.2, 221, dtype=np.float32)


def compute_loss(mu, tolerance, adjoint):
    term = diffrax.ODETerm(lambda t, y, mu: jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]))
    solution = diffrax.diffeqsolve(
        *(term, diffrax.Tsit5(), 0, 60, 0.01, jnp.array([2.0, 0.0]), mu),
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 60, 7)),
        stepsize_controller=diffrax.PIDController(tolerance, tolerance),
        adjoint=adjoint,
        max_steps=16384 if tolerance < 1e-9 else 4096,
    )
    return (solution.ys**2).sum()


def compute_gradients(mus, is_batched, tolerance=1e-5, differentiate=jax.grad, adjoint=None):
    gradient = differentiate(lambda mu: compute_loss(mu, tolerance, adjoint or diffrax.RecursiveCheckpointAdjoint()))
    return np.asarray(jax.jit(jax.vmap(gradient))(mus) if is_batched else list(map(jax.jit(gradient), mus)))


def main():
    with jax.enable_x64():
        exact = compute_gradients(MUS.astype(np.float64), True, 1e-10, jax.jacfwd, diffrax.ForwardMode())
    for name, prepare in (("lax", stagedflow.uninstall), ("stagedflow", stagedflow.install)):
        prepare()
        for is_batched in (False, True):
            errors = abs(compute_gradients(MUS, is_batched) / exact - 1)
            print(
                f"{name:10} {'vmap' if is_batched else 'loop'}:",
                f"{np.sum(errors > 0.05):3} of {len(MUS)} off by over 5%,",
                f"median error {np.median(errors):.1e}, largest {errors.max():.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
