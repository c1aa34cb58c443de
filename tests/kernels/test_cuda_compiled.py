"""Programs compiled for an H100 without a GPU. These tests need `jax[cuda13]` 0.11 or later, and run no kernel."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import topologies

import stagedflow as sf
from stagedflow._compiler.cuda import cooperative, ptx, self_check
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.cuda.runtime import create_thread_program
from stagedflow._compiler.schedule import gpu_candidates
from stagedflow._compiler.schedule.gpu_cost import get_spilled_fraction
from stagedflow._compiler.schedule.selection import find_candidates
from tests.kernels import gpu_form, test_cuda_groups
from tests.kernels.test_cuda_form import PROGRAMS, decay_vector, draw_normal, simulate_oscillator

pytestmark = pytest.mark.skipif(not gpu_form.PTXAS or jax.__version_info__ < (0, 11), reason="it needs jax[cuda13]")

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84942979072  l2_cache_size: 52428800  memory_bandwidth: 3352320000000
}
"""


def compile_for_h100(f, *args):
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.sharding.make_single_device_sharding(device)
    to_abstract = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    return jax.jit(f).lower(*jax.tree.map(to_abstract, args)).compile().as_text()


@pytest.fixture
def kernels(monkeypatch):
    """Record the LLVM IR and the PTX of each compiled kernel."""
    recorded, compile_ptx = [], ptx.compile_ptx

    def record_and_compile(text, input_count, output_count):
        recorded.append((text, compile_ptx(text, input_count, output_count)[1]))
        return compile_ptx(text, input_count, output_count)

    monkeypatch.setattr(ptx, "compile_ptx", record_and_compile)
    return recorded


def assert_only_kernels(text, kernels, max_spilled_bytes=0):
    assert " while(" not in text and (ptx.TARGET in text or cooperative.TARGET in text) and kernels
    for _, code in kernels:
        assert ".target sm_90" in code and not re.search(r"\b(add|sub|mul)\.f(32|64)|\.ftz\b", code)
        assert gpu_form.count_spilled_bytes(code) <= max_spilled_bytes


def compute_likelihood(flow, transition, ys):
    def step(state, y):
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + jnp.eye(3)
        gain = jax.scipy.linalg.solve(covariance + jnp.eye(3), covariance, assume_a="pos").T
        return (mean + gain @ (y - mean), covariance - gain @ covariance), (y - mean) @ (y - mean)

    return flow.scan(step, (jnp.zeros(3), jnp.eye(3)), ys)[1].sum()


def compute_likelihood_gradient(flow, transition, ys):
    return jax.grad(compute_likelihood, 1)(flow, transition, ys)


def compute_while_gradients(flow, xs):
    def compute_loss(x):
        return decay_vector(flow, 0.5, x)[1].sum()

    return jax.vmap(jax.grad(compute_loss))(xs)


GRADIENT_PROGRAMS = {
    "the gradient of a filter": (compute_likelihood_gradient, (draw_normal(3, 3), draw_normal(500, 3))),
    "the gradients of while loops": (compute_while_gradients, (draw_normal(1000, 3),)),
}


@pytest.mark.parametrize("name", PROGRAMS | GRADIENT_PROGRAMS)
def test_no_loop_remains_and_no_register_spills(kernels, name):
    program, args = (PROGRAMS | GRADIENT_PROGRAMS)[name]
    assert_only_kernels(compile_for_h100(functools.partial(program, sf), *args), kernels)


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("name", test_cuda_groups.PROGRAMS)
def test_every_schedule_assembles_for_its_gpu_and_for_a_newer_one(name, capability, monkeypatch):
    monkeypatch.setattr(gpu_candidates, "_MIN_GRID_WORK", 0)
    function, args = test_cuda_groups.PROGRAMS[name]
    backend = CudaBackend(test_cuda_groups.SMALL_GPU._replace(compute_capability=capability))
    kernels = [kernel for _, kernel in find_candidates(test_cuda_groups.trace_program(function, *args), backend)]
    for kernel in {(x.schedule.blocks_per_tile, x.schedule.uses_tensor_cores): x for x in kernels}.values():
        counts = len(kernel.program.args), len(kernel.program.results) + 1
        _, code = ptx.compile_ptx(create_thread_program(kernel, [True] * sum(counts)), *counts)
        assert (".reqnctapercluster 8" in code) == kernel.schedule.is_cluster
        assert ("mma.sync" in code) == kernel.schedule.uses_tensor_cores
        for architecture in {capability, 100 if capability == 90 else capability}:
            gpu_form.count_spilled_bytes(code, f"sm_{architecture}")


def test_a_large_state_gets_a_cooperative_launch(kernels):
    text = compile_for_h100(lambda x: sf.fori_loop(0, 999, lambda _, y: y / y.sum(), x), draw_normal(512, 512))
    assert_only_kernels(text, kernels)
    assert cooperative.TARGET in text


def test_optimize_makes_a_kernel_of_a_lax_loop(kernels):
    assert_only_kernels(
        compile_for_h100(jax.vmap(sf.optimize(lambda s: simulate_oscillator(lax, s, s))), draw_normal(100, 2)), kernels
    )


