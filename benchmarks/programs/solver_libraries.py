"""Differential equations, roots and minima, in other libraries."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_normal, draw_uniform, index_by_name, make_keys, optimize_unless_lax


def solve_van_der_pol(mu):
    import diffrax

    term = diffrax.ODETerm(lambda t, y, mu: jnp.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]))
    options = dict(
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, 20)), stepsize_controller=diffrax.PIDController(1e-5, 1e-5)
    )
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 20.0, 0.01, jnp.array([2.0, 0.0]), mu, **options).ys


def diffrax_ensemble(flow):
    return jax.vmap(optimize_unless_lax(flow, solve_van_der_pol)), (0.2 + 5 * draw_uniform(0, 500),)


def diffrax_gradients(flow):
    return jax.vmap(jax.grad(optimize_unless_lax(flow, lambda mu: jnp.mean(solve_van_der_pol(mu) ** 2)))), (
        0.2 + 2 * draw_uniform(0, 64),
    )


def diffrax_solve(flow, end=20.0):
    import diffrax

    def compute_loss(W, start):
        term, controller = diffrax.ODETerm(lambda t, y, _: jnp.tanh(W @ y) - y / 10), diffrax.PIDController(1e-5, 1e-5)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, end, 0.1, start, stepsize_controller=controller).ys.sum()

    return jax.grad(optimize_unless_lax(flow, compute_loss)), (draw_normal(0, 4, 4, scale=0.5), draw_normal(1, 4))


def diffrax_explicit(flow):
    """The gradient of a neural ODE's loss on a batch of trajectories."""
    import diffrax
    import equinox as eqx

    weights, structure = eqx.partition(eqx.nn.MLP(2, 2, 32, 2, jax.nn.softplus, key=jax.random.key(0)), eqx.is_array)
    ts = jnp.linspace(0, 5, 20)

    def compute_loss(weights, ys):
        term = diffrax.ODETerm(lambda t, y, _: eqx.combine(weights, structure)(y))
        options = dict(saveat=diffrax.SaveAt(ts=ts), stepsize_controller=diffrax.PIDController(1e-3, 1e-6))
        solve = lambda start: diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 5.0, 0.1, start, **options).ys
        return jnp.mean((jax.vmap(solve)(ys[:, 0]) - ys) ** 2)

    return optimize_unless_lax(flow, jax.grad(compute_loss)), (weights, draw_normal(0, 32, 20, 2))


def diffrax_implicit(flow):
    """Robertson's stiff reactions, for a range of rates."""
    import diffrax

    def vector_field(t, y, k):
        slow_rate, fast_rate, reverse_rate = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([reverse_rate - slow_rate, slow_rate - fast_rate - reverse_rate, fast_rate])

    def solve(k):
        options = dict(
            saveat=diffrax.SaveAt(ts=jnp.logspace(-3, 1, 5)), stepsize_controller=diffrax.PIDController(1e-4, 1e-7)
        )
        start = jnp.array([1.0, 0, 0])
        return diffrax.diffeqsolve(
            diffrax.ODETerm(vector_field), diffrax.Kvaerno5(), 0.0, 20.0, 2e-4, start, k, **options
        ).ys

    return optimize_unless_lax(flow, jax.vmap(solve)), (
        jnp.array([0.04, 3e7, 1e4]) * draw_uniform(0, 64, 3, low=0.5, high=1.5),
    )


def diffrax_stochastic(flow):
    """Paths of a process that reverts to its mean."""
    import diffrax

    def simulate_path(key):
        noise = diffrax.VirtualBrownianTree(0.0, 3.0, 1e-2, (), key)
        drift = diffrax.ODETerm(lambda t, y, _: -y)
        terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(lambda t, y, _: 0.1 * t, noise))
        saveat = diffrax.SaveAt(ts=jnp.linspace(0, 3, 10))
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, 3.0, 0.05, 1.0, saveat=saveat).ys

    return optimize_unless_lax(flow, jax.vmap(simulate_path)), (make_keys(256),)


