"""Equinox's loops as kernels, and with them those of Diffrax, Optimistix and Lineax."""

import importlib

import diffrax as dx
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import optimistix as optx
import pytest
from jax import lax

import stagedflow as sf
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels, run_with_kernels

RATES = np.linspace(0.3, 4, 19)
DECAY = dx.ODETerm(lambda t, y, rate: jnp.stack([-rate * y[0] + jnp.sin(y[1]), y[0] - y[1]]))


def solve_ode(rate, solver, terms=DECAY, adaptive=True, **options):
    controller = dx.PIDController(1e-5, 1e-7) if adaptive else dx.ConstantStepSize()
    return dx.diffeqsolve(terms, solver, 0, 2, 0.1, jnp.ones(2), rate, stepsize_controller=controller, **options)


def solve_explicit(rate):
    solution = solve_ode(rate, dx.Bosh3(), saveat=dx.SaveAt(ts=jnp.linspace(0, 2, 7)))
    return solution.ys, solution.stats["num_steps"]


def solve_implicit(rate):
    return solve_ode(rate, dx.ImplicitEuler(root_finder=optx.Newton(1e-9, 1e-9)), adaptive=False).ys


def solve_sde(rate):
    path = dx.VirtualBrownianTree(0, 2, 0.01, (), jax.random.key((100 * rate).astype("u4")))
    terms = dx.MultiTerm(DECAY, dx.ControlTerm(lambda t, y, _: y / 4, path))
    return solve_ode(rate, dx.Euler(), terms, adaptive=False, saveat=dx.SaveAt(steps=True), max_steps=24).ys


def solve_until_event(rate):
    solution = solve_ode(rate, dx.Heun(), adaptive=False, event=dx.Event(lambda t, y, args, **_: y[0] < 0.5))
    return solution.ts, solution.ys, solution.event_mask


def differentiate_solve(rate):
    return jax.grad(lambda rate: solve_ode(rate, dx.Heun()).ys.sum())(rate)


def differentiate_root(rate):
    def compute_residual(y, rate):
        return y**3 + y[::-1] / 4 - rate

    def find_root(rate):
        return optx.root_find(lambda y, _: compute_residual(y, rate), optx.Newton(1e-9, 1e-9), jnp.ones(2)).value

    return jax.jvp(find_root, [rate], [rate])


def test_optimize_accepts_a_primitive_with_an_open_jaxpr():
    assert jax.eval_shape(sf.optimize(solve_implicit), 1.0).shape == (1, 2)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "program", [solve_explicit, solve_implicit, solve_sde, solve_until_event, differentiate_solve, differentiate_root]
)
def test_solver_matches_lax(program):
    with jax.enable_x64():
        assert_same(run_with_kernels(jax.vmap(sf.optimize(program)), RATES), jax.jit(jax.vmap(program))(RATES), 1e-8)


@pytest.mark.parametrize("kind", ["checkpointed", "bounded"])
def test_gradient_of_a_batch_sum_with_an_unbatched_parameter(kind, installed):
    def compute_element_loss(w, trip_count):
        def step(state):
            i, x, history = state
            return i + 1, jnp.sin(x * w), history.at[i].set(x)

        options = {"max_steps": 8, "kind": kind, "buffers": lambda state: state[2]}
        _, final, history = eqxi.while_loop(lambda state: state[0] < trip_count, step, (0, w, jnp.zeros(8)), **options)
        return final + history.sum()

    def compute_loss(w, counts):
        return jax.vmap(compute_element_loss, (None, 0))(w, counts).sum()

    f, counts = jax.value_and_grad(compute_loss), np.arange(19) % 8
    actual = run_with_kernels(f, 1.3, counts)
    sf.uninstall()
    assert_same(actual, jax.jit(f)(1.3, counts), 1e-5)


def run_counted_loop(n, w):
    def step(state):
        i, x = state
        return i + 1, jnp.tanh(w @ x)

    return eqxi.while_loop(lambda s: s[0] < n, step, (0, w[0]), max_steps=8, kind="checkpointed")[1].sum()


def test_a_loop_with_no_gradient_is_one_kernel(installed):
    f, args = jax.jit(jax.vmap(run_counted_loop, (0, None))), (np.arange(19) % 8, jnp.eye(2))
    assert count_kernels(f.lower(*args)) == 1


@pytest.mark.cpu
def test_batch_elements_are_independent_when_a_type_checker_wraps_the_library(installed, monkeypatch):
    wrapped = jaxtyping.jaxtyped(typechecker=None)(eqxi.unvmap_any)
    monkeypatch.setattr("equinox.internal._loop.common.unvmap_any", wrapped)
    report = sf.explain(jax.vmap(run_counted_loop, (0, None)), np.arange(21) % 8, jnp.eye(2))
    assert "one kernel, in tiles" in report.splitlines()[0]


@pytest.mark.cpu
def test_copy_of_a_large_buffer_does_not_prevent_a_kernel():
    def step(i, xs):
        return jnp.array(xs).at[i].set(xs[i - 1] + 1)

    assert run_with_kernels(lambda xs: sf.fori_loop(1, 9, step, xs), jnp.zeros(600_000))[:10].tolist() == [*range(9), 0]


