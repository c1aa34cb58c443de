"""`custom_root` and `custom_linear_solve`, which call JAX's implicit differentiation on flat lists."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeVar, overload

import jax
from jax import Array, lax

from stagedflow._compat.avals import get_array_type, get_varying_axes, typeof
from stagedflow._compat.jaxprs import trace_flat
from stagedflow._ir.values import is_inexact, make_varying
from stagedflow._staging.outputs import make_mismatch_error
from stagedflow.extend import Function, call_expansion, leaves_like, public, require_callable, split, split_aux
from stagedflow.extend.trees import Typed, typed
from stagedflow.tree import Structure

T = TypeVar("T")
Aux = TypeVar("Aux")
# A solver takes `f` and the initial guess, or the linear operator and the right-hand side.
Solver = Callable[[Callable[[T], T], T], Aux]
FlatFunction = Callable[[list[Array]], list[Array]]
# The arrays of the solution and of `aux`, and the structure of `aux`.
FlatSolution = tuple[list[Array], Structure | None]


@overload
def custom_root(
    f: Callable[[T], T],
    initial_guess: T,
    solve: Solver[T, T],
    tangent_solve: Solver[T, T],
    has_aux: Literal[False] = False,
) -> T: ...
@overload
def custom_root(
    f: Callable[[T], T],
    initial_guess: T,
    solve: Solver[T, tuple[T, Aux]],
    tangent_solve: Solver[T, T],
    has_aux: Literal[True],
) -> tuple[T, Aux]: ...
@public
def custom_root(
    f: Callable[[T], T], initial_guess: T, solve: Solver[T, object], tangent_solve: Solver[T, T], has_aux: bool = False
) -> object:
    """Find a root of `f` with a custom solver, and differentiate it by the implicit function theorem.

    Args:
        f: The function. Its result must have the structure of its argument.
        initial_guess: The starting point that `solve` receives.
        solve: `solve(f, initial_guess)` returns a root.
        tangent_solve: `tangent_solve(g, y)` returns the `x` with `g(x) == y`, for a linear `g`.
        has_aux: Whether `solve` returns `(root, aux)`.

    Returns:
        The result of `solve(f, initial_guess)`.
    """
    require_callable("custom_root", f=f, solve=solve, tangent_solve=tangent_solve)
    return _call_solver("custom_root", _expand_root, (f, solve, tangent_solve), initial_guess, has_aux)


@overload
def custom_linear_solve(
    matvec: Callable[[T], T],
    b: T,
    solve: Solver[T, T],
    transpose_solve: Solver[T, T] | None = None,
    symmetric: bool = False,
    has_aux: Literal[False] = False,
) -> T: ...
@overload
def custom_linear_solve(
    matvec: Callable[[T], T],
    b: T,
    solve: Solver[T, tuple[T, Aux]],
    transpose_solve: Solver[T, tuple[T, Aux]] | None = None,
    symmetric: bool = False,
    *,
    has_aux: Literal[True],
) -> tuple[T, Aux]: ...
@public
def custom_linear_solve(
    matvec: Callable[[T], T],
    b: T,
    solve: Solver[T, object],
    transpose_solve: Solver[T, object] | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> object:
    """Solve `matvec(x) == b` with a custom solver, and differentiate it by further solves.

    Args:
        matvec: The linear operator.
        b: The right-hand side.
        solve: `solve(matvec, b)` returns `x`.
        transpose_solve: The solver for the transposed operator. Reverse mode requires it unless `symmetric`.
        symmetric: Whether `matvec` is its own transpose.
        has_aux: Whether the solvers return `(x, aux)`.

    Returns:
        The result of `solve(matvec, b)`.
    """
    require_callable("custom_linear_solve", matvec=matvec, solve=solve)
    if transpose_solve is not None:
        require_callable("custom_linear_solve", transpose_solve=transpose_solve)
    return _call_solver(
        "custom_linear_solve", _expand_linear, (matvec, solve, transpose_solve, bool(symmetric)), b, has_aux
    )


def _call_solver(
    operation: str, expansion: Callable[..., FlatSolution], statics: tuple[object, ...], value: object, has_aux: bool
) -> object:
    leaves, tree = split(value)
    outs, aux_tree = call_expansion(operation, expansion, (tree, bool(has_aux), *statics), leaves)
    solution = tree.unflatten(outs[: len(leaves)])
    return solution if aux_tree is None else (solution, aux_tree.unflatten(outs[len(leaves) :]))


@dataclasses.dataclass
class _SolverAdapter:
    """Adapts user functions to flat lists for lax, and checks their results against the tree called `name`."""

    operation: str
    name: str
    solution_type: Typed
    aux_tree: Structure | None = None

    def wrap_operator(self, role: str, f: Callable[..., object], preserves_shapes: bool) -> FlatFunction:
        def call_flat(arrays: list[Array]) -> list[Array]:
            # A solver may apply the operator to a whole basis at once, which changes the result shapes.
            check_shapes = preserves_shapes and all(
                typeof(x).shape == get_array_type(a).shape
                for x, a in zip(arrays, self.solution_type.avals, strict=True)
            )
            result = f(self.solution_type.structure.unflatten(arrays))
            return leaves_like(Function(f, self.operation, role), result, self.solution_type, self.name, check_shapes)

        return call_flat

    def wrap_solver(
        self, role: str, f: Callable[..., object], has_aux: bool
    ) -> Callable[[FlatFunction, list[Array]], object]:
        solve, unflatten = Function(f, self.operation, role), self.solution_type.structure.unflatten
        rule = f"{self.operation}: {solve} must call its function with the structure of {self.name}"
        make_error = lambda differences: make_mismatch_error(
            rule, differences, self.name, "expected", "given", "Revise the call."
        )

        def call_flat(operator: FlatFunction, start: list[Array]) -> object:
            result = f(
                lambda x: unflatten(operator(self.solution_type.extract_arrays(x, make_error))), unflatten(start)
            )
            if not has_aux:
                return leaves_like(solve, result, self.solution_type, self.name)
            solution, aux, aux_tree = split_aux(solve, result)
            self.aux_tree = self.aux_tree or aux_tree
            return leaves_like(solve, solution, self.solution_type, self.name), aux

        return call_flat

    def flatten_result(self, result: list[Array]) -> FlatSolution:
        return result if self.aux_tree is None else [*result[0], *result[1]], self.aux_tree


def _expand_root(
    tree: Structure, has_aux: bool, f: Callable[[T], T], solve: Solver, tangent_solve: Solver, guess: list[Array]
) -> FlatSolution:
    adapter = _SolverAdapter("custom_root", "initial_guess", typed(guess, tree))
    solvers = adapter.wrap_solver("solve", solve, has_aux), adapter.wrap_solver("tangent_solve", tangent_solve, False)
    return adapter.flatten_result(lax.custom_root(adapter.wrap_operator("f", f, False), guess, *solvers, has_aux))


def _expand_linear(
    tree: Structure,
    has_aux: bool,
    matvec: Callable[[T], T],
    solve: Solver,
    transpose_solve: Solver | None,
    symmetric: bool,
    b: list[Array],
) -> FlatSolution:
    adapter = _SolverAdapter("custom_linear_solve", "b", typed(b, tree))
    operator = adapter.wrap_operator("matvec", matvec, True)
    # lax gives the solution the type of `b`, so make `b` inexact and varying wherever `matvec(b)` is.
    if jax.sharding.get_abstract_mesh().manual_axes or not all(map(is_inexact, adapter.solution_type.avals)):
        matvec_types = trace_flat(lambda: operator(b), [])[0].out_avals
        b = [
            x.astype(y.dtype) if is_inexact(y) and not is_inexact(typeof(x)) else x
            for x, y in zip(b, matvec_types, strict=True)
        ]
        b = [make_varying(x, get_varying_axes(y)) for x, y in zip(b, matvec_types, strict=True)]
    transposed = None if transpose_solve is None else adapter.wrap_solver("transpose_solve", transpose_solve, has_aux)
    solvers = adapter.wrap_solver("solve", solve, has_aux), transposed
    return adapter.flatten_result(lax.custom_linear_solve(operator, b, *solvers, symmetric, has_aux))
