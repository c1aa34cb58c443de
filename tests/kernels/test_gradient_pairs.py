"""Both passes of a gradient that rematerializes steps are kernels, or neither is.

The solves are long, because rematerialized steps must drift far from the stored ones for a gradient to show it.
"""

import diffrax as dx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax import lax

import stagedflow as sf
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels
from tests.reports import get_temp_bytes


def create_custom_identity(forward=lambda x: x, backward=lambda cotangent: cotangent):
    identity = jax.custom_vjp(forward)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (backward(cotangent),))
    return identity


def call_host(x):
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


def log_value(x):
    jax.debug.callback(lambda _: None, x)
    return x


def factor_and_multiply(x):
    """No kernel has a QR with pivoting."""
    q, r, _ = lax.linalg.qr(x[:, None], pivoting=True, full_matrices=False)
    return (q * r)[:, 0]


# Each is the identity, and has an operation that no kernel supports in one pass or in both.
UNSUPPORTED_HOOKS = {
    "callback in the backward pass": create_custom_identity(backward=log_value),
    "pivoted QR in the backward pass": create_custom_identity(backward=factor_and_multiply),
    "large array in the backward pass": create_custom_identity(backward=lambda x: jnp.tile(x, (70_000, 1)).max(0)),
    "callback in the forward pass": create_custom_identity(forward=call_host),
}


def run_stagedflow_loop(proceed, step, start):
    return sf.while_loop(proceed, step, start, checkpoints=6)


def run_equinox_loop(proceed, step, start):
    return eqxi.while_loop(proceed, step, start, kind="checkpointed", checkpoints=6)


def run_bounded_loop(proceed, step, start):
    return eqxi.while_loop(proceed, step, start, kind="bounded", max_steps=1024, base=32)


def run_nested_scans(proceed, step, start):
    def masked_step(state, _):
        return lax.cond(proceed(state), step, lambda state: state, state), None

    @jax.checkpoint
    def run_segment(state, _):
        return sf.scan(masked_step, state, length=32)

    return sf.scan(run_segment, start, length=32)[0]


def solve_van_der_pol(run_loop, mu, hook=lambda y: y):
    """An adaptive Bogacki-Shampine solver. Its error estimate cancels, so its step sizes magnify any rounding."""
    compute_field = lambda y: jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def step(state):
        t, dt, y = state
        dt, y = jnp.minimum(dt, 30 - t), hook(y)
        a = compute_field(y)
        b = compute_field(y + dt / 2 * a)
        c = compute_field(y + 0.75 * dt * b)
        proposal = y + dt * (2 * a + 3 * b + 4 * c) / 9
        residual = dt * (-5 / 72 * a + b / 12 + c / 9 - compute_field(proposal) / 8)
        error = lax.stop_gradient(jnp.abs(residual).max() / 1e-4)
        factor = jnp.clip(0.9 * (error + 1e-9) ** (-1 / 3), 0.2, 5)
        return jnp.where(error < 1, t + dt, t), dt * factor, jnp.where(error < 1, proposal, y)

    return run_loop(lambda state: state[0] < 30, step, (jnp.zeros(()), jnp.float32(0.01), jnp.array([2.0, 0])))[2][0]


MU_VALUES = np.linspace(2, 3, 5, dtype=np.float32)


@pytest.fixture(scope="module")
def expected_gradients():
    """Forward mode rematerializes nothing."""
    with sf.plain():
        return jax.jit(jax.vmap(jax.jacfwd(lambda mu: solve_van_der_pol(lax.while_loop, mu))))(MU_VALUES)


def assert_gradients_close(gradients, expected):
    np.testing.assert_allclose(gradients, expected, rtol=0.01, atol=0.002)


@pytest.mark.parametrize("unsupported_hook", UNSUPPORTED_HOOKS)
@pytest.mark.parametrize("run_loop", [run_stagedflow_loop, run_equinox_loop])
def test_unsupported_operation_in_one_pass_keeps_both_in_xla(run_loop, unsupported_hook, expected_gradients, installed):
    lowered = jax.jit(jax.grad(lambda mu: solve_van_der_pol(run_loop, mu, UNSUPPORTED_HOOKS[unsupported_hook]))).lower(
        MU_VALUES[0]
    )
    assert count_kernels(lowered) == 0
    compute_gradient = lowered.compile()
    assert_gradients_close([compute_gradient(mu) for mu in MU_VALUES], expected_gradients)