@pytest.mark.any_jax
@pytest.mark.cpu
@pytest.mark.parametrize(("matrix_size", "batch_size", "kernel_count"), [(250, 32, 3), (300, 32, 0), (300, None, 0)])
def test_both_passes_of_a_gradient_are_kernels_or_neither_is(matrix_size, batch_size, kernel_count, installed):
    """Only the backward pass has an array as large as the matrix for each batch element."""
    f = jax.grad(run_counted_loop, 1)
    f, steps = (f, 3) if batch_size is None else (jax.vmap(f, (0, None)), np.arange(batch_size) % 8)
    assert count_kernels(jax.jit(f).lower(steps, jnp.eye(matrix_size))) == kernel_count


@pytest.mark.cpu
def test_many_large_checkpoints_do_not_prevent_kernels():
    def run_loop(n, x):
        def step(state):
            i, y = state
            return i + 1, jnp.tanh(y)

        return eqxi.while_loop(lambda s: s[0] < n, step, (0, x), kind="checkpointed", checkpoints=90)[1].sum()

    f = jax.vmap(jax.grad(sf.optimize(run_loop), 1))
    assert count_kernels(jax.jit(f).lower(np.arange(4), jnp.ones((4, 8000)))) == 3


def count_down_to_zero(x):
    def step(y):
        y = eqx.error_if(y, y < -3, "y is below -3")
        return eqx.error_if(y, y > 50, "y is above 50") - 1

    return lax.while_loop(lambda y: y != 0, step, x)


@pytest.mark.parametrize(("invalid_value", "message"), [(-1, "y is below -3"), (60, "y is above 50")])
@pytest.mark.parametrize("is_batched", [False, True])
def test_error_if_raises_its_message_and_stops_the_loop(is_batched, invalid_value, message):
    f = jax.jit(jax.vmap(sf.optimize(count_down_to_zero)) if is_batched else sf.optimize(count_down_to_zero))
    create_input = lambda x: np.array([*range(36), x] if is_batched else x, "i4")
    assert count_kernels(f.lower(create_input(5)))
    assert not f(create_input(5)).any()
    with pytest.raises(Exception, match=message):
        f(create_input(invalid_value)).block_until_ready()


def test_solver_raises_at_max_steps():
    f = jax.vmap(sf.optimize(lambda rate: solve_ode(rate, dx.Euler(), adaptive=False, max_steps=5).ys))
    with pytest.raises(Exception, match="maximum number of solver steps"):
        run_with_kernels(f, RATES.astype("f4")).block_until_ready()


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, eqx.filter_checkpoint])
@pytest.mark.parametrize(
    "reduce", [eqxi.unvmap_max, lambda n: eqxi.unvmap_any(n > 30), lambda n: eqxi.unvmap_all(n > 0)]
)
def test_user_batch_reduction_covers_the_whole_batch(reduce, wrap):
    reduce = wrap(reduce)

    def f(n):
        return lax.scan(lambda total, _: (total + n + reduce(total + n), None), 0, length=3)[0]

    counts = np.arange(37, dtype="i4")
    assert_same(jax.jit(jax.vmap(sf.optimize(f)))(counts), jax.jit(jax.vmap(f))(counts))


def test_error_if_in_nan_mode_matches_lax():
    def step(x, _):
        return eqx.error_if(x, x > 5, "too large", on_error="nan") + 1, None

    def run_scan(x):
        return lax.scan(step, x, length=3)[0]

    initial_values = np.arange(9, dtype="f4")
    assert_same(jax.jit(jax.vmap(sf.optimize(run_scan)))(initial_values), jax.jit(jax.vmap(run_scan))(initial_values))


def test_the_step_counter_of_a_batched_loop_is_that_of_the_slowest_batch_element(installed):
    rewrite = importlib.import_module("equinox.internal._loop.common").common_rewrite

    def count_steps(limit):
        proceed, step, start, _ = rewrite(lambda x: x < limit, lambda x: x + 1, 0, 99, None, makes_false_steps=False)
        return lax.while_loop(proceed, step, start)[0]

    assert run_with_kernels(jax.vmap(count_steps, out_axes=None), np.arange(37) % 11) == 10


def create_error_check(signature):
    """Return an `error_if` with callbacks that take the operands in `signature`, as other versions of Equinox might."""

    def raises(*operands):
        raise ValueError(f"got {[np.asarray(x).max().item() for x in operands]}")

    raises.__module__ = "equinox._errors"

    def check(x):
        operands = {"predicate": x > 50, "index": jnp.int32(3), "value": x}
        fail = lambda: jax.pure_callback(raises, x, *map(operands.get, signature), vmap_method="broadcast_all")
        return lax.cond(x > 50, fail, lambda: x)

    return check


@pytest.mark.parametrize(
    ("signature", "message"),
    [(("predicate", "index"), r"\[True, 3\]"), (("index", "value"), r"\[3, 51.0\]")],
)
def test_the_callback_of_error_if_gets_its_own_operands(signature, message):
    check = create_error_check(signature)

    def run_loop(x):
        return sf.fori_loop(0, 99, lambda _, x: check(x) + 1, x)

    lowered = jax.jit(run_loop).lower(0.0)
    assert count_kernels(lowered) == 1
    with pytest.raises(Exception, match=message):
        lowered.compile()(0.0).block_until_ready()