def odeint_ensemble(flow):
    from jax.experimental.ode import odeint

    vector_field = lambda y, t, p: jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])
    solve = lambda p: odeint(vector_field, jnp.ones(2), jnp.linspace(0, 20, 50), p, rtol=1e-5, atol=1e-5)
    return jax.vmap(optimize_unless_lax(flow, solve)), (0.5 + draw_uniform(0, 256, 4),)


def optimistix_roots(flow):
    import optimistix

    def solve_anomaly(orbit):
        compute_residual = lambda x, orbit: x - orbit[0] * jnp.sin(x) - orbit[1]
        return optimistix.root_find(compute_residual, optimistix.Newton(1e-4, 1e-4), jnp.float32(jnp.pi), orbit).value

    return jax.vmap(optimize_unless_lax(flow, solve_anomaly)), (draw_uniform(0, 10_000, 2) * jnp.array([0.9, 6.28]),)


def optimistix_least_squares(flow):
    """Logistic growth curves, fitted by Levenberg-Marquardt."""
    import optimistix

    evaluate_curve = lambda p: p[0] * jax.nn.sigmoid(p[1] * (jnp.linspace(-5, 5, 30) - p[2]))

    def fit(ys):
        solver = optimistix.LevenbergMarquardt(1e-3, 1e-3)
        return optimistix.least_squares(
            lambda p, ys: evaluate_curve(p) - ys, solver, jnp.ones(3), ys, throw=False
        ).value

    curves = jax.vmap(evaluate_curve)(draw_uniform(0, 256, 3, low=0.5, high=2))
    return optimize_unless_lax(flow, jax.vmap(fit)), (curves + draw_normal(1, 256, 30, scale=0.02),)


def optimistix_bfgs(flow):
    """Rosenbrock's function, from many starts."""
    import optimistix

    rosenbrock = lambda x, _: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    minimize = lambda x: optimistix.minimise(rosenbrock, optimistix.BFGS(1e-5, 1e-5), x, throw=False).value
    return optimize_unless_lax(flow, jax.vmap(minimize)), (draw_uniform(0, 128, 4, high=2),)


def lineax_gmres(flow):
    """A Newton step for a reaction and diffusion problem, with a Jacobian that is never formed."""
    import lineax

    def newton_step(u, source):
        compute_residual = lambda u, _: 2.1 * u - 1.2 * jnp.roll(u, 1) - 0.8 * jnp.roll(u, -1) + u**3 - source
        jacobian = lineax.JacobianLinearOperator(compute_residual, u)
        return u - lineax.linear_solve(jacobian, compute_residual(u, None), lineax.GMRES(1e-4, 1e-4)).value

    return optimize_unless_lax(flow, newton_step), (draw_normal(0, 500, scale=0.3), draw_normal(1, 500))


def optax_lbfgs(flow, steps=30):
    import optax

    solver = optax.lbfgs()

    def minimize(X, y):
        compute_loss = lambda w: jnp.mean(jax.nn.softplus(-y * (X @ w))) + w @ w / 100

        def step(_, state):
            w, solver_state = state
            value, gradient = optax.value_and_grad_from_state(compute_loss)(w, state=solver_state)
            update, solver_state = solver.update(
                gradient, solver_state, w, value=value, grad=gradient, value_fn=compute_loss
            )
            return w + update, solver_state

        start = jnp.zeros(X.shape[1])
        return compute_loss(jax.lax.fori_loop(0, steps, step, (start, solver.init(start)))[0])

    return optimize_unless_lax(flow, minimize), (draw_normal(0, 200, 20), jnp.sign(draw_normal(1, 200)))


PROGRAMS = index_by_name(
    diffrax_ensemble,
    diffrax_gradients,
    diffrax_solve,
    diffrax_explicit,
    diffrax_implicit,
    diffrax_stochastic,
    odeint_ensemble,
    optimistix_roots,
    optimistix_least_squares,
    optimistix_bfgs,
    lineax_gmres,
    optax_lbfgs,
)
