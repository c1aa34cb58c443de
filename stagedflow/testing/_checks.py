"""The checks of the conformance suite. Each compares an operation with its reference on one sample."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType, Mesh

from stagedflow.testing._case import TestCase, get_current_platform
from stagedflow.testing._sample import FlatFunction, Sample, Transform, grad, is_float, jvp, linearize, reduce_to_scalar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class CheckContext:
    test: TestCase
    operation: FlatFunction
    reference: FlatFunction
    sample: Sample
    samples: Sequence[Sample]
    devices: Sequence[jax.Device]

    @property
    def actual(self) -> FlatFunction:
        return self.sample.bind(self.operation)

    @property
    def expected(self) -> FlatFunction:
        return self.sample.bind(self.reference)

    def make_batch_elements(self) -> list[list[Array]]:
        """Return the arrays of at least three batch elements: compatible samples, and copies with scaled floats."""
        if not self.sample.arrays:
            self.test.skipTest("the sample has no arrays to map over")
        compatible = [other.arrays for other in self.samples if self.sample.is_batchable_with(other)]
        scale_floats = lambda arrays, i: [x * (1 + i / 16) if is_float(x) else x for x in arrays]
        return [scale_floats(compatible[i % len(compatible)], i) for i in range(max(3, len(compatible)))]

    def record_call_order(self) -> list[int]:
        """Return the ids of the sample's functions, in the order in which the reference calls them."""
        called: list[int] = []
        self.sample.bind(self.reference, _make_call_hook(called.append))(*self.sample.arrays)
        return called

    def compare(self, actual: FlatFunction, expected: FlatFunction, arrays: Sequence[Array] | None = None) -> None:
        arrays = self.sample.arrays if arrays is None else arrays
        self.test.assertTreesClose(actual(*arrays), expected(*arrays))

    def require_functions(self) -> None:
        if not any(map(callable, self.sample.leaves)):
            self.test.skipTest("the sample has no function among its arguments")


Check = Callable[[CheckContext], None]


def _identity(f: FlatFunction) -> FlatFunction:
    return f


def _stack_trees(trees: Sequence[T], axis: int = 0) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


def _map_in_python(f: FlatFunction) -> FlatFunction:
    return lambda *arrays: _stack_trees([f(*element) for element in zip(*arrays, strict=True)])


def make_transform_check(transform: Transform, reference_transform: Transform | None = None) -> Check:
    """Check the operation under `transform` against the reference under `reference_transform`, or else `transform`."""
    return lambda context: context.compare(
        transform(context.actual), (reference_transform or transform)(context.expected)
    )


def make_batch_check(transform: Transform, reference_transform: Transform) -> Check:
    return lambda context: context.compare(
        transform(context.actual), reference_transform(context.expected), _stack_trees(context.make_batch_elements())
    )


def _check_vmap_of_one_argument(context: CheckContext) -> None:
    """Batch each array in turn along its last axis, leaving the others unbatched."""
    elements, arrays = context.make_batch_elements(), context.sample.arrays
    for i in range(len(arrays)):
        bind_other_arrays = lambda f: lambda x: f(*arrays[:i], x, *arrays[i + 1 :])
        column = [element[i] for element in elements]
        actual = jax.jit(jax.vmap(bind_other_arrays(context.actual), in_axes=-1))(_stack_trees(column, -1))
        context.test.assertTreesClose(actual, _stack_trees([bind_other_arrays(context.expected)(x) for x in column]))


def _check_nested_vmap(context: CheckContext) -> None:
    elements = context.make_batch_elements()
    grid = _stack_trees([_stack_trees(elements), _stack_trees(elements[::-1])])
    context.compare(jax.jit(jax.vmap(jax.vmap(context.actual))), _map_in_python(_map_in_python(context.expected)), grid)


def _check_dce(context: CheckContext) -> None:
    expected = jax.tree.leaves(context.expected(*context.sample.arrays))
    for i in sorted({0, len(expected) - 1}) if expected else ():
        context.compare(jax.jit(lambda *arrays: jax.tree.leaves(context.actual(*arrays))[i]), lambda *_: expected[i])


