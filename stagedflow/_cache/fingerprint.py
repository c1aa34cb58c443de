"""A fingerprint of all state reachable from a function, which determines whether retracing would give the same jaxpr.

The traversal supports the types in `_get_visitor` and the library code in `pure`. It fails at any other value.
"""

import collections
import functools
import inspect
import struct
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from stagedflow._cache import pure
from stagedflow._cache.bytecode import find_reads
from stagedflow._compat.avals import AbstractValue, Ref, Tracer
from stagedflow._compat.interpreters import transparent_primitives
from stagedflow._compat.jaxprs import JAXPR_TYPES
from stagedflow._compat.primitives import get_jax_name
from stagedflow._compat.runtime import JitFunction, NameScope, context_free_weak_cache
from stagedflow._staging.mutation import get_attributes
from stagedflow.tree._structure import Node, Structure

# Above these limits, retracing is cheaper than computing the fingerprint.
MAX_VALUES = 2000
MAX_NUMPY_BYTES = 1 << 18

Visitor = Callable[["ClosureFingerprint", Any], None]

_ATOMIC_TYPES = frozenset({type(None), bool, int, str, bytes, type(...), type(NotImplemented)})
_METADATA_TYPES = (
    *(np.dtype, AbstractValue, jax.ShapeDtypeStruct, jax.sharding.Sharding),
    *(jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.PartitionSpec),
)
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_SLOT_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(vars(collections.namedtuple("_", "a"))["a"]),
)
_INSPECTABLE_TYPES = frozenset(
    {object, *_COLLECTIONS, *_MAPPINGS, functools.partial, types.SimpleNamespace, int, float, str}
)
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_BUILTIN_NODE_TYPES = frozenset({tuple, list, dict, type(None)})
# Metadata that Python attaches to a class or wrapper. `find_reads` rejects code that names one of these.
_METADATA_ATTRIBUTES = frozenset(
    {"__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__", "__type_params__"}
    | {"__slotnames__", "__static_attributes__", "__firstlineno__", "__abstractmethods__", "__match_args__"}
    | {"__signature__", "_abc_impl", "_jit_info", "__hash__"}
)
_MISSING = "<missing>"
_pack_float = struct.Struct("d").pack


class _UnsupportedValueError(Exception):
    """A reachable value has state that cannot be inspected."""


class FingerprintProvider:
    """An internal object that supplies its own fingerprint, and whose lifetime does not bound any cache entry."""

    def get_fingerprint_parts(self) -> tuple[object, ...]:
        raise NotImplementedError


