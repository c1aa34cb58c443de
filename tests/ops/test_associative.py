"""`associative_scan` matches a sequential accumulation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagedflow as sf
from stagedflow._rules import recurrence
from tests.kernels.programs import count_kernels

RNG = np.random.default_rng(0)
VECTORS, MATRICES = RNG.normal(size=(5, 2)).astype(np.float32), RNG.normal(size=(4, 2, 2)).astype(np.float32)
ELEMENT_OPERATORS = {
    "sum": (lambda a, b: jnp.where(a @ a > b @ b, a, b), VECTORS),
    "index": (lambda a, b: jnp.where(a[0] > b[0], a, b), VECTORS),
    "stack": (lambda a, b: jnp.array([a[0] * b[0], a[1] * b[0] + b[1]]), VECTORS),
    "reverse": (lambda a, b: jnp.maximum(jnp.maximum(a, b), jnp.maximum(a, b)[::-1]), VECTORS[:4]),
    "dot": (jnp.dot, MATRICES),
    "gather": (lambda a, b: a[b], np.array([RNG.permutation(3) for _ in range(6)])),
    "cond": (lambda a, b: sf.cond(a > b, lambda: a, lambda: b), VECTORS[:, 0]),
}


@pytest.mark.parametrize("name", ELEMENT_OPERATORS)
def test_an_operator_on_single_elements(name):
    fn, elements = ELEMENT_OPERATORS[name]
    expected = list(itertools.accumulate(elements, jax.jit(fn)))
    assert_allclose(sf.associative_scan(fn, elements), expected, rtol=1e-5)


def test_single_elements_along_the_last_axis_in_reverse():
    fn, elements = ELEMENT_OPERATORS["stack"]
    expected = list(itertools.accumulate(elements, jax.jit(fn)))
    moved = sf.associative_scan(fn, np.moveaxis(elements[::-1], 0, -1), reverse=True, axis=-1)
    assert_allclose(np.moveaxis(moved, -1, 0)[::-1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(jnp.dot),
        lambda a, b: jnp.where(a.sum((1, 2))[:, None, None] > b.sum((1, 2))[:, None, None], a, b),
        lambda a, b: jnp.where(a[:, :1] > b[:, :1], a, b),  # which would also run on single elements
    ],
)
def test_an_operator_on_batches(fn):
    assert_allclose(
        sf.associative_scan(fn, MATRICES), jax.jit(lambda: jax.lax.associative_scan(fn, MATRICES))(), rtol=1e-5
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64, bool, jnp.uint8])
def test_elements_are_preserved_bitwise(dtype):
    elements = -np.array([0, 1, 0, 0, 2, 0], np.complex64)
    elements = elements if dtype is jnp.complex64 else (elements.real if dtype is not jnp.uint8 else -elements.real)
    elements = jnp.asarray(elements.astype(dtype))
    assert jax.jit(lambda x: sf.associative_scan(lambda _, b: b, x))(elements).tobytes() == elements.tobytes()


def test_prng_key_elements():
    keys = jax.random.wrap_key_data(np.arange(24, dtype=np.uint32).reshape(2, 3, 4), impl="rbg")
    assert (sf.associative_scan(lambda a, _: a, keys, axis=1) == keys[:, :1]).all()


def test_numpy_operator_works_outside_jit():
    assert_allclose(sf.associative_scan(np.maximum, VECTORS), np.maximum.accumulate(VECTORS))
    with pytest.raises(jax.errors.TracerArrayConversionError):
        jax.jit(lambda x: sf.associative_scan(np.maximum, x))(VECTORS)


def compose_affine(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def scan_with_numpy(combine, elements):
    """lax's tree over a list of elements, from its definition by the bits of each length."""

    def reduce_subtree(start, stop):
        middle = (start + stop) // 2
        return (
            elements[start] if start == middle else combine(reduce_subtree(start, middle), reduce_subtree(middle, stop))
        )

    prefixes = []
    for stop in range(1, len(elements) + 1):
        start = stop & (stop - 1)
        prefixes.append(combine(prefixes[start - 1], reduce_subtree(start, stop)) if start else reduce_subtree(0, stop))
    return np.array(prefixes)


def hash_pair(a, b):
    """It is neither associative nor commutative, so its result identifies the tree."""
    return (a * np.uint32(2654435761) + b) ^ (a >> 7)


