"""A kernel is native code inside an executable, and must behave as the rest of it does."""

import concurrent.futures
import gc
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable

import stagedflow as sf
from stagedflow._compat.properties import cached_property
from stagedflow._compiler.cpu import loader
from tests.kernels.helpers import assert_same
from tests.kernels.programs import assert_matches_lax, count_kernels, decay, decay_batch, run_with_kernels

# Large enough to run on several threads.
XS = np.linspace(0, 50, 20_003, dtype="f4")

DESERIALIZE_SCRIPT = """
import pickle, sys
import jax, numpy as np
from jax.experimental import serialize_executable
import stagedflow

with open(sys.argv[1], "rb") as file:
    parts, xs, expected = pickle.load(file)
loaded = serialize_executable.deserialize_and_load(*parts)
np.testing.assert_array_equal(loaded(0.75, xs)[1], expected)
loaded(0.9999, xs)  # The process exits while this runs.
"""


def run_on_lax(rate, xs):
    return jax.jit(decay_batch, static_argnums=2)(rate, xs, lax)


def test_donated_operands():
    def reverse_repeatedly(x):
        return sf.fori_loop(0, 3, lambda _, x: x[::-1] + 1, x)

    f, x = jax.jit(jax.vmap(reverse_repeatedly), donate_argnums=0), np.arange(37 * 5, dtype="f4").reshape(37, 5)
    assert count_kernels(f.lower(x))
    donated = jnp.array(x)
    np.testing.assert_array_equal(f(donated), x[:, ::-1] + 3)
    assert donated.is_deleted()


@pytest.mark.parametrize("device_count", [1, pytest.param(4, marks=pytest.mark.devices)])
def test_shard_map(device_count):
    mesh = jax.make_mesh((device_count,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

    def run(flow, rate, xs):
        def run_shard(rate, xs):
            def iterate(x):
                return flow.fori_loop(0, 9, lambda _, y: jnp.sin(y * rate), x)

            return jax.vmap(iterate)(xs)

        return jax.shard_map(run_shard, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))(rate, xs)

    assert_matches_lax(run, 0.75, XS[:68], min_kernel_count=int(device_count == 1))


def test_debug_nans_ignores_inactive_batch_elements():
    def iterate_log(count, x):
        return sf.fori_loop(0, count, lambda _, y: jnp.log(y), x)

    f = jax.jit(jax.vmap(iterate_log))
    counts, xs = np.array([0, 1, 2], "i4"), np.array([-1, 0.5, 20], "f4")
    with jax.debug_nans():
        assert count_kernels(f.lower(counts, xs))
        np.testing.assert_allclose(f(counts, xs), [-1, np.log(0.5), np.log(np.log(20))], 1e-6)
        with pytest.raises(FloatingPointError):
            f(counts + 1, xs).block_until_ready()


def test_calls_from_many_threads_give_the_same_bits():
    def compute_loss(rate, xs):
        """The kernel needs scratch memory, and the gradient is summed over the batch."""
        step = lambda row, _: (jnp.sin(jnp.roll(row, 1) * rate), None)
        return jax.vmap(lambda x: sf.scan(step, x + jnp.arange(40.0), length=6)[0].sum())(xs).sum()

    f, rates = jax.jit(jax.value_and_grad(compute_loss)), [0.5, 0.9, 1.1]
    assert count_kernels(f.lower(0.5, XS[:1003]))
    run = lambda rate: jax.device_get(f(rate, XS[:1003]))
    expected = list(map(run, rates))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(run, rates * 8)), expected * 8)


def test_threads_compile_kernels_concurrently():
    def compile_and_run(increment):
        def accumulate(count):
            return sf.fori_loop(0, count, lambda _, y: y + increment, 0)

        return run_with_kernels(jax.vmap(accumulate), np.arange(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compile_and_run, range(4))), [k * np.arange(20, dtype="i4") for k in range(4)])


@pytest.mark.parametrize("batch_size", [3, 200_000])
def test_every_thread_treats_denormals_as_xla_does(batch_size):
    def underflow(flow, xs):
        def multiply_repeatedly(x):
            return flow.fori_loop(0, 40, lambda _, y: y * x, np.float32(1e-30))

        return jax.vmap(multiply_repeatedly)(xs)

    assert_matches_lax(underflow, np.full(batch_size, 0.5, "f4"), rtol=0)
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.cpu
def test_a_serialized_executable_runs_where_stagedflow_is_only_imported(tmp_path):
    lowered = jax.jit(decay_batch).lower(0.75, XS)
    assert count_kernels(lowered)
    compiled, path = lowered.compile(), tmp_path / "executable"
    path.write_bytes(pickle.dumps((serialize_executable.serialize(compiled), XS, np.asarray(compiled(0.75, XS)[1]))))
    subprocess.run([sys.executable, "-c", DESERIALIZE_SCRIPT, path], check=True, timeout=120)


@pytest.mark.cpu
def test_code_is_freed_with_its_executable():
    def count_loaded_kernels():
        gc.collect()
        return loader.LOADER.free_released_kernels()

    initial_count = count_loaded_kernels()
    compiled = jax.jit(lambda xs: decay_batch(0.625, xs)).lower(XS[:33]).compile()
    assert count_loaded_kernels() == initial_count + 1
    assert_same(compiled(XS[:33]), run_on_lax(0.625, XS[:33]), 1e-4)
    del compiled
    assert count_loaded_kernels() == initial_count


@pytest.mark.parametrize("program", [decay_batch, lambda rate, xs: decay(sf, rate, xs[-1])])
def test_an_export_is_plain_stablehlo(program):
    f = jax.jit(program)
    expected = run_with_kernels(f, 0.75, XS[::999])
    exported = jax.export.export(f)(0.75, XS[::999])
    assert "stagedflow_kernel" not in exported.mlir_module()
    assert_same(exported.call(0.75, XS[::999]), expected, 1e-4)
    assert count_kernels(f.lower(0.75, XS[::999]))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "step",
    [
        lambda x, i, a, b: (a.at[i].add(b[i + 1]), b.at[0].set(a[i])),
        lambda x, i, a, b: (b[::-1], a + 1),
        lambda x, i, a, b: (a + x[::-1], jnp.roll(b, 1)),
    ],
)
def test_a_result_aliases_its_operand(step):
    """An initial carry is also read after the loop, passed twice, or captured by the body."""

    def program(flow, x, y):
        def run(*init):
            return flow.fori_loop(0, 3, lambda i, carry: step(x, i, *carry), init)

        return run(x, y), run(x + 1, y + 2), run(y, y), y

    assert_matches_lax(program, XS[:2000], XS[-2000:], rtol=0)


def test_threads_evaluate_one_cached_property_concurrently():
    barrier = threading.Barrier(2, timeout=30)

    class Node:
        @cached_property
        def index(self):
            return barrier.wait()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda node: node.index, [Node(), Node()])) == [0, 1]