def _check_closure_gradient(context: CheckContext) -> None:
    """Check the gradient with respect to a value that the functions close over."""
    context.require_functions()

    def compute_loss(f: FlatFunction, scale: Array) -> Array:
        scale_output = lambda y: y * scale.astype(y.dtype) if is_float(y) else y
        wrap = lambda g: lambda *args: jax.tree.map(scale_output, g(*args))
        return reduce_to_scalar(context.sample.bind(f, wrap)(*context.sample.arrays))

    make_gradient = lambda f: jax.grad(functools.partial(compute_loss, f))
    context.compare(jax.jit(make_gradient(context.operation)), make_gradient(context.reference), [jnp.ones(())])


def _make_call_hook(action: Callable[..., None], with_floats: bool = False) -> Transform:
    """Make each wrapped function first call `action` with its id, and its float arguments if `with_floats`."""
    function_ids = itertools.count(1)

    def wrap(g: FlatFunction) -> FlatFunction:
        function_id = next(function_ids)

        def wrapped(*args: object) -> object:
            action(function_id, *filter(is_float, jax.tree.leaves(args) if with_floats else ()))
            return g(*args)

        return wrapped

    return wrap


def make_ref_check(transform: Transform) -> Check:
    """Check that the functions update a shared Ref in the same order as in the reference."""

    def run_with_ref(context: CheckContext, f: FlatFunction, *arrays: Array) -> object:
        ref = jax.new_ref(jnp.uint32(1))
        record = lambda function_id: jax.ref.set(ref, (), ref[()] * 31 + function_id)
        return context.sample.bind(f, _make_call_hook(record))(*arrays), ref[()]

    def check(context: CheckContext) -> None:
        context.require_functions()
        actual, expected = (functools.partial(run_with_ref, context, f) for f in (context.operation, context.reference))
        context.compare(transform(actual), expected)

    return check


def make_effect_check(transform: Transform, emit: FlatFunction, with_floats: bool = False) -> Check:
    """Check that the functions' callbacks run as often, and in the same order, as the reference calls them."""

    def check(context: CheckContext) -> None:
        context.require_functions()
        actual: list[int] = []
        log = lambda function_id, *floats: emit(lambda *_: actual.append(function_id), *floats)
        logged = lambda *arrays: context.sample.bind(context.operation, _make_call_hook(log, with_floats))(*arrays)
        transform(logged)(*context.sample.arrays)
        jax.effects_barrier()
        context.test.assertEqual(
            actual, context.record_call_order(), "the functions' effects differ from the reference's"
        )

    return check


def _check_checkify(context: CheckContext) -> None:
    error, result = jax.jit(checkify.checkify(context.actual))(*context.sample.arrays)
    context.test.assertIsNone(error.get())
    context.test.assertTreesClose(result, context.expected(*context.sample.arrays))
    if called := context.record_call_order():
        failing = _make_call_hook(
            lambda function_id: checkify.check(jnp.array(function_id != called[-1]), "injected failure")
        )
        error, _ = checkify.checkify(context.sample.bind(context.operation, failing))(*context.sample.arrays)
        context.test.assertIn("injected failure", error.get() or "a failed check was lost")


def _make_mesh(context: CheckContext, axis_type: AxisType) -> Mesh:
    return Mesh(np.array(context.devices[:2]), ("batch",), axis_types=(axis_type,))


def _shard_inputs(f: FlatFunction, mesh: Mesh, spec: jax.P) -> FlatFunction:
    return lambda *arrays: jax.jit(f)(*jax.device_put(arrays, jax.NamedSharding(mesh, spec)))


