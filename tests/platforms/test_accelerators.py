"""Lowering for GPUs and TPUs, which needs no accelerator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import stagedflow as sf
from benchmarks import groups
from stagedflow.testing import TestCase

assert_close = TestCase().assertTreesClose

# One size of each: a program's name ends with it.
PROGRAMS = {
    name.rstrip("0123456789x "): f
    for group in groups.expand_families(["single_loops", "divergent_batches"])
    for name, f in reversed(groups.get_programs(group).items())
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_benchmark_lowers_for_cuda_and_tpu(name):
    f, args = PROGRAMS[name](sf)
    exported = jax.export.export(jax.jit(f), platforms=["cuda", "tpu"])(*args)
    assert "xla_cpu" not in exported.mlir_module()


def grow_until_limit(x):
    return sf.while_loop(lambda v: v.sum() < 50, lambda v: 1.5 * v + jnp.sin(v), x)


def run_scan(xs):
    return sf.scan(lambda c, x: (jnp.sin(c) + x, c), xs[0], xs)


def sum_rows(xs):
    return sf.fori_loop(0, xs.shape[0], lambda i, c: c + xs[i], xs[0])


def sum_until_limit(xs):
    return sf.scan_while(lambda c: c.sum() < 9, lambda c, x: (c + x, c), xs[0], xs)


SHAPE_POLYMORPHIC_PROGRAMS = {
    "scan": run_scan,
    "grad of scan": jax.grad(lambda xs: run_scan(xs)[1].sum()),
    "map": lambda xs: sf.map(jnp.cumsum, xs),
    "fori_loop": sum_rows,
    "scan_while": sum_until_limit,
    "grad of while": jax.grad(lambda xs: grow_until_limit(xs).sum()),
    "vmap of while": jax.vmap(grow_until_limit),
    "vmap of cond": jax.vmap(lambda x: sf.cond(x[0] > 1.2, grow_until_limit, jnp.cos, x)),
}


@pytest.mark.parametrize("name", SHAPE_POLYMORPHIC_PROGRAMS)
def test_symbolic_shapes(name):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), np.float32)
    exported = jax.export.export(jax.jit(SHAPE_POLYMORPHIC_PROGRAMS[name]), platforms=["cpu", "cuda", "tpu"])(shape)
    xs = jnp.linspace(1, 2, 15).reshape(5, 3)
    assert_close(exported.call(xs), SHAPE_POLYMORPHIC_PROGRAMS[name](xs))


def run_pallas_kernel(x_ref, out_ref):
    program = pallas.program_id(0)

    def add_row(i, total):
        return sf.cond(i % 2 == 0, lambda: total + x_ref[pallas.ds(i, 1)], lambda: total * 2)

    total = sf.fori_loop(0, 8, add_row, jnp.zeros((1, 128)))
    _, total = sf.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + 1), (0, total))
    total = sf.scan(lambda c, _: (sf.switch(program, [jnp.negative, jnp.abs], c), None), total, length=3)[0]
    out_ref[...] = jnp.broadcast_to(total, (8, 128))


def test_inside_a_pallas_kernel():
    x = jnp.ones((8, 128))
    call = lambda **options: pallas.pallas_call(
        run_pallas_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(1,), **options
    )
    assert_close(call(interpret=True)(x), jnp.full(x.shape, -33.0))
    assert "region" not in str(jax.make_jaxpr(call())(x))
    device = jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("d",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    ):
        assert "tpu_custom_call" in jax.export.export(jax.jit(call()), platforms=["tpu"])(x).mlir_module()


def lower_to_text(platform, f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def run_recurrence(flow, steps, weights, x):
    return flow.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, jnp.tanh(weights @ s[1])), (0, x))[1]


def create_ensemble(flow, batch_size, size):
    f = jax.vmap(lambda *xs: run_recurrence(flow, *xs), (0, None, 0))
    shapes = [((batch_size,), np.int32), ((size, size), np.float32), ((batch_size, size), np.float32)]
    return f, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)


@pytest.mark.parametrize(
    ("batch_size", "size", "is_kernel"),
    [
        (1, 3, True),
        (1000, 3, True),
        (1000, 20, True),
        (1000, 200, False),
        (100_000, 20, True),
        (100_000, 64, False),
        (10, 1024, False),
    ],
)
def test_cuda_gets_a_kernel_for_small_steps_or_large_batches(batch_size, size, is_kernel):
    text = lower_to_text("cuda", *create_ensemble(sf, batch_size, size))
    assert ("xla.gpu.ptx" in text, "stablehlo.while" in text) == (is_kernel, not is_kernel)


def test_cuda_gets_no_kernel_above_the_parameter_limit():
    def f(xs):
        return sf.fori_loop(0, 9, lambda _, xs: [x + 1 for x in xs], xs)

    assert "xla.gpu.ptx" not in lower_to_text("cuda", f, [np.float32(0)] * 260)


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_tpu_and_rocm_keep_the_loops_of_lax(platform):
    def create_scan(flow):
        def run_loop(xs):
            return flow.scan(lambda c, x: (jnp.sin(c) + x, c), xs[0], xs)

        return run_loop, np.ones((99, 3), "f4")

    for program in (create_scan, lambda flow: create_ensemble(flow, 1000, 3)):
        expected, actual = (lower_to_text(platform, *program(flow)) for flow in (jax.lax, sf))
        assert "custom_call" not in actual
        for name in ("while", "case", "sort", "gather", "scatter", "dot_general"):
            assert actual.count(f"stablehlo.{name}") == expected.count(f"stablehlo.{name}"), name