@pytest.fixture(params=["sequential", "vectorized"])
def block_schedule(request, monkeypatch):
    monkeypatch.setattr(recurrence, "MIN_VECTORIZED_DISPATCHES", np.inf if request.param == "sequential" else 0)
    monkeypatch.setattr(recurrence, "MAX_CHEAP_SECONDS", np.inf if request.param == "sequential" else 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.cpu
@pytest.mark.usefixtures("block_schedule")
@pytest.mark.parametrize(("length", "reverse", "axis"), [(19, False, 1), (261, True, 1)])
def test_blocked_scan_uses_the_parallel_reduction_tree(length, reverse, axis):
    elements = np.random.default_rng(length).integers(2**32, size=(length, 2), dtype=np.uint32)
    order = slice(None, None, -1 if reverse else 1)
    operand = np.moveaxis(elements[order], 0, axis)
    lowered = jax.jit(lambda x: sf.associative_scan(hash_pair, x, reverse, axis)).lower(operand)
    assert count_kernels(lowered)
    assert_array_equal(np.moveaxis(lowered.compile()(operand), axis, 0)[order], scan_with_numpy(hash_pair, elements))


def test_the_tree_is_the_same_in_lax_and_under_vmap():
    elements = np.random.default_rng(0).integers(2**32, size=(39, 9), dtype=np.uint32)
    for flow in (jax.lax, sf):
        prefixes = jax.jit(jax.vmap(lambda x, flow=flow: flow.associative_scan(hash_pair, x), 1, 1))(elements)
        assert_array_equal(prefixes, scan_with_numpy(hash_pair, elements))


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 1024), ("float32", 2**16)])
def test_a_long_recurrence_does_not_stagnate(dtype, length):
    term = jnp.asarray(0.1, dtype)
    totals = jax.jit(lambda *xs: sf.associative_scan(compose_affine, xs)[1])(
        jnp.ones(length, dtype), jnp.full(length, term)
    )
    expected = float(term) * np.arange(1, length + 1)
    assert_allclose(np.asarray(totals, float), expected, rtol=3 * float(jnp.finfo(dtype).eps))


def test_the_gradient_of_a_long_recurrence_does_not_stagnate():
    ones = jnp.ones(1024, jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: sf.associative_scan(compose_affine, (ones, x))[1].sum()))(ones)
    assert_allclose(np.asarray(gradient, float), np.arange(1024, 0, -1), rtol=2**-6)


@pytest.mark.usefixtures("block_schedule")
def test_the_gradient_of_blocks_in_reverse_with_a_tail():
    def compute_loss(flow, *operands):
        return (flow.associative_scan(compose_affine, operands, reverse=True, axis=1)[1] ** 2).real.sum()

    real, imaginary = np.random.default_rng(0).uniform(0.3, 0.7, (2, 2, 2, 17))
    operands = (real + 1j * imaginary).astype(np.complex64)
    actual, expected = (jax.jit(jax.grad(compute_loss, (1, 2)), static_argnums=0)(f, *operands) for f in (sf, jax.lax))
    assert_allclose(actual, expected, atol=1e-4)


def test_the_first_element_is_never_combined_with_itself():
    """The derivative of `hypot` at (0, 0) would be NaN."""
    elements = np.arange(20, dtype=np.float32)

    def compute_norm(x):
        return sf.associative_scan(lambda a, b: jnp.sqrt(a * a + b * b), x)[-2]

    expected = [*(elements[:-1] / np.linalg.norm(elements[:-1])), 0]
    assert_allclose(jax.jit(jax.grad(compute_norm))(elements), expected, rtol=1e-5)


@pytest.mark.cpu
def test_a_short_scan_fuses_into_the_kernel_of_an_enclosing_loop():
    def step(state, decays):
        return sf.associative_scan(compose_affine, (decays, state))[1], None

    lowered = jax.jit(lambda *args: sf.scan(step, *args)[0]).lower(jnp.ones(20), jnp.ones((5, 20)))
    assert count_kernels(lowered) == 1 and "stablehlo.while" not in lowered.as_text()


@pytest.mark.devices
@pytest.mark.usefixtures("block_schedule")
def test_blocks_with_explicit_and_manual_sharding():
    mesh, spec = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,)), jax.P(None, "i")
    terms = np.random.default_rng(0).normal(size=(22, 8)).astype(np.float32)
    run = lambda x: sf.associative_scan(compose_affine, (jnp.ones_like(x), x))[1]
    # The decays do not vary over the devices, and the terms do.
    run_local = lambda x: sf.associative_scan(compose_affine, (jnp.ones(x.shape), x))[1]
    with jax.set_mesh(mesh):
        for function in (run, jax.shard_map(run_local, in_specs=spec, out_specs=spec)):
            assert_allclose(jax.jit(function)(jax.device_put(terms, spec)), terms.cumsum(0), atol=1e-5)
