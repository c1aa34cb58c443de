"""The inputs and the transformations of a case. A transformation wraps a function of a dict of arrays."""

import contextlib
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import stagedflow as sf
from tests.differential import interpreter
from tests.differential.flows import stack, unstack
from tests.differential.programs import FLOAT_KINDS, get_input_names

_SPECIAL_VALUES = [np.nan, np.inf, -np.inf, -0.0, -0.0, 0.0, 0.0]


def _draw_input(case, name):
    kind, rng = name[0], np.random.default_rng([case.data_seed, zlib.crc32(name.encode())])
    batch_shape = [
        layer.size for layer in case.layers[::-1] if layer.kind == "vmap" and name in (*layer.names, "element_index")
    ]
    if name == "element_index":
        return np.arange(math.prod(batch_shape), dtype=np.int32).reshape(batch_shape)
    shape, dtype = (*batch_shape, *case.shape_of(name)), case.dtype_of(name)
    if kind not in FLOAT_KINDS:
        # Sometimes all batch elements take one branch.
        upper_bound = {"k": 1 << 32, "z": 5}.get(kind, rng.choice([1, 12, case.row_count + 3], p=[0.1, 0.5, 0.4]))
        return np.asarray(rng.integers(upper_bound, size=shape) + (kind == "i") * rng.integers(-2, 2)).astype(dtype)
    x = rng.uniform(-1, 1, shape) + (1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else 0)
    if case.special_values:
        x = np.where(rng.random(shape) < rng.choice([0, 0.1, 0.5]), rng.choice(_SPECIAL_VALUES, shape), x)
    return np.asarray(x).astype(dtype)


def draw_inputs(case):
    return {name: _draw_input(case, name) for name in get_input_names(case.body, case.outputs)}


def select_boundary_elements(case, arrays, are_inputs):
    """Select the first and the last batch element along each vmap axis."""
    vmap_layers = [layer for layer in case.layers[::-1] if layer.kind == "vmap"]
    count_batch_axes = lambda name: sum(
        not are_inputs or name in (*layer.names, "element_index") for layer in vmap_layers
    )
    return {name: x[np.ix_(*[[0, -1]] * count_batch_axes(name))] for name, x in arrays.items()}


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 1


def _make_tangent(x):
    """Return a tangent or cotangent like `x`. A large constant would be slow to compile."""
    xp = np if x.size < 1000 else jnp
    return xp.cos(xp.arange(1, 1 + x.size, dtype=np.int32).astype(np.float32)).reshape(x.shape).astype(x.dtype)


def _bind_constant_inputs(layer, f, inputs):
    """Return `f` as a function of the inputs that `layer` differentiates, and those inputs."""
    return lambda primals: f(inputs | primals), {name: x for name, x in inputs.items() if name in layer.names}


def _apply_jvp(layer, f, inputs):
    g, primals = _bind_constant_inputs(layer, f, inputs)
    tangents = jax.tree.map(_make_tangent, primals)
    if layer.kind == "jvp":
        values, output_tangents = jax.jvp(g, [primals], [tangents])
    else:
        values, linear = jax.linearize(g, primals)
        output_tangents = linear(tangents)
    return {f"d({name})": x for name, x in output_tangents.items() if _is_float(x)} | (
        values if layer.keeps_values else {}
    )


def _apply_vjp(layer, f, inputs):
    g, primals = _bind_constant_inputs(layer, f, inputs)
    split_floats = lambda values: ({name: x for name, x in values.items() if _is_float(x)}, values)
    floats, vjp_function, values = jax.vjp(lambda primals: split_floats(g(primals)), primals, has_aux=True)
    (gradients,) = vjp_function(jax.tree.map(_make_tangent, floats))
    return {f"grad({name})": x for name, x in gradients.items()} | (values if layer.keeps_values else {})


def _apply_vmap(layer, f, inputs):
    get_batch_axis = lambda name: (
        (inputs[name].ndim - 1) * layer.last_axis if name in (*layer.names, "element_index") else None
    )
    moved = {
        name: jnp.moveaxis(x, 0, get_batch_axis(name)) if get_batch_axis(name) else x for name, x in inputs.items()
    }
    return jax.vmap(f, ({name: get_batch_axis(name) for name in inputs},))(moved)


def _map_in_python(flow, layer, f, inputs):
    mapped = {name: x for name, x in inputs.items() if name in (*layer.names, "element_index")}
    if layer.size:
        return stack([f(inputs | element) for element in unstack(mapped, layer.size)], None)
    event_count = len(flow.events)
    output_template = f(inputs | {name: np.zeros(x.shape[1:], x.dtype) for name, x in mapped.items()})
    del flow.events[event_count:]
    return stack([], output_template)


def _jit_on_two_devices(f):
    """Replicate on two devices. XLA may then partition the program, so the passes take other code paths."""
    replicated = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("devices",)), jax.P())
    return jax.jit(f, in_shardings=replicated)


@contextlib.contextmanager
def set_promotion(is_strict):
    with (
        jax.numpy_dtype_promotion("strict" if is_strict else "standard"),
        jax.numpy_rank_promotion("raise" if is_strict else "allow"),
    ):
        yield


def apply_layers(case, flow, optimizes=True):
    # The programs rely on promotion. The rules and passes, which mostly run later, must not.
    f = set_promotion(is_strict=False)(lambda inputs: interpreter.run_case(case, flow, inputs))
    for layer in case.layers:
        if layer.kind in ("jvp", "linearize", "grad"):
            f = functools.partial(_apply_vjp if layer.kind == "grad" else _apply_jvp, layer, f)
        elif layer.kind == "vmap":
            f = functools.partial(functools.partial(_map_in_python, flow) if flow.is_python else _apply_vmap, layer, f)
        elif not flow.is_python and (optimizes or layer.kind != "optimize"):
            wrap = {
                "jit": jax.jit,
                "checkpoint": jax.checkpoint,
                "optimize": sf.optimize,
                "devices": _jit_on_two_devices,
            }
            f = wrap[layer.kind](f)
    return f
