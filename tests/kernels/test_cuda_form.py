"""The GPU form of kernels, run on the CPU. `pytest tests/kernels --gpu-form threads` runs every test this way."""

import ctypes
import functools
import subprocess
import sys
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from stagedflow._compat import lowering
from stagedflow._compiler.codegen.scratch import ScratchAllocator
from stagedflow._compiler.cpu import jit, loader
from stagedflow._compiler.cuda import devices, ptx, self_check
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.cuda.runtime import create_thread_program
from stagedflow._compiler.frontend.library.subnormals import FUNCTIONS
from stagedflow._compiler.schedule import gpu_candidates
from stagedflow._compiler.schedule.schedule import Grid, Schedule
from tests.kernels import gpu_form, helpers
from tests.kernels import test_array_operations as arrays
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import assert_same
from tests.kernels.test_equinox import run_counted_loop

pytestmark = pytest.mark.cpu
MAX_THREADS = 2048


@pytest.mark.any_jax
@pytest.mark.parametrize("form", ["threads", "blocks", "grid"])
def test_operations_on_arrays_in_scratch_memory(use_gpu_form, form):
    use_gpu_form(form)
    a, b = (draw_array((21, 5, 7), "u4", seed).astype("f4") for seed in (0, 1))
    reductions = {name: arrays.REDUCTIONS[name] for name in ("sum", "any and all", "dots")}
    assert_matches_xla(
        reductions | {name: arrays.REARRANGEMENTS[name] for name in ("slice", "concatenate")},
        a,
        b,
        unbatched_indices=(1,),
    )
    assert_matches_xla(arrays.create_indexing_functions("clip"), a, arrays.draw_extreme_indices("i4", 6))


def test_each_scratch_byte_is_owned_by_one_thread():
    scratch, owners = ScratchAllocator(interleaved_threads=32), {}
    for dtype, size in [("f4", 3), ("u1", 5), ("f8", 2), ("i4", 7), ("i2", 1), ("?", 40), ("f4", 2)]:
        with scratch.enter_pin_scope():
            for buffer in [scratch.allocate(np.dtype(dtype), 32 * size, []) for _ in range(2)]:
                for byte in range(buffer.offset_bytes, buffer.end_bytes):
                    thread = (byte - buffer.offset_bytes) // buffer.dtype.itemsize % 32
                    assert owners.setdefault(byte, thread) == thread
    assert max(owners) < scratch.size_bytes


@pytest.fixture
def launches(monkeypatch):
    """Schedule CPU programs as for a GPU, and record the block count and thread count of each launch."""
    recorded, get_target = [], lowering._get_target

    def launch(program, operands, results):
        recorded.append((program.block_count, program.block_size))
        return gpu_form.launch(program, operands, results)

    convert_to_cuda = lambda target: target._replace(platforms=("cuda",)) if target.is_cpu else target
    monkeypatch.setattr(lowering, "_get_target", lambda ctx: convert_to_cuda(get_target(ctx)))
    monkeypatch.setattr(ptx, "launch", launch)
    monkeypatch.setattr(gpu_candidates, "MAX_GPU_THREADS", MAX_THREADS)
    yield recorded
    jax.clear_caches()


def decay_vector(flow, rate, x):
    def should_continue(state):
        count, y = state
        return (count < 9) & (abs(y[0]) > 0.1)

    def step(state):
        count, y = state
        return count + 1, y[::-1] * flow.cond(count % 2 == 0, lambda: rate, lambda: 0.9)

    return flow.while_loop(should_continue, step, (0, x))


def simulate_oscillator(flow, gains, start):
    step = lambda s, _: (s + 0.1 * jnp.array([s[1], jnp.tanh(gains @ s) - s[0]]), s @ s)
    return flow.scan(step, start, length=30)[1].sum()


def run_random_walk(flow, key_data, empty_array):
    step = lambda x, key: (x + jax.random.normal(key, (2,)), (x, empty_array))
    return flow.scan(step, jnp.zeros(2), jax.random.split(jax.random.wrap_key_data(key_data), 20))


def draw_normal(*shape):
    return draw_array(shape, "f4")


def decay_grid(flow, rates, xs):
    return jax.vmap(jax.vmap(functools.partial(decay_vector, flow), (None, 1)), (0, None), 1)(rates, xs)


def decay_rows(flow, xs):
    return jax.vmap(functools.partial(decay_vector, flow, 0.5))(xs)


