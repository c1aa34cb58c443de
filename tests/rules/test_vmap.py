"""`vmap` of a `cond` or a while loop equals a loop over the batch elements."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import stagedflow as sf
from stagedflow.testing import TestCase
from tests.reports import get_applied_passes, get_temp_bytes

assert_close = TestCase().assertTreesClose
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def without_kernels():
    """The strategies apply only where no kernel is selected, and these programs would all get one."""
    with sf.disable_passes("kernels"):
        yield


def sample_normal(*shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def map_sequentially(function, unbatched, *batched):
    """The reference, which uses no batching rule."""
    return lax.map(lambda element: function(unbatched, *element), batched)


def map_vectorized(function, unbatched, *batched):
    return jax.vmap(partial(function, unbatched))(*batched)


def compute_gradient(mapper, function, unbatched, index, x):
    def compute_loss(unbatched, x):
        return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(mapper(function, unbatched, index, x)))

    return jax.grad(compute_loss, (0, 1))(unbatched, x)


def assert_matches_sequential(function, *args, grad=True):
    assert_close(jax.jit(partial(map_vectorized, function))(*args), map_sequentially(function, *args))
    if grad:
        actual = jax.jit(partial(compute_gradient, map_vectorized, function))(*args)
        assert_close(actual, jax.jit(partial(compute_gradient, map_sequentially, function))(*args), rtol=1e-3)


def run_expert(weights, index, x):
    def run_branch(k, x):
        # The square root is NaN for the batch elements of any other branch.
        return jnp.tanh(jnp.tanh(x @ weights[k]) @ weights[k]) * jnp.sqrt(weights[k, 0, 0] ** 2 - abs(index - k))

    return sf.switch(index, [partial(run_branch, k) for k in range(4)], x)


def run_unbalanced_cond(weight, index, x):
    def run_expensive_branch(x):
        return sf.fori_loop(0, 20, lambda _, x: jnp.sin(x * weight), jnp.sqrt(x * x - index))

    return sf.cond(index == 0, run_expensive_branch, lambda x: x * weight, x)


def run_recurrence(weights, step_count, x):
    def step(state):
        i, hidden = state
        return i + 1, jnp.tanh(hidden @ weights + x) * jnp.sqrt(weights[0, 0] ** 2 * (step_count - i - 0.5)) / 2

    return sf.while_loop(lambda state: state[0] < step_count, step, (0, x))[1]


@pytest.mark.parametrize("size", [0, 1, 7, 1021])
@pytest.mark.parametrize("taken_count", [4, 1])
def test_switch(size, taken_count):
    weights = sample_normal(4, 96, 96).at[:, 0, 0].set(5) / 10
    index = jnp.asarray(rng.integers(taken_count, size=size))
    assert_matches_sequential(run_expert, weights, index, sample_normal(size, 96), grad=size > 1)


@pytest.mark.parametrize("expensive_fraction", [0, 0.02, 1])
@pytest.mark.without_kernels
def test_one_expensive_branch(expensive_fraction):
    args = jnp.float32(0.9), jnp.asarray(rng.random(509) >= expensive_fraction, np.int32), sample_normal(509, 16)
    assert "group_lanes" in get_applied_passes(partial(map_vectorized, run_unbalanced_cond), *args)
    assert_matches_sequential(run_unbalanced_cond, *args)


def test_cheap_branches_are_one_select():
    def run_cond(weight, index, x):
        return sf.cond(index > 0, lambda: jnp.sqrt(weight * x * index), lambda: weight * x)

    args = jnp.float32(2), jnp.array([1, 0, -1, 2]), jnp.array([1.0, 2, 3, 4])
    text = jax.jit(partial(map_vectorized, run_cond)).lower(*args).as_text()
    assert "stablehlo.case" not in text and "stablehlo.while" not in text
    assert_matches_sequential(run_cond, *args)


@pytest.mark.parametrize("size", [0, 1, 5, 1021])
@pytest.mark.without_kernels
def test_while(size):
    step_counts = jnp.asarray(rng.lognormal(0.5, 1.2, size), np.int32)
    args = sample_normal(32, 32).at[0, 0].set(1) / 8, step_counts, sample_normal(size, 32)
    assert ("drop_lanes" in get_applied_passes(partial(map_vectorized, run_recurrence), *args)) == (size > 1000)
    assert_matches_sequential(run_recurrence, *args, grad=size > 1)


def test_while_that_no_element_enters():
    assert_matches_sequential(run_recurrence, sample_normal(4, 4), jnp.zeros(3, np.int32), sample_normal(3, 4))


@pytest.mark.without_kernels
def test_passes_can_be_disabled():
    args = sample_normal(32, 32), jnp.ones(1021, np.int32), sample_normal(1021, 32)
    with sf.disable_passes("drop_lanes"):
        assert "drop_lanes" not in get_applied_passes(partial(map_vectorized, run_recurrence), *args)


@pytest.mark.parametrize("function", [run_recurrence, run_unbalanced_cond])
@pytest.mark.without_kernels
def test_nested_vmaps_are_flattened(function):
    weights = sample_normal(32, 32) / 8 if function is run_recurrence else 0.9
    indices, xs = jnp.arange(60) ** 3 // 9000, sample_normal(30, 32)

    def run_grid(mapper):
        def run_row(_, index):
            return mapper(lambda weights, x: function(weights, index, x), weights, xs)

        return mapper(run_row, None, indices)

    assert get_applied_passes(partial(run_grid, map_vectorized)) & {"drop_lanes", "group_lanes"}
    assert_close(jax.jit(partial(run_grid, map_vectorized))(), run_grid(map_sequentially))


def test_jvp_of_nested_vmaps_of_while():
    weights, step_counts, xs = sample_normal(4, 4) / 8, jnp.array([2, 0, 3]), sample_normal(2, 4)

    def run_grid(mapper, weights, xs):
        def run_row(_, x):
            return mapper(lambda weights, step_count: run_recurrence(weights, step_count, x), weights, step_counts)

        return mapper(run_row, None, xs)

    @partial(jax.jit, static_argnums=0)
    def compute_jvp(mapper):
        return jax.jvp(partial(run_grid, mapper), (weights, xs), (weights, xs))

    assert_close(compute_jvp(map_vectorized), compute_jvp(map_sequentially))


def test_outer_vmap_over_large_weights():
    weights = sample_normal(2, 4, 96, 96).at[..., 0, 0].set(5) / 10
    indices, xs = jnp.asarray(rng.integers(4, size=(2, 301))), sample_normal(301, 96)

    def run_ensemble(mapper):
        return mapper(lambda _, weights, indices: mapper(run_expert, weights, indices, xs), None, weights, indices)

    assert_close(jax.jit(partial(run_ensemble, map_vectorized))(), run_ensemble(map_sequentially))


def write_conditionally(buffer, i, x):
    return sf.cond(x > 0, lambda: buffer.at[i].set(x), lambda: buffer)


WRITES = {
    "set": lambda buffer, i, x: buffer.at[i].set(x),
    "clipped": lambda buffer, i, x: buffer.at[30 * i].add(x, mode="clip"),
    "slice": lambda buffer, i, x: lax.dynamic_update_slice(buffer, jnp.stack([x, -x]), [20 * i]),
    "read": lambda buffer, i, x: buffer.at[i].set(buffer[i - 1] * x),
    "guarded": write_conditionally,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("size", [2, 301])
def test_buffer_writes_are_masked(write, size):
    def fill_buffer(weight, stop, x):
        def step(i, state):
            x, buffer = state
            return jnp.sin(x * weight), WRITES[write](buffer, i, x)

        return sf.fori_loop(stop % 2, stop, step, (x, jnp.ones(128)))

    args = jnp.float32(2.5), jnp.asarray(rng.integers(12, size=size)), sample_normal(size)
    text = jax.jit(partial(map_vectorized, fill_buffer)).lower(*args).as_text()
    assert f"tensor<{size}x128xi1>" not in text
    assert_matches_sequential(fill_buffer, *args, grad=size == 2)


def test_inner_loop_of_inactive_element_terminates():
    def count_halvings(n):
        """It does not terminate for 0."""
        return sf.while_loop(lambda state: state[0] != 1, lambda state: (state[0] // 2, state[1] + 1), (n, 0))[1]

    def count_down(_, n, x):
        def step(state):
            n, total = state
            return n - 1, total * x + count_halvings(n)

        return sf.while_loop(lambda state: state[0] > 0, step, (n, x))[1]

    def count_if_positive(n):
        return sf.cond(n >= 1, count_halvings, lambda _: -1, n)

    assert_matches_sequential(count_down, jnp.float32(0), jnp.array([5, 0, 2]), sample_normal(3))
    assert_close(jax.vmap(count_if_positive)(jnp.array([8, 0])), jnp.array([3, -1]))
    assert_close(jax.vmap(count_if_positive)(jnp.array([0, 0])), jnp.array([-1, -1]))


def test_keys_and_booleans():
    def draw_sample(state):
        return jax.random.fold_in(state[0], 1), jax.random.uniform(state[0]) < 0.2

    def sample_until_accepted(key):
        return sf.while_loop(lambda state: ~state[1], draw_sample, (key, False))

    keys = jax.random.split(jax.random.key(0), 5003)
    assert_close(jax.jit(jax.vmap(sample_until_accepted))(keys), lax.map(sample_until_accepted, keys))


def emit_ordered_callback(callback, x):
    io_callback(callback, None, x, ordered=True)


@pytest.mark.parametrize("emit_callback", [jax.debug.callback, emit_ordered_callback])
def test_effects_run_only_for_active_elements(emit_callback):
    calls = []

    def log_value(x):
        emit_callback(lambda value: calls.append(int(value)), x)

    def log_if_negative(x):
        sf.cond(x < 0, log_value, lambda _: None, x)

    def log_and_decrement(i):
        log_value(i)
        return i - 1

    def log_countdown(n):
        return sf.while_loop(lambda i: i > 0, log_and_decrement, n)

    jax.vmap(log_if_negative)(jnp.array([1, -2, 3]))
    jax.vmap(log_countdown)(jnp.array([0, 2]))
    jax.effects_barrier()
    assert sorted(calls) == [-2, 1, 2]


@pytest.mark.parametrize("is_uniform", [False, True])
def test_each_element_writes_its_own_ref(is_uniform):
    def update_ref(n, x):
        ref = jax.new_ref(x)
        sf.cond(n > 1, lambda: jax.ref.set(ref, ..., -ref[...]), lambda: None)
        sf.fori_loop(0, n, lambda i, _: jax.ref.addupdate(ref, ..., 1.0), None)
        return ref[...]

    axis, counts = (None, 2) if is_uniform else (0, jnp.arange(3))
    actual = jax.jit(jax.vmap(update_ref, (axis, 0)))(counts, jnp.full(3, 10.0))
    assert_close(actual, jnp.array([-8.0, -8, -8] if is_uniform else [10.0, 11, -8]))


def test_checks_apply_only_to_active_elements():
    def compute_guarded_root(x):
        return sf.cond(x >= 0, jnp.sqrt, jnp.abs, x)

    def run_element(x):
        root = sf.cond(x > -5, compute_guarded_root, jnp.log, x)

        def fail_check():
            checkify.check(x != 9, "nine")
            return root

        return sf.cond(x == 9, fail_check, lambda: root)

    def get_error(*xs):
        return checkify.checkify(jax.vmap(run_element), checkify.all_checks)(jnp.array(xs))[0].get()

    assert get_error(4.0, -1.0) is None
    assert "nine" in get_error(9.0, -1.0)
    assert "nan" in get_error(4.0, -7.0)


def test_collectives_have_lax_semantics():
    def run_batch(module):
        def run_element(x):
            return module.cond(x > 1, lambda: lax.psum(x, "i"), lambda: x)

        return jax.vmap(run_element, axis_name="i")(jnp.arange(4.0))

    assert_close(run_batch(sf), run_batch(lax))


@pytest.mark.parametrize("indices", [[0, 1, 2, 1], [1, 1, 1, 1]])
def test_gradient_of_speculatable_branches_has_no_conditional(indices):
    """A branch that no batch element takes runs on zeros, at which this one's derivative is not finite."""

    def run_branch(matrix, x):
        return jnp.sqrt(abs(x @ matrix)).sum()

    def compute_loss(weights, xs):
        branches = [partial(run_branch, matrix) for matrix in weights]
        return jax.vmap(lambda i, x: sf.switch(i, branches, x))(np.array(indices), xs).sum()

    def compute_reference_loss(weights, xs):
        return sum(run_branch(weights[i], x) for i, x in zip(indices, xs, strict=True))

    weights, xs = list(sample_normal(3, 8, 8)), sample_normal(4, 8)
    compiled = jax.jit(jax.grad(compute_loss)).lower(weights, xs).compile()
    assert " conditional(" not in compiled.as_text()
    assert_close(compiled(weights, xs), jax.grad(compute_reference_loss)(weights, xs), rtol=1e-4)