def _check_shard_map(context: CheckContext) -> None:
    mesh = _make_mesh(context, AxisType.Auto)
    run_shard = lambda *blocks: jax.tree.map(lambda y: y[None], context.actual(*(block[0] for block in blocks)))
    sharded = jax.shard_map(run_shard, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    context.compare(
        jax.jit(sharded), _map_in_python(context.expected), _stack_trees(context.make_batch_elements()[: mesh.size])
    )


def _check_sharded_vmap(context: CheckContext) -> None:
    mesh = _make_mesh(context, AxisType.Auto)
    sharded = _shard_inputs(jax.vmap(context.actual), mesh, jax.P("batch"))
    context.compare(sharded, _map_in_python(context.expected), _stack_trees(context.make_batch_elements()[: mesh.size]))


def _check_explicit_sharding(context: CheckContext) -> None:
    """Check with shardings in the types: first with replicated arrays, then with a sharded batch axis."""
    # Use two elements even on one device, since JAX drops the sharding of a size-1 axis when it broadcasts.
    mesh, batch = _make_mesh(context, AxisType.Explicit), _stack_trees(context.make_batch_elements()[:2])

    def run_on_mesh(f: FlatFunction, spec: jax.P, *arrays: Array) -> object:
        with jax.set_mesh(mesh):
            return _shard_inputs(f, mesh, spec)(*arrays)

    context.compare(functools.partial(run_on_mesh, context.actual, jax.P()), context.expected)
    context.compare(
        functools.partial(run_on_mesh, jax.vmap(context.actual), jax.P("batch")),
        _map_in_python(context.expected),
        batch,
    )


def _export_and_call(f: FlatFunction) -> FlatFunction:
    """Export for the platform of the device under test, which may differ from JAX's default."""

    def exported(*arrays: Array) -> list[Array]:
        platforms = ["cuda", "rocm"] if get_current_platform() == "gpu" else [get_current_platform()]
        return jax.export.export(jax.jit(f), platforms=platforms)(*arrays).call(*arrays)

    return exported


def _check_no_leaks(context: CheckContext) -> None:
    with jax.checking_leaks(), jax.enable_checks(True):
        context.compare(jax.jit(context.actual), context.expected)
        context.compare(jvp(context.actual), jvp(context.expected))


def make_lowering_check(platform: str) -> Check:
    def check(context: CheckContext) -> None:
        exported = jax.export.export(jax.jit(context.actual), platforms=[platform])(*context.sample.arrays)
        expected = jax.tree.leaves(context.expected(*context.sample.arrays))
        context.test.assertEqual(
            [(a.shape, a.dtype) for a in exported.out_avals], [(y.shape, y.dtype) for y in expected]
        )
        if platform != "cpu":
            context.test.assertNotIn("xla_cpu", exported.mlir_module())

    return check


_debug_callback = functools.partial(jax.debug.callback, ordered=True)

DEVICE_CHECKS: dict[str, Check] = {
    "eager": make_transform_check(_identity),
    "jit": make_transform_check(jax.jit, _identity),
    "disable_jit": make_transform_check(jax.disable_jit(), _identity),
    "jvp": make_transform_check(jvp),
    "linearize": make_transform_check(lambda f: jax.jit(linearize(f)), linearize),
    "grad": make_transform_check(grad),
    "grad_of_jit": make_transform_check(lambda f: grad(jax.jit(f)), grad),
    "grad_of_closure": _check_closure_gradient,
    "jvp_of_grad": make_transform_check(lambda f: jax.jit(jvp(grad(f))), lambda f: jvp(grad(f))),
    "grad_of_jvp": make_transform_check(lambda f: jax.jit(grad(jvp(f))), lambda f: grad(jvp(f))),
    "grad_of_grad": make_transform_check(lambda f: jax.jit(grad(grad(f))), lambda f: grad(grad(f))),
    "grad_of_remat": make_transform_check(lambda f: jax.jit(grad(jax.checkpoint(f))), grad),
    "vmap": make_batch_check(jax.vmap, _map_in_python),
    "vmap_of_one_argument": _check_vmap_of_one_argument,
    "vmap_of_vmap": _check_nested_vmap,
    "vmap_of_grad": make_batch_check(lambda f: jax.jit(jax.vmap(grad(f))), lambda f: _map_in_python(grad(f))),
    "grad_of_vmap": make_batch_check(lambda f: jax.jit(grad(jax.vmap(f))), lambda f: grad(_map_in_python(f))),
    "dce": _check_dce,
    "refs": make_ref_check(_identity),
    "refs_under_jit": make_ref_check(jax.jit),
    "effects": make_effect_check(jax.jit, lambda callback: io_callback(callback, None, ordered=True)),
    # Under grad, JAX 0.10 moves a callback that takes no arguments out of a scan.
    "effects_under_grad": make_effect_check(lambda f: jax.jit(grad(f)), _debug_callback, with_floats=True),
    "checkify": _check_checkify,
    "shard_map": _check_shard_map,
    "sharded_vmap": _check_sharded_vmap,
    "explicit_sharding": _check_explicit_sharding,
    "export": make_transform_check(_export_and_call, _identity),
    "no_leaks": _check_no_leaks,
}
LOWERING_CHECKS: dict[str, Check] = {
    f"lowers_for_{platform}": make_lowering_check(platform) for platform in ("cpu", "cuda", "tpu")
}