def decay_normalized_rows(flow, xs):
    return jax.vmap(lambda x: decay_vector(flow, 0.5, x / (x @ x)))(xs)


def compute_gain_gradient(flow, gains, starts):
    def compute_loss(gains):
        return jax.vmap(functools.partial(simulate_oscillator, flow, gains))(starts).sum()

    return jax.grad(compute_loss)(gains)


def map_cumsum(flow, xs):
    return flow.map(jnp.cumsum, xs)


# Each program takes `sf` or `lax`, followed by these arguments.
PROGRAMS = {
    "nested vmaps": (decay_grid, (np.linspace(0.1, 0.9, 5, dtype="f4"), draw_normal(18, 13))),
    "more batch elements than threads": (decay_rows, (draw_normal(MAX_THREADS + 9, 1),)),
    "the gradient of an unbatched operand": (compute_gain_gradient, (draw_normal(2), draw_normal(70, 2))),
    "one loop, with an empty array": (run_random_walk, (np.uint32([0, 0]), draw_normal(0))),
    "a thread block per batch element": (decay_normalized_rows, (draw_normal(3, 50) / 20,)),
    "a map": (map_cumsum, (draw_normal(50, 5),)),
}


@pytest.mark.any_jax
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_the_results_of_lax(launches, name):
    program, args = PROGRAMS[name]
    actual, expected = (jax.jit(functools.partial(program, flow))(*args) for flow in (sf, lax))
    assert_same(actual, expected, rtol=1e-5)
    assert launches and all(block_count * thread_count <= MAX_THREADS for block_count, thread_count in launches)


@pytest.mark.parametrize(("batch_size", "matrix_size", "kernel_count"), [(3, 90, 3), (300, 4, 3), (300, 100, 0)])
def test_both_passes_of_a_gradient_are_kernels_or_neither_is(
    launches, installed, batch_size, matrix_size, kernel_count
):
    f = jax.vmap(jax.grad(run_counted_loop, 1), (0, None))
    jax.jit(f).lower(np.arange(batch_size) % 8, jnp.eye(matrix_size))
    assert len(launches) == kernel_count


def run_without_flushing(f, *operands):
    """XLA's threads flush subnormal numbers, so run the kernel on the calling thread."""
    kernel = gpu_form.convert_kernel(helpers.create_kernel(f, operands)[0])
    buffers = [*operands, np.empty_like(operands[0])]
    program = create_thread_program(kernel, [True] * len(buffers) + [False])
    engine = jit.load_object(gpu_form.compile_group_function(program, len(buffers)))
    entry_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    addresses = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
    for block in range(kernel.group_count):
        entry_type(engine.get_function_address(loader.ENTRY))(addresses, None, block)
    return buffers[-1]


REFERENCES = {
    **{"cbrt": np.cbrt, "exp2": np.exp2, "exp": np.exp, "expm1": np.expm1, "log": np.log},
    **{"log2": np.log2, "log1p": np.log1p, "sin": np.sin, "tan": np.tan, "tanh": np.tanh},
    **{"rsqrt": lambda x: 1 / np.sqrt(x)},
    **{"pow": np.power, "rem": np.fmod, "atan2": np.arctan2},
}


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "f4") for name in REFERENCES), *((name, "f8") for name in ("exp", "log", "pow", "rem"))],
)
@np.errstate(all="ignore")
def test_subnormal_arguments_and_results(name, dtype):
    info, reference = np.finfo(dtype), REFERENCES[name]
    # Some versions of JAX write these two in terms of exp and log.
    f = FUNCTIONS[name] if name in ("exp2", "log2") else getattr(lax, name)
    if np.finfo(np.longdouble).eps == info.eps:
        pytest.skip("NumPy has no wider float here")
    powers = np.linspace(info.minexp - info.nmant - 2, info.minexp + 2, 23)
    magnitudes = np.array(
        [*2.0**powers, *powers, *powers * np.log(2), 0, 0.3, 0.5, 1, 2, 3, 1e30, np.inf, np.nan], dtype
    )
    x = np.concatenate([magnitudes, -magnitudes])
    operands = [np.repeat(x, len(x)), np.tile(x, len(x))] if getattr(reference, "nin", 1) == 2 else [x]
    expected = reference(*(x.astype(np.longdouble) for x in operands)).astype(dtype)
    with jax.enable_x64():
        actual = run_without_flushing(f, *operands)
    np.testing.assert_allclose(actual, expected, rtol=3 * info.eps, atol=info.smallest_subnormal * (name != "rem"))