@pytest.mark.parametrize("is_unsupported", [False, True])
@pytest.mark.parametrize("run_loop", [run_stagedflow_loop, run_equinox_loop, run_nested_scans])
def test_separately_compiled_passes_agree(run_loop, is_unsupported, expected_gradients, installed):
    hook = UNSUPPORTED_HOOKS["pivoted QR in the backward pass"] if is_unsupported else lambda y: y
    solve = jax.jit(jax.vmap(lambda mu: solve_van_der_pol(run_loop, mu, hook)))
    forward = jax.jit(lambda mu_values: jax.vjp(solve, mu_values)).lower(MU_VALUES)
    outputs, pullback = forward.compile()(MU_VALUES)
    backward = jax.jit(lambda pullback, cotangents: pullback(cotangents)).lower(pullback, outputs)
    assert bool(count_kernels(forward)) == bool(count_kernels(backward)) == (not is_unsupported)
    assert_gradients_close(backward.compile()(pullback, jnp.ones_like(outputs))[0], expected_gradients)


@pytest.mark.parametrize("disabled_pass", ["forward", "backward"])
@pytest.mark.parametrize("run_loop", [run_stagedflow_loop, run_equinox_loop])
def test_disable_passes_applies_where_the_loop_is_differentiated(
    run_loop, disabled_pass, expected_gradients, installed
):
    disable_in = lambda name: sf.disable_passes(*["kernels"] * (name == disabled_pass))
    with disable_in("forward"):
        output, pullback = jax.vjp(lambda mu: solve_van_der_pol(run_loop, mu), MU_VALUES[1])
    with disable_in("backward"):
        assert bool(count_kernels(jax.jit(pullback).lower(output))) == (disabled_pass == "backward")
        assert_gradients_close(pullback(jnp.ones_like(output))[0], expected_gradients[1])


@pytest.mark.parametrize("run_loop", [run_stagedflow_loop, run_equinox_loop])
def test_backward_pass_with_batched_cotangents_is_a_kernel(run_loop, expected_gradients, installed):
    solve = lambda mu: solve_van_der_pol(run_loop, mu) * jnp.arange(1.0, 10)
    lowered = jax.jit(jax.jacrev(solve)).lower(MU_VALUES[2])
    assert count_kernels(lowered) == 2
    assert_gradients_close(lowered.compile()(MU_VALUES[2]) / np.arange(1, 10), expected_gradients[2])


def test_a_bounded_loop_is_a_kernel_only_without_a_gradient(expected_gradients, installed):
    solve = lambda mu: solve_van_der_pol(run_bounded_loop, mu)
    assert count_kernels(jax.jit(solve).lower(MU_VALUES[0])) == 1
    lowered = jax.jit(jax.vmap(jax.grad(solve))).lower(MU_VALUES)
    assert count_kernels(lowered) == 0
    assert_gradients_close(lowered.compile()(MU_VALUES), expected_gradients)


def test_rules_that_were_traced_before_install_stay_with_xla(expected_gradients):
    jaxpr = jax.make_jaxpr(jax.grad(lambda mu: solve_van_der_pol(run_equinox_loop, mu)))(MU_VALUES[0])
    lowered = jax.jit(sf.optimize(lambda mu: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, mu)[0])).lower(MU_VALUES[0])
    assert count_kernels(lowered) == 0
    assert_gradients_close(lowered.compile()(MU_VALUES[0]), expected_gradients[0])


@pytest.mark.parametrize("is_unsupported", [False, True])
def test_a_loop_around_a_gradient_follows_its_verdict(is_unsupported, expected_gradients):
    hook = create_custom_identity(forward=call_host) if is_unsupported else lambda y: y

    def step(count, mu):
        return count + 1, jax.grad(solve_van_der_pol, 1)(run_stagedflow_loop, mu, hook)

    lowered = jax.jit(lambda mu_values: sf.scan(step, 0, mu_values)[1]).lower(MU_VALUES)
    assert bool(count_kernels(lowered)) == (not is_unsupported)
    assert_gradients_close(lowered.compile()(MU_VALUES), expected_gradients)


