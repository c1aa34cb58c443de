"""`max_steps`, `unroll`, `step`, `progress` and `scan_while`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._passes import progress_bar
from stagedflow.testing import TestCase

assert_close = TestCase().assertTreesClose


def double_until_100(start, **options):
    return sf.while_loop(lambda v: v < 100, lambda v: 2 * v, start, **options)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit, jax.disable_jit()])
def test_max_steps_ends_the_loop(run):
    assert [run(lambda x: double_until_100(x, max_steps=n))(1) for n in (0, 3, np.int64(50))] == [1, 8, 128]


@pytest.mark.parametrize("unroll", [2, 5, 10])
def test_unroll_takes_no_extra_step(unroll):
    recorded = []

    def body(v):
        jax.debug.callback(recorded.append, v, ordered=True)
        return 2 * v

    assert double_until_100(1, unroll=unroll) == sf.while_loop(lambda v: v < 100, body, 1, unroll=unroll) == 128
    jax.effects_barrier()
    assert len(recorded) == 7
    with sf.disable_passes("kernels"):
        text = jax.jit(lambda x: double_until_100(x, unroll=unroll)).lower(1).as_text()
    assert text.count("stablehlo.multiply") == unroll


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_steps": -1}, ValueError, "max_steps.*at least 0"),
        ({"max_steps": 2**40}, OverflowError, "Pass None"),
        ({"checkpoints": 0}, ValueError, "checkpoints.*at least 1"),
        ({"checkpoints": 1.5}, TypeError, "whole number"),
        ({"checkpoints": True}, TypeError, "a number of carries"),
        ({"unroll": np.True_}, ValueError, "known number of steps"),
        ({"unroll": True}, ValueError, "known number of steps"),
        ({"progress": 3}, TypeError, "True, False or a label"),
    ],
)
def test_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        double_until_100(1, **options)


@pytest.mark.parametrize("bounds", [(0, 7, 2), (7, -2, -3), (3, 3, 1), (0, 5, -1)])
def test_step(bounds):
    def hash_indices(lower, upper, step):
        return sf.fori_loop(lower, upper, lambda i, s: 3 * s + i, 0, step=step)

    expected = sum(i * 3**k for k, i in enumerate(reversed(range(*bounds))))
    assert hash_indices(*bounds) == jax.jit(hash_indices)(*bounds) == expected


def compute_partial_sums(limit, xs):
    def add_square(carry, x):
        return carry + x * x, {"sum": carry + x * x}

    return sf.scan_while(lambda carry: carry < limit, add_square, 0, xs)


@pytest.mark.parametrize(("limit", "steps"), [(0, 0), (5, 2), (1000, 4)])
def test_scan_while(limit, steps):
    xs, is_executed = jnp.arange(1.0, 5), np.arange(4) < steps
    sums = jnp.where(is_executed, jnp.cumsum(xs * xs), 0)
    assert_close(compute_partial_sums(limit, xs), (sums.max(), {"sum": sums}, np.int32(steps)))
    gradient = jax.grad(lambda xs: compute_partial_sums(limit, xs)[1]["sum"].sum())(xs)
    assert_close(gradient, jnp.where(is_executed, 2 * xs * (steps - np.arange(4)), 0))


def test_scan_while_under_vmap_and_with_no_steps():
    assert jax.vmap(compute_partial_sums, (0, None))(jnp.array([0, 5, 99]), jnp.arange(1.0, 5))[2].tolist() == [0, 2, 4]
    assert_close(compute_partial_sums(5, jnp.zeros(0)), (np.float32(0), {"sum": jnp.zeros(0)}, np.int32(0)))


def test_scan_while_runs_in_python_without_jit():
    with jax.disable_jit():
        total, ys, steps = sf.scan_while(lambda c: float(c) < 3, lambda c, x: (c + float(x), x), 0, jnp.arange(1.0, 5))
        assert (total, ys.tolist(), steps) == (3, [1, 2, 0, 0], 2)
        assert compute_partial_sums(0, jnp.ones(2))[2] == 0
        assert jax.vmap(compute_partial_sums, (None, 0))(5, jnp.array([[1.0, 2, 3], [3, 2, 1]]))[2].tolist() == [2, 1]


@pytest.mark.devices
def test_scan_while_with_a_varying_predicate_and_replicated_inputs():
    def count_steps(limit):
        return compute_partial_sums(limit[0], jnp.arange(1.0, 5))[2][None]

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(count_steps, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert jax.jit(sharded)(np.float32([5, 99])).tolist() == [2, 4]


@pytest.fixture
def get_bar_states(monkeypatch):
    created_bars, tqdm = [], progress_bar.import_tqdm()

    class RecordingBar(tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            created_bars.append(self)

    def get_states():
        jax.effects_barrier()
        assert all(bar.disable for bar in created_bars)  # closed
        return [(bar.desc, bar.n, bar.total) for bar in created_bars]

    monkeypatch.setattr(progress_bar, "import_tqdm", lambda: RecordingBar)
    return get_states


def run_scan(x, **options):
    return sf.scan(lambda c, _: (jnp.sin(c), c), x, length=40, **options)[1].sum()


def run_fori_loop(x, **options):
    return sf.fori_loop(0, 40, lambda _, c: jnp.sin(c), x, **options)


def run_map(x, **options):
    return sf.map(jnp.sin, x * jnp.arange(7), batch_size=2, **options).sum()


def vmap_over_two_inputs(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, x + 3]))


# Each loop, with the final count and the total of its progress bar.
LOOPS = {
    "scan": (run_scan, 40, 40),
    "fori_loop": (run_fori_loop, 40, 40),
    "map": (run_map, 7, 7),
    "while_loop": (double_until_100, 7, None),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.jit(jax.grad(f)), vmap_over_two_inputs])
def test_progress_shows_one_bar_and_preserves_results(name, transform, get_bar_states):
    f, steps, total = LOOPS[name]
    assert_close(transform(lambda x: f(x, progress=True))(jnp.float32(1)), transform(f)(jnp.float32(1)))
    assert get_bar_states() == [(name, steps, total)]


def test_progress_label_is_not_a_format_string(get_bar_states):
    double_until_100(200, progress="50% {done}").item()
    assert get_bar_states() == [("50% {done}", 0, None)]


@pytest.mark.parametrize(
    ("lower", "upper", "step"),
    [(0.0, 3.0, 1), (0.5, 3.25, 1), (0, 2.5, 1), (3.0, -0.5, -2), (2.0, 1.0, 1), (0.0, float("nan"), 1)],
)
def test_traced_float_bounds(lower, upper, step):
    indices = [i for k in range(9) if (upper - (i := lower + k * step)) * step > 0]

    def run(lower, upper):
        return sf.fori_loop(lower, upper, lambda i, c: (c[0] + 1, c[1] + i), (0, 0.0), step=step)

    assert jax.jit(run)(lower, upper) == (len(indices), sum(indices))


def test_a_float_counter_does_not_stall():
    def run(upper):
        return sf.fori_loop(jnp.bfloat16(0), upper, lambda _, count: count + 1, 0)

    assert jax.jit(run)(jnp.bfloat16(512)) == 512


def test_only_a_zero_trip_loop_may_index_an_empty_array():
    def sum_elements(steps):
        return sf.fori_loop(0, steps, lambda i, c: c + jnp.zeros(0)[i], 1.0)

    assert sum_elements(0) == 1
    with pytest.raises(IndexError):
        sum_elements(1)
