"""The allow-list of the trace cache: library code whose result depends only on its arguments and JAX's configuration.

A closure fingerprint stops at listed code. It traverses all other Python code, and fails at native code such as `open`.
"""

import inspect
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np

from stagedflow._compat.runtime import JitFunction, NameScope


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALL_NAMES = None
# These perform I/O or access NumPy's print options.
_IMPURE_NAMES = _split_names(
    "load save savez fromfile get_printoptions set_printoptions printoptions array_repr array_str"
)
# The subset of NumPy that `jax.numpy` also implements.
_NUMPY_NAMES = frozenset(vars(jnp)) | _split_names("intp ascontiguousarray")
_BUILTIN_NAMES = _split_names(
    """abs all any bin bool bytes callable chr classmethod complex dict divmod enumerate filter float format frozenset
    getattr hasattr hex int isinstance issubclass iter len list map max min next object ord pow print property range
    repr reversed round set setattr slice sorted staticmethod str sum super tuple type zip __build_class__"""
)
_TRANSFORMATIONS = _split_names(
    """Array Ref ShapeDtypeStruct P NamedSharding checkpoint remat closure_convert custom_gradient custom_jvp custom_vjp
    default_matmul_precision device_put enable_x64 eval_shape fwd_and_bwd grad hessian jacfwd jacobian jacrev jit jvp
    linear_transpose linearize named_call named_scope new_ref pure_callback reshard shard_map typeof value_and_grad vjp
    vmap"""
)
_JAX_MODULES = _split_names(
    """numpy numpy.linalg numpy.fft lax lax.linalg nn nn.initializers random ops image tree tree_util dtypes ref
    scipy.linalg scipy.special scipy.signal scipy.fft scipy.ndimage scipy.sparse.linalg custom_batching ad_checkpoint"""
)
# For each package, the modules that export its pure functions and classes, and the exported names.
_EXPORTS: dict[str, dict[str, frozenset[str] | None]] = {
    "builtins": {
        "builtins": _BUILTIN_NAMES | {name for name in dir(sys.modules["builtins"]) if name.endswith("Error")},
    },
    "jax": {
        **{f"jax.{name}": _ALL_NAMES for name in _JAX_MODULES},
        "jax": _TRANSFORMATIONS,
        "jax.experimental": _split_names("io_callback"),
        "jax.sharding": _split_names("PartitionSpec NamedSharding get_abstract_mesh"),
    },
    "numpy": {"numpy": _NUMPY_NAMES, "numpy.linalg": _ALL_NAMES, "numpy.fft": _ALL_NAMES},
    **{name: {name: _ALL_NAMES} for name in ("math", "cmath", "itertools", "ml_dtypes", "numbers")},
    "_operator": {"operator": _ALL_NAMES},
    "_functools": {"functools": _split_names("reduce")},
    "functools": {"functools": _split_names("partial wraps")},
    "collections": {
        "collections": _split_names("OrderedDict defaultdict deque namedtuple"),
        "collections.abc": _ALL_NAMES,
    },
    "dataclasses": {"dataclasses": _split_names("replace fields asdict astuple is_dataclass FrozenInstanceError")},
    "copy": {"copy": _split_names("copy deepcopy")},
    "types": {"types": _split_names("SimpleNamespace")},
}
_EXPORTS["jaxlib"] = _EXPORTS["jax"]

# Prefixes of the modules in which all code is pure. `register_pure_package` adds to them.
_PURE_MODULES: tuple[str, ...] = (
    *("abc.", "enum.", "typing.", "jax._src.scipy.stats."),
    *(f"equinox.{name}." for name in _split_names("nn _module _filters _tree _jit _ad _vmap_pmap _compile_utils")),
)
# Nested functions of these modules, such as the result of `jax.vmap(f)`, are pure apart from their closures.
_PURE_WRAPPERS = (
    *("collections.", "dataclasses.", "reprlib.", "contextlib."),
    *(f"jax._src.{name}." for name in _split_names("api traceback_util ad_checkpoint custom_derivatives shard_map nn")),
    "jax._src.numpy.vectorize.",
)

# Pure objects by `id`. The strong references prevent reuse of an `id`.
pure_objects: dict[int, object] = {
    id(value): value
    for value in (
        *(types.NoneType, NameScope, types.MappingProxyType, inspect.Parameter.empty, jnp.s_, jnp.r_, jnp.c_),
        # These are exported under a name that differs from `__name__`.
        *(jax.debug.print, jax.debug.callback, jax.ref.get, jax.ref.set, jax.ref.swap, jax.ref.addupdate),
    )
}


def register_pure_package(package: str) -> None:
    """Declare that `package` is library code, and that its functions read no mutable global state."""
    global _PURE_MODULES
    _PURE_MODULES += (f"{package}.",)
    _EXPORTS.setdefault(package, {})


def is_library(module: str) -> bool:
    """Return whether `module` is library code, pure or not, whose objects live for the whole process."""
    return module.partition(".")[0] in _EXPORTS


def has_pure_code(f: types.FunctionType) -> bool:
    """Return whether `f` reads no state other than its closure, defaults and attributes."""
    module = f"{f.__globals__.get('__name__')}."
    return module.startswith(_PURE_MODULES) or (
        module.startswith(_PURE_WRAPPERS) and "<locals>" in f.__code__.co_qualname
    )


def is_pure(value: object) -> bool:
    """Return whether `value` is an allow-listed function or class, and if so record it in `pure_objects`."""
    if id(value) in pure_objects:
        return True
    # Check the type first, because reading an attribute of a user object may run user code.
    if not (isinstance(value, type) or (callable(value) and is_library(type(value).__module__))):
        return False
    module = "numpy" if type(value) is np.ufunc else getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _is_exported(value, module, name)):
        return False
    # A wrapper that is monkey-patched into a library has the library's `__module__`, but not its globals.
    if type(value) is types.FunctionType:
        defining_module = f"{value.__globals__.get('__name__')}."
        if not (is_library(defining_module) or defining_module.startswith((*_PURE_MODULES, *_PURE_WRAPPERS))):
            return False
    if type(value) is JitFunction:
        inner = vars(value)["__wrapped__"]
        if not getattr(inner, "__globals__", {}).get("__name__", "").startswith("jax."):
            return False
        pure_objects[id(inner)] = inner  # a wrapper such as `vmap(jnp.sin)` copies it with the other attributes
    pure_objects[id(value)] = value
    return True


def _is_exported(value: object, module: str, name: str) -> bool:
    if f"{module}.".startswith(_PURE_MODULES):
        exporters = [module]
    elif name in _IMPURE_NAMES:
        return False
    else:
        exports = _EXPORTS.get(module.partition(".")[0], {})
        exporters = [exporter for exporter, names in exports.items() if names is _ALL_NAMES or name in names]
    return any(vars(sys.modules[exporter]).get(name) is value for exporter in exporters if exporter in sys.modules)
