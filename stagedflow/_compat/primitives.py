"""Distinguishing JAX's primitives from others of the same name, and reading an equation's metadata."""

import sys
from pathlib import Path

import jax
from jax._src.lax.linalg import geqrf_p as geqrf_p
from jax.extend.core import DebugInfo, Primitive

from stagedflow._compat.jaxprs import JAXPR_TYPES, Eqn, Jaxpr, as_closed
from stagedflow._compat.proxies import ProxyPrimitive, unwrap_primitive
from stagedflow._compat.version import JAX

_PRIMITIVE_MODULES = tuple(
    f"jax._src.{name}"
    for name in (
        *("core", "ad_util", "ad_checkpoint", "pjit", "dispatch", "custom_derivatives", "hijax", "ffi", "lax.", "prng"),
        *("random", "state.primitives", "callback", "debugging", "checkify", "shard_map", "export.shape_poly"),
    )
)
_JAX_PRIMITIVE_NAMES: dict[Primitive, str] = {
    value: value.name
    for name, module in list(sys.modules.items())
    if name.startswith(_PRIMITIVE_MODULES)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
_JAX_SOURCE_DIRECTORY = Path(jax.__file__).parent / "_src"
_NUMERICAL_DIRECTORIES = tuple(str(_JAX_SOURCE_DIRECTORY / part) for part in ("nn", "numpy", "scipy", "ops", "lax"))
# JAX's high-level primitives that are equivalent to an ordinary one, by class.
_HIGH_PRIMITIVE_NAMES = {
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
    "RematTraced": "remat2",
    "CheckpointName": "name",
    **dict.fromkeys(["SearchSorted", "Nonzero", "Einsum", "Ldexp", "Frexp"], "numpy_function"),
}


def get_jax_name(primitive: Primitive) -> str | None:
    """Return the name of one of JAX's primitives, or of the one that `primitive` wraps. None for a third party's."""
    if isinstance(primitive, ProxyPrimitive):
        return get_jax_name(primitive.original)
    # The sparse primitives are in a module that the user may import later, or never.
    if (
        primitive.name.startswith("bcoo_")
        and getattr(sys.modules.get("jax.experimental.sparse.bcoo"), f"{primitive.name}_p", None) is primitive
    ):
        return primitive.name
    if (name := _JAX_PRIMITIVE_NAMES.get(primitive)) is None and (
        wrapped := unwrap_primitive(primitive)
    ) is not primitive:
        return get_jax_name(wrapped)
    return name


def get_jax_primitive(name: str) -> Primitive:
    """For a private primitive whose module differs between JAX versions."""
    return next(primitive for primitive, other_name in _JAX_PRIMITIVE_NAMES.items() if other_name == name)


def unpack_high_primitive(eqn: Eqn) -> tuple[str | None, list[Jaxpr]]:
    """For a `call_hi_primitive`, return the name of the equivalent ordinary primitive, and the jaxprs that it calls."""
    inner = eqn.params["_prim"]
    name = _HIGH_PRIMITIVE_NAMES.get(type(inner).__name__) if type(inner).__module__.startswith("jax._src.") else None
    if name in ("custom_vjp_call", "custom_jvp_call", "remat2"):
        return name, [as_closed(inner.traced.jaxpr if hasattr(inner, "traced") else inner.jaxpr)]
    return name, []


def get_subjaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Return every jaxpr that `eqn` may run, in the order of its parameters' names."""
    if eqn.primitive.name == "call_hi_primitive":
        return unpack_high_primitive(eqn)[1]
    values = [value for _, value in sorted(eqn.params.items())]
    flat = [item for value in values for item in (value if isinstance(value, tuple | list) else (value,))]
    return [as_closed(item) for item in flat if isinstance(item, JAXPR_TYPES)]


def get_checkpoint_name(eqn: Eqn) -> str:
    """Return the name of a `checkpoint_name` equation, in either of its forms."""
    return str(eqn.params["_prim"].name if "_prim" in eqn.params else eqn.params["name"])


def _is_in_numerical_library(debug: DebugInfo) -> bool:
    return debug.func_src_info.partition(" at ")[2].startswith(_NUMERICAL_DIRECTORIES)


def is_jax_function(custom_jvp: Eqn) -> bool:
    """Whether the function under a `custom_jvp_call` is one of JAX's own, such as `relu`. Its rule may not be."""
    return "call_jaxpr" in custom_jvp.params and _is_in_numerical_library(
        custom_jvp.params["call_jaxpr"].jaxpr.debug_info
    )


def trace_jvp_rule(custom_jvp: Eqn) -> Jaxpr | None:
    """Trace the rule of a `custom_jvp_call` with a tangent for every argument. Returns None if the rule raises."""
    arg_count = len(custom_jvp.invars) - custom_jvp.params["num_consts"]
    try:
        return as_closed(custom_jvp.params["jvp_jaxpr_fun"].call_wrapped(*[False] * arg_count)[0])
    except Exception:  # a rule may raise anything, to forbid a derivative that has not been requested
        return None


def has_jax_rule(custom_jvp: Eqn) -> bool:
    return "jvp_jaxpr_fun" in custom_jvp.params and _is_in_numerical_library(
        custom_jvp.params["jvp_jaxpr_fun"].debug_info
    )


def has_compilation_constraints(jit: Eqn) -> bool:
    """Whether a `jit` equation specifies a sharding, a layout, inlining or compiler options."""
    params = jit.params
    has_sharding = any(
        isinstance(s, jax.sharding.Sharding) for s in (*params["in_shardings"], *params["out_shardings"])
    )
    has_layout = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return has_sharding or has_layout or "XLA" in str(params["inline"]) or bool(params["compiler_options_kvs"])


def has_default_context(eqn: Eqn) -> bool:
    """Whether `eqn` was staged outside `compute_on` and `set_xla_metadata`."""
    if eqn.ctx.xla_metadata:
        return False
    if JAX < (0, 12):
        return eqn.ctx.compute_type is None  # type: ignore[attr-defined]  # removed in 0.12
    return eqn.ctx.configs[_COMPUTE_ON_INDEX] is None


if JAX >= (0, 12):
    from jax._src.config import jaxpr_eqn_ctx_names

    _COMPUTE_ON_INDEX = list(jaxpr_eqn_ctx_names()).index("compute_on_context_manager")


def is_in_device_memory(aval: jax.core.ShapedArray) -> bool:
    return aval.memory_space is jax.memory.Space.Device