def test_a_vmapped_diffrax_solve_under_install(installed, kernels):
    diffrax = pytest.importorskip("diffrax")

    def solve(r):
        vector_field = lambda t, y, _: jnp.stack([10 * (y[1] - y[0]), y[0] * (r - y[2]) - y[1], y[0] * y[1] - 3 * y[2]])
        control = diffrax.PIDController(1e-5, 1e-5)
        problem = diffrax.ODETerm(vector_field), diffrax.Tsit5(), 0, 1, 0.01, jnp.ones(3)
        # JAX cannot lower the callback that would raise an error, unless a GPU is present.
        return diffrax.diffeqsolve(*problem, stepsize_controller=control, throw=False).ys

    assert_only_kernels(compile_for_h100(jax.vmap(solve), draw_normal(1000)), kernels)


def test_the_custom_call_has_the_launch_attributes(kernels):
    text = compile_for_h100(jax.vmap(lambda x: decay_vector(sf, 0.5, x)), draw_normal(100, 20))
    (call,), ((_, code),) = [line for line in text.splitlines() if ptx.TARGET in line], kernels
    sizes = dict(re.findall(r"\b((?:grid|block)_[xyz]|shared_mem_bytes) = (\d+) : i32", call))
    ones = dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], "1")
    assert sizes == {"grid_x": "100", "block_x": "32", "shared_mem_bytes": "80", **ones}
    name = re.search(r'\bname = "(\w+)"', call)[1]
    results, operands = re.search(r"= \((.*?)\) custom-call\((.*?)\)", call).groups()
    parameters = re.search(rf"\.entry {name}\((.*?)\)", code, re.DOTALL)[1]
    assert parameters.count(".param") == operands.count("%") + results.count("[")
    assert "f32[100,20]{1,0}" in results and "output_indices" not in call


@pytest.mark.parametrize("count", [4, 24])
def test_the_estimate_of_spills_agrees_with_ptxas(kernels, monkeypatch, count):
    monkeypatch.setattr(CudaBackend, "min_speedup", 0)
    launch = mock.create_autospec(CudaBackend.launch, side_effect=CudaBackend.launch)
    monkeypatch.setattr(CudaBackend, "launch", launch)
    step = lambda _, xs: [x * y + 1 for x, y in zip(xs, xs[1:] + xs[:1], strict=True)]
    compile_for_h100(lambda xs: sf.fori_loop(0, 100, step, xs), [np.ones(16, "f4")] * count)
    ((_, code),) = kernels
    assert (
        (get_spilled_fraction(launch.call_args.args[1]) > 0)
        == (gpu_form.count_spilled_bytes(code) > 0)
        == (count == 24)
    )


def test_a_64_bit_shift_compares_the_full_shift_amount(kernels):
    with jax.enable_x64():
        compile_for_h100(lambda x, n: sf.fori_loop(0, 99, lambda _, y: (y << n) + 1, x), *np.ones((2, 1), "u8"))
    ((_, code),) = kernels
    assert re.search(r"setp\.\w+\.[usb]64.*, 6[34];", code)


def test_no_store_takes_the_low_bits_of_a_float(kernels):
    step = lambda x, _: (x * x + 1, lax.bitcast_convert_type(x * x + 1, np.uint8))
    assert_only_kernels(compile_for_h100(lambda x: sf.scan(step, x, length=99)[1], draw_normal()), kernels)
    stored = re.findall(r"st\.[\w.]*8\s+\[.*\], (%[a-z]+)", kernels[0][1])
    assert stored and set(stored) == {"%low"}


def test_a_sampler_is_unchanged_if_kernels_are_unavailable(monkeypatch):
    monkeypatch.setattr(self_check, "find_failure", lambda create_backend: "it failed")
    draw = lambda key: jax.random.gamma(key, 2.0, (1000,))
    lower_for_cuda = lambda f: jax.jit(f).trace(jax.random.key(0)).lower(lowering_platforms=("cuda",)).as_text()
    assert lower_for_cuda(sf.optimize(draw)).count("stablehlo.while") == lower_for_cuda(draw).count("stablehlo.while")


def iterate_large_dot(flow, x):
    return flow.fori_loop(0, 50, lambda _, h: jnp.tanh(h @ jnp.tile(x, (8, 8))), jnp.tile(x, (8, 8)))


def decay_large_carries(flow, x):
    return jax.vmap(lambda row: decay_vector(flow, 0.5, jnp.tile(row, 20000)))(x)


@pytest.mark.parametrize(("program", "extra_launch_count"), [(iterate_large_dot, 0), (decay_large_carries, 1)])
def test_a_loop_compiled_by_xla_has_about_the_launch_count_of_lax(program, extra_launch_count):
    """A vmapped while loop evaluates its predicate once per step, not twice, and XLA may fuse that differently."""
    lax_hlo, stagedflow_hlo = (
        compile_for_h100(functools.partial(program, flow), draw_normal(256, 256)) for flow in (lax, sf)
    )
    count_launches = lambda text: len(
        re.findall(r" (?:fusion|custom-call|conditional)\(", text.partition("\nENTRY")[0])
    )
    assert ptx.TARGET not in stagedflow_hlo
    assert 0 < count_launches(stagedflow_hlo) <= count_launches(lax_hlo) + extra_launch_count