@pytest.fixture
def fake_gpu_device(monkeypatch):
    """Present the CPU as a GPU on which the self-check has not run yet."""
    monkeypatch.setattr(devices, "list_devices", lambda: jax.devices("cpu")[:1])
    self_check.find_failure.cache_clear()
    yield
    self_check.find_failure.cache_clear()


def count_halvings(flow, x):
    return flow.while_loop(lambda s: s[1] > 1, lambda s: (s[0] + 1, s[1] / 2), (0, x))[0]


def test_the_self_check_runs_once_and_even_under_install(installed, launches, fake_gpu_device):
    with warnings.catch_warnings(action="error"):
        assert [jax.jit(lambda x: count_halvings(lax, x))(x) for x in (9.0, 33.0)] == [4, 6]
    assert launches == [(2, 32), (2, 32), (1, 1), (1, 1)]


def test_a_refused_cooperative_launch_leaves_other_schedules_available(launches, fake_gpu_device, monkeypatch):
    launch, backend = ptx.launch, CudaBackend(gpu_form.H100._replace(is_present=True))
    monkeypatch.setattr(
        ptx, "launch", lambda program, *args: (fail_launch if program.is_cooperative else launch)(program, *args)
    )
    create_schedule = functools.partial(Schedule, Grid((), 0, 1), (), threads_per_tile=32)
    with pytest.warns(RuntimeWarning, match="loops that need 3 thread blocks"):
        assert "no such device code" in backend.find_unavailable_reason(create_schedule(blocks_per_tile=3))
    assert backend.find_unavailable_reason(create_schedule(blocks_per_tile=2, is_cluster=True)) is None


def test_the_self_check_runs_inside_a_shard_map(launches, fake_gpu_device):
    mesh = jax.make_mesh((1,), ("i",))
    count_per_shard = jax.shard_map(lambda x: count_halvings(sf, x[0])[None], in_specs=jax.P("i"), out_specs=jax.P("i"))
    with warnings.catch_warnings(action="error"), jax.set_mesh(mesh):
        x = jax.device_put(np.float32([9]), jax.P("i"))
        with jax.transfer_guard("disallow"):
            jax.jit(count_per_shard).lower(x)
    assert launches[:2] == [(2, 32), (2, 32)]


def test_the_self_check_runs_on_a_gpu_that_is_in_use(monkeypatch, fake_gpu_device):
    create_device = lambda peak: types.SimpleNamespace(memory_stats=lambda: {"peak_bytes_in_use": peak})
    for peaks, expected_index in [((0, 0, 0), 0), ((0, 256, 0), 1)]:
        available, checked_devices = list(map(create_device, peaks)), []
        monkeypatch.setattr(devices, "list_devices", lambda: available)
        monkeypatch.setattr(
            self_check, "_compare_with_xla", lambda backend, schedules, device: checked_devices.append(device)
        )
        assert self_check.find_failure.__wrapped__(CudaBackend) is None
        assert checked_devices == [available[expected_index]]


LATE_SELF_CHECK_SCRIPT = """
import threading, jax
from stagedflow._compiler.cuda import devices, ptx
from stagedflow._compiler.cuda.backend import CudaBackend
from tests.kernels import gpu_form
ptx.launch, devices.list_devices = gpu_form.launch, lambda: jax.devices("cpu")
report = lambda: print(CudaBackend().find_unavailable_reason())
threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()
"""


@pytest.mark.any_jax
@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread at shutdown")
def test_the_self_check_runs_after_the_main_thread_has_returned():
    command, root = [sys.executable, "-c", LATE_SELF_CHECK_SCRIPT], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "None", result.stderr


def fail_launch(*_):
    raise RuntimeError("no such device code")


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (fail_launch, "no such device code"),
        (lambda *a: [jnp.zeros(y.shape, y.dtype) for y in a[-1]], "differs from XLA's"),
    ],
)
def test_a_failed_self_check_leaves_loops_to_xla_with_one_warning(
    launches, fake_gpu_device, monkeypatch, launch, reason
):
    monkeypatch.setattr(ptx, "launch", launch)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert [jax.jit(lambda x: count_halvings(sf, x))(x) for x in (9.0, 33.0)] == [4, 6]
    assert len(caught) == 1