class ClosureFingerprint:
    """`key` is equal for two sets of values only if they trace to the same jaxpr. It is None if the traversal failed.

    `key` identifies arrays, classes and code by `id`, so it is valid only while `identity_objects` are alive. It
    references no user object, but contains `nbytes` of copied NumPy data.
    """

    __slots__ = ("_has_unsafe_array_attribute", "_parts", "identity_objects", "key", "nbytes", "size", "visited")

    def __init__(self, values: Iterable[object]) -> None:
        self._parts: list[object] = []
        self._has_unsafe_array_attribute = False
        self.size = self.nbytes = 0
        self.identity_objects: list[Any] = []
        self.visited: dict[int, int] = {}
        self.key: tuple[object, ...] | None = None
        try:
            self._visit_values(values)
        except (
            _UnsupportedValueError,
            RecursionError,
            RuntimeError,
        ):  # RuntimeError: another thread mutated a container
            return
        if not (self._has_unsafe_array_attribute and self.nbytes):
            self.key = tuple(self._parts)

    def _visit_values(self, values: Iterable[Any]) -> None:
        parts, visited = self._parts, self.visited
        for value in values:
            value_type = type(value)
            if value_type in _ATOMIC_TYPES:
                parts += (value_type, value)
            elif value_type is float:
                parts += (value_type, _pack_float(value))
            elif value_type is Structure:
                self._visit_node(value.root)
            elif value_type is tuple:
                self._visit_collection(value_type, value)
            elif (identity := id(value)) in pure.pure_objects:
                parts.append(identity)
            elif identity in visited:
                parts += ("backreference", visited[identity])
            elif pure.is_pure(value):
                parts.append(identity)
            else:
                visited[identity] = len(visited)
                self._visit_object(value)

    def _visit_object(self, value: object) -> None:
        _get_visitor(type(value))(self, value)

    def _visit_collection(self, label: object, values: Collection[object]) -> None:
        count = len(values)
        self.size += count
        if self.size > MAX_VALUES:
            raise _UnsupportedValueError
        self._parts += (label, count)
        self._visit_values(values)

    def _visit_namespace(self, values: dict[str, object]) -> None:
        if not _METADATA_ATTRIBUTES.isdisjoint(values):
            values = {name: value for name, value in values.items() if name not in _METADATA_ATTRIBUTES}
        self._visit_collection(tuple(values), values.values())

    def _visit_node(self, node: Node | int) -> None:
        """Argument structures do not count toward `MAX_VALUES`, because flattening them has linear cost anyway."""
        parts = self._parts
        if type(node) is not Node:
            parts.append(node)
            return
        parts += ("node", len(node.children))
        if node.type in _BUILTIN_NODE_TYPES:
            parts.append(node.type)
        else:
            self._visit_values((node.type, node.aux))
        if node.type in _MAPPINGS:
            if set(map(type, node.keys)) <= {str}:
                parts.append(node.keys)
            else:
                self._visit_values(node.keys)
        for child in node.children:
            if type(child) is int:
                parts.append(child)
            else:
                self._visit_node(child)

    def _visit_by_identity(self, value: object) -> None:
        self._parts.append(id(value))
        self.identity_objects.append(value)

    # The namespace lookup. A subclass may record each lookup.
    _look_up: Callable[..., object] = staticmethod(dict.get)

    def _visit_function(self, f: types.FunctionType) -> None:
        code, look_up = f.__code__, self._look_up
        self._visit_by_identity(code)
        values: list[object] = [f.__name__, f.__qualname__]
        if f.__defaults__ or f.__kwdefaults__ or f.__dict__:
            self._visit_collection("defaults", f.__defaults__ or ())
            self._visit_namespace(f.__kwdefaults__ or {})
            self._visit_namespace(f.__dict__)
        modules = {}
        for name, cell in zip(code.co_freevars, f.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                value = _MISSING
            if type(value) is types.ModuleType:
                modules[name], value = value, "<module>"
            values.append(value)
        if pure.has_pure_code(f):
            values += [module for module in modules.values() if not module.__name__.startswith("jax._src.")]
        elif (reads := find_reads(code)) is None:
            raise _UnsupportedValueError
        else:
            self._has_unsafe_array_attribute |= reads.has_unsafe_array_attribute
            paths = [(f.__globals__, path) for path in reads.globals]
            if modules:
                paths += [(modules, path) for path in reads.cells if path[0] in modules]
            for scope, path in paths:
                value = look_up(scope, path[0], _MISSING)
                if value is _MISSING:
                    value = look_up(f.__builtins__, path[0], _MISSING)  # type: ignore[attr-defined]
                for attribute in path[1:]:
                    if type(value) is not types.ModuleType:
                        break
                    # A module may compute a missing name in `__getattr__`, so keep the module, which is unsupported.
                    value = look_up(value.__dict__, attribute, value)
                values.append(value)
        self._visit_collection("reads", values)

    def _visit_class(self, cls: type) -> None:
        if not _is_python_class(cls):
            raise _UnsupportedValueError
        self._visit_by_identity(cls)
        self._visit_collection("class", (cls.__name__, cls.__qualname__, type(cls), *cls.__bases__))
        self._visit_namespace(
            {name: value for name, value in vars(cls).items() if type(value) not in _SLOT_DESCRIPTORS}
        )

    def _visit_numpy(self, array: np.ndarray | np.generic) -> None:
        self.nbytes += array.nbytes
        if array.dtype.hasobject or self.nbytes > MAX_NUMPY_BYTES:
            raise _UnsupportedValueError
        if type(array) is np.ndarray:
            self._visit_by_identity(array)
        self._parts += (array.dtype, array.shape, array.tobytes())

    def _visit_instance(self, value: object) -> None:
        self._visit_values((type(value),))
        self._visit_namespace(get_attributes(value))
        if isinstance(value, _MAPPINGS):
            # Use the base class's methods, so that no user override runs.
            base: Any = next(base for base in type(value).__mro__ if base in _MAPPINGS)
            self._visit_collection("keys", base.keys(value))
            self._visit_collection("values", base.values(value))
            if isinstance(value, collections.defaultdict):
                self._visit_values((value.default_factory,))
        elif isinstance(value, _COLLECTIONS):
            base = next(base for base in type(value).__mro__ if base in _COLLECTIONS)
            self._visit_collection("items", tuple(base.__iter__(value)))
        elif isinstance(value, functools.partial):
            self._visit_collection("partial", (value.func, value.args))
            self._visit_namespace(value.keywords)
        elif isinstance(value, int | float | str):
            base = next(base for base in (int, float, str) if isinstance(value, base))
            self._parts.append(base.__repr__(value))

    def _visit_native_method(self, f: types.BuiltinMethodType | types.MethodDescriptorType) -> None:
        owner = getattr(f, "__self__", None) if isinstance(f, types.BuiltinMethodType) else f.__objclass__
        if owner is None or f.__name__ in ("tofile", "dump", "__subclasses__"):
            raise _UnsupportedValueError
        self._visit_collection(f.__name__, (owner,))

    def _visit_primitive(self, primitive: Primitive) -> None:
        """Reject third-party primitives, whose rules are in JAX's tables and may read any state."""
        if get_jax_name(primitive) is None and primitive not in transparent_primitives:
            raise _UnsupportedValueError
        self._parts.append(primitive)

    def _visit_jit(self, f: object) -> None:
        self._visit_by_identity(f)
        self._visit_namespace(vars(f))


def _reject_value(fingerprint: ClosureFingerprint, value: object) -> None:
    raise _UnsupportedValueError


def _make_attribute_visitor(*names: str) -> Visitor:
    return lambda fingerprint, value: fingerprint._visit_collection(
        type(value), [getattr(value, name) for name in names]
    )


# Matched by exact type, because a subclass could add arbitrary state.
_VISITORS_BY_EXACT_TYPE: dict[type, Visitor] = {
    types.FunctionType: ClosureFingerprint._visit_function,
    JitFunction: ClosureFingerprint._visit_jit,
    np.ndarray: ClosureFingerprint._visit_numpy,
    list: lambda fingerprint, items: fingerprint._visit_collection(list, items),
    dict: lambda fingerprint, items: fingerprint._visit_collection(dict, (*items, *items.values())),
    **dict.fromkeys((types.BuiltinMethodType, *_NATIVE_METHODS), ClosureFingerprint._visit_native_method),
    types.MethodType: _make_attribute_visitor("__func__", "__self__"),
    **dict.fromkeys((staticmethod, classmethod), _make_attribute_visitor("__func__")),
    property: _make_attribute_visitor("fget", "fset", "fdel"),
    **dict.fromkeys((slice, range), _make_attribute_visitor("start", "stop", "step")),
    jax.tree_util.PyTreeDef: lambda fingerprint, tree: fingerprint._visit_collection(
        "tree", (tree.node_data(), *tree.children())
    ),
    NameScope: _make_attribute_visitor("name"),
    inspect.Signature: lambda fingerprint, value: fingerprint._visit_collection(
        "signature", tuple(value.parameters.values())
    ),
    inspect.Parameter: lambda fingerprint, value: fingerprint._visit_collection(
        int(value.kind), (value.name, value.default)
    ),
    complex: _make_attribute_visitor("real", "imag"),
}


@context_free_weak_cache
def _get_visitor(value_type: type) -> Visitor:
    if value_type in _VISITORS_BY_EXACT_TYPE:
        return _VISITORS_BY_EXACT_TYPE[value_type]
    if issubclass(value_type, type):
        return ClosureFingerprint._visit_class
    if issubclass(value_type, FingerprintProvider):
        return lambda fingerprint, value: fingerprint._visit_collection(type(value), value.get_fingerprint_parts())
    if value_type.__module__.partition(".")[0] in ("jax", "jaxlib", "numpy", "ml_dtypes"):
        if issubclass(value_type, (Tracer, jax.Array, Ref, *JAXPR_TYPES)):
            return ClosureFingerprint._visit_by_identity
        if issubclass(value_type, Primitive):
            return ClosureFingerprint._visit_primitive
        if issubclass(value_type, np.generic):
            return ClosureFingerprint._visit_numpy
        if issubclass(value_type, _METADATA_TYPES):
            return lambda fingerprint, value: fingerprint._parts.append(value)
    is_inspectable = all(
        cls in _INSPECTABLE_TYPES or cls.__module__ == "typing" or _is_python_class(cls) for cls in value_type.__mro__
    )
    return ClosureFingerprint._visit_instance if is_inspectable else _reject_value


@context_free_weak_cache
def _is_python_class(cls: type) -> bool:
    """Return whether `cls` itself adds no native state that is invisible to Python."""
    members = vars(cls)
    is_native = lambda member: type(member) in _NATIVE_METHODS and member.__objclass__ is cls
    from_class_statement = "__slots__" in members or any("__dict__" in vars(base) for base in cls.__mro__[:-1])
    return from_class_statement and "__module__" in members and not any(map(is_native, members.values()))
