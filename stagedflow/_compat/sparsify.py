"""Registering our call primitives with `jax.experimental.sparse` lazily, because importing it imports SciPy."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from stagedflow._compat.jaxprs import Jaxpr, Primitive

_SPARSIFY_MODULE = "jax.experimental.sparse.transform"
_call_primitives: list[Primitive] = []


def register_call_primitive(primitive: Primitive) -> None:
    """Make `sparsify` interpret the `call_jaxpr` of `primitive`, now or when it is imported."""
    _call_primitives.append(primitive)
    if _SPARSIFY_MODULE in sys.modules:
        _add_rules(import_module(_SPARSIFY_MODULE))  # this blocks while another thread is still importing it


def _add_rules(sparse: ModuleType) -> None:
    def sparsify_call(environment: object, *values: object, call_jaxpr: Jaxpr, **_: object) -> object:
        return sparse.eval_sparse(call_jaxpr.jaxpr, call_jaxpr.consts, values, environment)

    # This runs inside the user's import of that module, which a renamed table must not break.
    for name in ("sparse_rules_bcoo", "sparse_rules_bcsr"):
        getattr(sparse, name, {}).update(dict.fromkeys(_call_primitives, sparsify_call))


class _SparsifyFinder:
    """Finds the module as Python would, and adds our rules after it has run. A jaxpr may predate that import."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _SPARSIFY_MODULE else None
        if spec is not None and spec.loader is not None:
            execute_module = spec.loader.exec_module

            def execute_and_add_rules(module: ModuleType) -> None:
                execute_module(module)
                _add_rules(module)

            spec.loader.exec_module = execute_and_add_rules  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _SparsifyFinder)