def test_unbatched_weights_are_not_broadcast_in_either_pass():
    def run_layer(weights, _, x):
        return sf.cond(x[0] > 0, lambda: weights @ x, lambda: x)

    args = jnp.ones((256, 256)), jnp.zeros(128), jnp.ones((128, 256))
    assert get_temp_bytes(partial(map_vectorized, run_layer), *args) < 2e6
    assert get_temp_bytes(partial(compute_gradient, map_vectorized, run_layer), *args) < 4e6


SHARDED_CASES = {
    "experts": (run_expert, sample_normal(4, 96, 96).at[:, 0, 0].set(5) / 10, 96),
    "unbalanced cond": (run_unbalanced_cond, jnp.float32(0.9), 16),
    "recurrence": (run_recurrence, sample_normal(32, 32).at[0, 0].set(1) / 8, 32),
}


@pytest.mark.parametrize("case", SHARDED_CASES)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "Manual"])
@pytest.mark.devices
def test_sharded_batch_is_not_gathered(case, axis_type):
    function, weights, width = SHARDED_CASES[case]
    index, x = jnp.arange(2048) ** 2 // 500_000 % 4, sample_normal(2048, width)

    def map_sharded(function, *args):
        specs = dict(in_specs=(jax.P(), jax.P("d"), jax.P("d")), out_specs=jax.P("d"))
        run_shard = partial(map_vectorized, function)
        return (jax.shard_map(run_shard, **specs) if axis_type == "Manual" else run_shard)(*args)

    @partial(jax.jit, static_argnums=0)
    def compute_value_and_gradient(mapper, *args):
        return mapper(function, *args), compute_gradient(mapper, function, *args)

    expected = compute_value_and_gradient(map_sequentially, weights, index, x)
    mesh_type = getattr(jax.sharding.AxisType, axis_type.replace("Manual", "Auto"))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(mesh_type,))):
        args = jax.device_put(weights, jax.P()), *jax.device_put((index, x), jax.P("d"))
        compiled = compute_value_and_gradient.lower(map_sharded, *args).compile()
        actual = jax.device_get(compiled(*args))
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-to-all", "collective-permute"))
    assert_close(actual, expected, rtol=1e-3)
