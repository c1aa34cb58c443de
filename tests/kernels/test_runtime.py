"""How a CPU kernel is dispatched, how many threads run it, and which buffers it updates in place."""

import dataclasses
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from stagedflow._compiler.cpu import custom_call, jit, loader
from stagedflow._compiler.schedule import candidates
from stagedflow._cost import host
from tests.kernels import guard_pages
from tests.kernels.helpers import assert_same, create_kernel, in_kernel
from tests.kernels.programs import count_kernels, run_with_kernels

pytestmark = pytest.mark.cpu

INTERRUPTED_SCRIPT = """
import os, signal, jax, numpy as np, stagedflow as sf
signal.signal(signal.SIGINT, signal.default_int_handler)
spin = jax.jit(jax.vmap(lambda x: sf.while_loop(lambda x: x[0] > 0, lambda x: x[::-1] * 0.5 + 1, x)))
try:
    result = spin(np.ones((1, 2048), "f4"))
    print("dispatched", flush=True)
    result.block_until_ready()
except KeyboardInterrupt:
    os._exit(0)
"""

# Chunk 0 sleeps. Each other chunk waits for up to 10 s until two have started, and writes whether they have.
RENDEZVOUS_KERNEL = """
declare i32 @usleep(i32)
@started = internal global i32 0
define void @chunk(ptr %buffers, ptr %scratch, i64 %chunk) {
  %result = load ptr, ptr %buffers
  %flag = getelementptr i8, ptr %result, i64 %chunk
  %is_first = icmp eq i64 %chunk, 0
  br i1 %is_first, label %first, label %arrive
first:
  store i8 1, ptr %flag
  call i32 @usleep(i32 1000)
  ret void
arrive:
  atomicrmw add ptr @started, i32 1 seq_cst
  br label %wait
wait:
  %polls = phi i32 [0, %arrive], [%next, %wait]
  %next = add i32 %polls, 1
  call i32 @usleep(i32 1000)
  %count = load atomic i32, ptr @started seq_cst, align 4
  %has_met = icmp eq i32 %count, 2
  %has_expired = icmp eq i32 %next, 10000
  %is_over = or i1 %has_met, %has_expired
  br i1 %is_over, label %end, label %wait
end:
  %byte = zext i1 %has_met to i8
  store i8 %byte, ptr %flag
  ret void
}
"""


def is_asynchronous(function, *args):
    return (
        jax.jit(function).lower(*args).compile().cost_analysis().get("flops", 0) >= custom_call.MIN_ASYNCHRONOUS_FLOPS
    )


def iterate(flow, x, count):
    return flow.fori_loop(0, count, lambda _, x: x * x * 0.25 + 0.5, x)


@pytest.mark.parametrize(("is_vmapped", "size"), [(False, 1), (False, 128), (False, 512), (True, 32), (True, 512)])
def test_dynamic_trip_count_is_dispatched_as_in_lax(is_vmapped, size):
    def create_function(flow):
        function = lambda x, count: iterate(flow, x, count)
        return jax.vmap(function) if is_vmapped else function

    args = np.ones(size, "f4"), np.full(size if is_vmapped else (), 3, "i4")
    assert count_kernels(jax.jit(create_function(sf)).lower(*args))
    assert is_asynchronous(create_function(sf), *args) == is_asynchronous(create_function(lax), *args) == (size == 512)


@pytest.mark.parametrize(("size", "count", "expected"), [(1, 10**8, True), (1, 100, False), (2048, 10, False)])
def test_static_trip_count_is_asynchronous_only_if_long(size, count, expected):
    assert is_asynchronous(lambda x: iterate(sf, x, count), np.ones(size, "f4")) == expected


def test_sigint_interrupts_endless_loop():
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED_SCRIPT], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"dispatched"
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()