@pytest.mark.cpu
@pytest.mark.parametrize("run_loop", [run_stagedflow_loop, run_equinox_loop])
def test_the_backward_pass_updates_the_checkpoints_in_place(run_loop, installed):
    def step(state):
        i, x = state
        return i + 1, jnp.sin(x)

    def compute_loss(x):
        return run_loop(lambda state: state[0] < 99, step, (0, x))[1].sum()

    state = jnp.ones(50_000)
    actual = get_temp_bytes(jax.grad(compute_loss), state)
    with sf.disable_passes("kernels"):
        assert actual <= get_temp_bytes(jax.grad(compute_loss), state) + 2 * state.nbytes


def solve_with_diffrax(mu, adjoint, kind):
    compute_field = lambda t, y, mu: jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])
    terms, solver, options = dx.ODETerm(compute_field), dx.Tsit5(), {}
    controller = dx.PIDController(1e-5, 1e-5)
    if kind == "event":
        options["event"] = dx.Event(lambda t, y, args, **_: t - 40 - y[0], optx.Newton(1e-4, 1e-4))
    elif kind == "implicit":
        solver = dx.Kvaerno3()
    elif kind == "sde":
        noise = dx.ControlTerm(
            lambda t, y, _: jnp.array([0, 0.05]),
            dx.VirtualBrownianTree(0, 50, 1e-2, (), jax.random.key(0), dx.SpaceTimeLevyArea),
        )
        terms, solver, controller = dx.MultiTerm(terms, noise), dx.ShARK(), dx.StepTo(jnp.linspace(0, 50, 1001))
    options |= {"stepsize_controller": controller, "adjoint": adjoint, "throw": False}
    return dx.diffeqsolve(terms, solver, 0, 50, None, jnp.array([2.0, 0]), mu, **options).ys[0, 0]


@pytest.mark.any_jax
@pytest.mark.parametrize("kind", ["event", "implicit", "sde"])
def test_diffrax_gradients_match_forward_mode(kind, installed):
    compute_expected = jax.jit(jax.jacfwd(lambda mu: solve_with_diffrax(mu, dx.ForwardMode(), kind)))
    solve = lambda mu: solve_with_diffrax(mu, dx.RecursiveCheckpointAdjoint(8), kind)
    lowered = jax.jit(jax.grad(solve)).lower(MU_VALUES[0])
    assert count_kernels(lowered) >= 2
    assert_same(
        jnp.stack(list(map(lowered.compile(), MU_VALUES))), jnp.stack(list(map(compute_expected, MU_VALUES))), 0.01
    )


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "adjoint", [dx.DirectAdjoint(), dx.BacksolveAdjoint(), dx.ImplicitAdjoint()], ids=lambda x: type(x).__name__
)
def test_the_other_adjoints_give_the_exact_gradient(adjoint, installed):
    """A damped oscillator settles at `y = 1 / stiffness`."""
    term = dx.ODETerm(lambda t, y, stiffness: jnp.stack([y[1], 1 - stiffness * y[0] - 0.4 * y[1]]))
    options = {"stepsize_controller": dx.PIDController(1e-6, 1e-6), "adjoint": adjoint, "max_steps": 4096}
    end_time = 8 if isinstance(adjoint, dx.BacksolveAdjoint) else 80  # backwards, the oscillation grows

    def compute_exact(stiffness):
        system = jnp.array([[0, 1, 0], [-stiffness, -0.4, 1], [0, 0, 0]])
        return jax.scipy.linalg.expm(end_time * system)[0, 2]

    def solve(stiffness):
        return dx.diffeqsolve(term, dx.Bosh3(), 0, end_time, 0.1, jnp.zeros(2), stiffness, **options).ys[0, 0]

    assert_gradients_close(
        jax.jit(jax.vmap(jax.grad(solve)))(MU_VALUES), jax.jit(jax.vmap(jax.jacfwd(compute_exact)))(MU_VALUES)
    )
