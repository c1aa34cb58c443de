"""One tuple of sample arguments, viewed as a transformable function of its arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stagedflow import tree

FlatFunction = Callable[..., Any]
Transform = Callable[[FlatFunction], FlatFunction]


def is_float(x: object) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)


@dataclasses.dataclass(frozen=True)
class Sample:
    """JAX and NumPy arrays are the inputs under test. All other leaves, including Python numbers, are static."""

    leaves: list[object]
    structure: tree.Structure

    @classmethod
    def from_arguments(cls, args: Sequence[object]) -> "Sample":
        leaves, structure = tree.flatten(tuple(args))
        return cls([jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves], structure)

    @property
    def arrays(self) -> list[Array]:
        return [x for x in self.leaves if isinstance(x, Array)]

    def is_batchable_with(self, other: "Sample") -> bool:
        """Return whether the two samples can be elements of one batch."""
        are_compatible = lambda a, b: (
            jax.typeof(a) == jax.typeof(b) if isinstance(a, Array) and isinstance(b, Array) else a is b
        )
        return self.structure == other.structure and all(map(are_compatible, self.leaves, other.leaves))

    def bind(self, f: FlatFunction, wrap: Transform = lambda g: g) -> FlatFunction:
        """Return `f` as a function of the arrays, with `wrap` applied to each function among the arguments."""

        def call_flat(*arrays: Array) -> object:
            replacements = iter(arrays)
            leaves = [
                next(replacements) if isinstance(x, Array) else wrap(x) if callable(x) else x for x in self.leaves
            ]
            return jax.tree.map(jnp.asarray, f(*self.structure.unflatten(leaves)))

        return call_flat


def _get_float_leaves(values: object) -> list[Array]:
    return list(filter(is_float, jax.tree.leaves(values)))


def _make_distinct_values(arrays: Sequence[Array]) -> list[np.ndarray]:
    """Return arrays like `arrays` with distinct values, so that a swapped axis or leaf changes the result."""
    return [np.cos(np.arange(x.size).reshape(x.shape) + i + 0.5).astype(x.dtype) for i, x in enumerate(arrays)]


def reduce_to_scalar(outputs: object) -> Array:
    """Reduce `outputs` to a scalar that is nonlinear in every float output."""
    floats = _get_float_leaves(outputs)
    return sum(
        (jnp.sum(weights * jnp.sin(y)) for weights, y in zip(_make_distinct_values(floats), floats, strict=True)),
        jnp.zeros(()),
    )


def _make_derivative(differentiate: Callable[[FlatFunction, list[Array]], object], f: FlatFunction) -> FlatFunction:
    """Return a derivative of `f`. `differentiate` receives `f` restricted to floats, and the float inputs."""

    def derivative(*arrays: Array) -> object:
        def call_with_floats(floats: list[Array]) -> list[Array]:
            replacements = iter(floats)
            return _get_float_leaves(f(*(next(replacements) if is_float(x) else x for x in arrays)))

        return differentiate(call_with_floats, _get_float_leaves(arrays))

    return derivative


def jvp(f: FlatFunction) -> FlatFunction:
    return _make_derivative(lambda g, xs: jax.jvp(g, [xs], [_make_distinct_values(xs)]), f)


def linearize(f: FlatFunction) -> FlatFunction:
    def apply_linearized(g: FlatFunction, xs: list[Array]) -> object:
        ys, linear = jax.linearize(g, xs)
        return ys, linear(_make_distinct_values(xs))

    return _make_derivative(apply_linearized, f)


def grad(f: FlatFunction) -> FlatFunction:
    return _make_derivative(lambda g, xs: jax.value_and_grad(lambda xs: reduce_to_scalar(g(xs)))(xs), f)