@pytest.mark.skipif(host.get_host().core_count < 2, reason="XLA's thread pool needs a second core")
def test_slow_chunk_adds_a_worker():
    processor = host.get_host().processor
    kernel = loader.Kernel(
        jit.compile_object(RENDEZVOUS_KERNEL, processor), 3, 1, 0, processor.features, spare_workers=1
    )
    (flags,) = jax.jit(lambda: custom_call.bind_call(kernel, [], [jax.core.ShapedArray((3,), np.dtype("u1"))]))()
    assert flags.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_only_dynamic_trip_count_reserves_workers(monkeypatch, is_dynamic):
    kernels, bind_call = [], custom_call.bind_call
    four_core_host = dataclasses.replace(host.get_host(), core_count=4)
    monkeypatch.setattr(host, "get_host", lambda: four_core_host)
    monkeypatch.setattr(
        custom_call, "bind_call", lambda kernel, *args: kernels.append(kernel) or bind_call(kernel, *args)
    )

    def rotate(flow, count, row):
        return flow.fori_loop(0, count if is_dynamic else 3, lambda _, row: jnp.roll(row, 1) + 1, row)

    rows = np.arange(67 * 20, dtype="f4").reshape(67, 20)
    actual = in_kernel(lambda *args: rotate(lax, *args), (None, 0), width=8)
    expected = jax.jit(jax.vmap(lambda *args: rotate(lax, *args), (None, 0)))
    for count in (2, 20_000, 20_000, 0, 2):
        assert_same(actual(np.int32(count), rows), expected(np.int32(count), rows))
    assert [(kernel.workers, kernel.max_workers) for kernel in kernels] == [(1, 4 if is_dynamic else 1)]


def fill_row(flow, row):
    return flow.fori_loop(1, 9, lambda i, row: row.at[i].set(row[i - 1] + 1), row)


@pytest.mark.parametrize("shape", [(32, 2**18), (31, 2**18), (32, 2**16, 4), (2**19 + 3, 16), (4, 8, 2**18)])
def test_vmapped_loop_does_not_copy_donated_buffer(shape):
    function = jax.vmap(lambda row: fill_row(sf, row))
    function = jax.vmap(function) if shape[0] == 4 else function
    lowered = jax.jit(function, donate_argnums=0).lower(jax.ShapeDtypeStruct(shape, "f4"))
    assert count_kernels(lowered)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1 << 20


@pytest.mark.parametrize(
    ("batch_size", "width", "is_batch_minor"), [(19, 1, False), (16, 8, False), (19, 8, False), (19, 8, True)]
)
def test_aliased_operands_give_lax_results(monkeypatch, batch_size, width, is_batch_minor):
    """A batch element that ran twice on its own output would have other results."""
    monkeypatch.setattr(candidates, "_MIN_ALIASED_BATCH_BYTES", 0)

    def update(remaining, row, flags):
        def step(state):
            remaining, row, flags = state
            return remaining - 1, row.at[remaining].add(row[remaining + 1]), flags.at[remaining].set(~flags[0])

        return lax.while_loop(lambda state: state[0] > 0, step, (remaining, row, flags))

    rng = np.random.default_rng(0)
    counts, rows = rng.integers(0, 7, batch_size, "i4"), rng.random((batch_size, 900), "f4")
    args = counts, rows, rng.random((batch_size, 20)) < 0.5
    assert len(create_kernel(update, args, 0, width, is_batch_minor)[0].schedule.aliases) == 3
    with guard_pages.use_guard_pages():
        actual = in_kernel(update, 0, width, is_batch_minor)(*args)
    assert_same(actual, jax.jit(jax.vmap(update))(*args))


@pytest.mark.parametrize("in_axes", [0, 1, None])
def test_nested_vmaps_update_large_carry(in_axes):
    def create_function(flow):
        def update(rate, x):
            return flow.fori_loop(0, 3, lambda _, x: x * rate + 1, x)

        return jax.vmap(jax.vmap(update, (None, 0)), (0, in_axes))

    size = 2**18 + 5
    xs = np.arange(3 * size, dtype="f4").reshape({0: (3, size), 1: (size, 3), None: -1}[in_axes]) % 1024
    rates = np.float32([0.5, 1, 2])
    assert_same(run_with_kernels(create_function(sf), rates, xs), jax.jit(create_function(lax))(rates, xs))


@pytest.mark.skipif(not hasattr(jax.config, "jax_cpu_flush_subnormals"), reason="this JAX always flushes subnormals")
@pytest.mark.parametrize("batch_size", [None, 50_000])
def test_subnormals_follow_the_jax_setting(batch_size):
    """The same function objects run under each setting, eagerly and on several threads."""
    step = lambda _, state: (state[0] * 0.5, jnp.log(state[0]))
    function = lambda x: sf.fori_loop(0, 20, step, (x, x))
    function = jax.jit(jax.vmap(function)) if batch_size else function
    x = np.full(batch_size or (), 2.0**-120, "f4")
    try:
        for is_flushing in (True, False, True):
            jax.config.update("jax_cpu_flush_subnormals", is_flushing)
            half, logarithm = map(np.asarray, function(x))
            np.testing.assert_array_equal(half, np.float32(0 if is_flushing else 2.0**-140))
            np.testing.assert_allclose(logarithm, -np.inf if is_flushing else np.log(2.0**-139), rtol=1e-6)
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)
