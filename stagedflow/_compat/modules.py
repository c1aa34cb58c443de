"""Access to the MLIR modules that JAX builds."""

import functools
import sys
from collections.abc import Callable, Sequence

from jax._src.interpreters.mlir import lower_jaxpr_to_module
from jax.interpreters.mlir import ir

from stagedflow._compat.jaxprs import Jaxpr

# (module name, jaxpr, platforms, a function that lowers a jaxpr of the same type) -> the result of that function
Interceptor = Callable[[str, Jaxpr, Sequence[str], Callable[[Jaxpr], object]], object]


@functools.cache
def intercept_lowering(interceptor: Interceptor) -> None:
    """Pass every program that JAX lowers from now on through `interceptor`.

    A lowering rule cannot see its caller or named scope, because JAX shares its result among equal equations.
    """
    mlir = sys.modules[lower_jaxpr_to_module.__module__]
    lower_module: Callable[..., object] = mlir.lower_jaxpr_to_module

    def lower_intercepted(name: str, jaxpr: Jaxpr, *, platforms: Sequence[str], **options: object) -> object:
        return interceptor(name, jaxpr, platforms, lambda x: lower_module(name, x, platforms=platforms, **options))

    mlir.lower_jaxpr_to_module = lower_intercepted  # type: ignore[attr-defined]


def name_custom_calls(name: str, emit: Callable[[], object]) -> object:
    """Return `emit()`, and name the custom calls that it appends to the current block. XLA's profiler shows `name`."""
    operations = ir.InsertionPoint.current.block.operations
    start = len(operations)
    results = emit()
    for operation in list(operations)[start:]:
        if operation.operation.name == "stablehlo.custom_call":
            # This is JAX's format: the type of the operation, and then its name.
            operation.location = ir.Location.name("kernel:", ir.Location.name(name))
    return results
