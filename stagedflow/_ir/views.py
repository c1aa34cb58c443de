"""`scan`, `while` and `cond` equations, described in the same way on every JAX version.

A view's operands are variables when it is read from an equation, and values when it is to be bound.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias, cast

import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

from stagedflow._compat import jaxprs, scan_params
from stagedflow._compat.avals import get_array_type, get_slice_aval, typeof
from stagedflow._compat.jaxprs import Atom, Aval, Eqn, Jaxpr, Params, Primitive, Size, Var
from stagedflow._compat.parameters import has_known_parameters
from stagedflow._ir import values
from stagedflow._ir.checks import check_arrays, check_types
from stagedflow._ir.lists import split_list
from stagedflow._staging.arrays import is_array
from stagedflow._staging.branches import join_branches
from stagedflow._staging.names import describe_value
from stagedflow._staging.trace import Staged
from stagedflow.tree._structure import Structure

Operand: TypeAlias = Atom | Array
Platforms = tuple[tuple[str, ...] | None, ...]  # for each branch, where None is the default
Run = Callable[..., Sequence[Array]]  # (jaxpr, *args) -> results


def as_arrays(operands: Sequence[Operand]) -> list[Array]:
    """Narrow the type of `operands`, which must be those of a view that holds values instead of variables."""
    return cast(list[Array], list(operands))


def _retrace_body(jaxpr: Jaxpr, run: Run, consts: Sequence[Operand]) -> tuple[Jaxpr, list[Array]]:
    debug = jaxpr.debug_info.with_unknown_names()
    return jaxprs.trace_flat(lambda *args: run(jaxpr, *consts, *args), jaxpr.in_avals[len(consts) :], debug)


def _check_lists(subject: str, **operands: object) -> None:
    for name, value in operands.items():
        if not isinstance(value, list | tuple):  # the rows of one array would be mistaken for the operands
            raise TypeError(f"{subject}: {name} must be a list of arrays, but it is {describe_value(value)}.")


def _check_carry(subject: str, results: object, avals: Sequence[Aval]) -> list[Array]:
    carry = check_arrays(subject, results)
    check_types(subject, list(map(typeof, carry)), avals, reference="the carry")
    return carry


class _View:
    """Each view has a `primitive`, its `operands` and `params`, and `from_params`, which is their inverse.

    Its `args` are the operands that its first body takes.
    """

    @classmethod
    def of(cls, eqn: Eqn, operands: Sequence[Operand] | None = None) -> Self:
        return cls.from_params(eqn.invars if operands is None else operands, eqn.params)  # type: ignore[attr-defined]

    def bind(self: View) -> list[Array]:  # type: ignore[misc]
        """Bind the lax primitive, and return its flat results."""
        jaxprs.check_input_count(self.bodies[0], self.args)
        return list(self.primitive.bind(*self.operands, **self.params))

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class _Loop(_View):
    body: Jaxpr
    consts: Sequence[Operand]
    carry: Sequence[Operand]

    @property
    def inputs(self) -> list[list[Var]]:
        """The body's variables for `consts`, `carry` and any `xs`."""
        return split_list(self.body.invars, len(self.consts), len(self.carry))

    @property
    def outputs(self) -> list[list[Atom]]:
        """The body's next carry, and its slice of any ys."""
        return split_list(self.body.outvars, len(self.carry))

    def map_body(self, run: Run) -> Self:
        """Return the loop with `run(body, *args)` traced in place of the body."""
        body, consts = _retrace_body(self.body, run, self.consts)
        return self.replace(body=body, consts=consts)

    map_bodies = map_body


@dataclasses.dataclass(frozen=True, eq=False)
class Scan(_Loop):
    """A view of a `scan` equation.

    Args:
        body: Takes `consts`, the carry and one slice of `xs`. Returns the next carry and one slice of the ys.
        consts: The loop-invariant inputs of `body`.
        carry: The initial carry.
        xs: The arrays that are sliced along axis 0.
        length: The trip count.
        reverse: Whether to iterate from the last slice to the first.
        unroll: The number of steps per iteration.
    """

    primitive = primitives.scan_p

    body: Jaxpr
    consts: Sequence[Operand]
    carry: Sequence[Operand]
    xs: Sequence[Operand]
    length: Size
    reverse: bool = False
    unroll: int = 1

    @classmethod
    def from_params(cls, operands: Sequence[Operand], params: Params) -> Scan:
        consts, carry, xs = split_list(operands, *scan_params.read_counts(params))
        return cls(params["jaxpr"], consts, carry, xs, params["length"], params["reverse"], params["unroll"])

    @classmethod
    def trace(
        cls,
        step: Callable[..., Sequence[Sequence[Array]]],
        carry: Sequence[Operand],
        xs: Sequence[Operand],
        length: Size,
        reverse: bool = False,
        unroll: int = 1,
    ) -> Scan:
        """Trace the scan of `step(carry, x) -> (carry, y)`, where all four are lists of arrays.

        `length`, `reverse` and `unroll` are as in `lax.scan`.
        """

        def run_flat(*args: Array) -> list[Array]:
            pair, subject = step(*split_list(args, len(carry))), "Scan.trace: step"
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{subject} must return a pair (carry, y) of lists of arrays.")
            return [*_check_carry(subject, pair[0], avals[: len(carry)]), *check_arrays(f"{subject}, for y,", pair[1])]

        _check_lists("Scan.trace", carry=carry, xs=xs)
        if shapes := [typeof(x).shape for x in xs if typeof(x).shape[:1] != (length,)]:
            raise ValueError(f"Scan.trace: each of xs must have {length} rows, but one has the shape {shapes[0]}.")
        avals = [*map(typeof, carry), *(get_slice_aval(length, typeof(x)) for x in xs)]
        return cls(*jaxprs.trace_flat(run_flat, avals), carry, xs, length, reverse, unroll)

    @property
    def ys(self) -> list[Aval]:
        """The type of one slice of each of the ys."""
        return self.body.out_avals[len(self.carry) :]

    @property
    def bodies(self) -> tuple[Jaxpr, ...]:
        return (self.body,)

    @property
    def operands(self) -> list[Operand]:
        return [*self.consts, *self.carry, *self.xs]

    args = operands

    @property
    def params(self) -> dict[str, object]:
        counts = scan_params.write_counts(len(self.consts), len(self.carry), len(self.xs), len(self.ys))
        return dict(jaxpr=self.body, length=self.length, reverse=self.reverse, unroll=self.unroll, **counts)


@dataclasses.dataclass(frozen=True, eq=False)
class While(_Loop):
    """A view of a `while` equation.

    After lax's vmap rule the predicate is an array, and only the batch elements where it is true are updated.

    Args:
        cond: Takes `cond_consts` and the carry, and returns the predicate.
        cond_consts: The loop-invariant inputs of `cond`.
        body: Takes `consts` and the carry, and returns the next carry.
        consts: The loop-invariant inputs of `body`.
        carry: The initial carry.
    """

    primitive = primitives.while_p

    cond: Jaxpr
    cond_consts: Sequence[Operand]
    body: Jaxpr
    consts: Sequence[Operand]
    carry: Sequence[Operand]

    @classmethod
    def from_params(cls, operands: Sequence[Operand], params: Params) -> While:
        cond_consts, consts, carry = split_list(operands, params["cond_nconsts"], params["body_nconsts"])
        return cls(params["cond_jaxpr"], cond_consts, params["body_jaxpr"], consts, carry)

    @classmethod
    def trace(
        cls, proceed: Callable[..., Array], step: Run, carry: Sequence[Operand], like: Jaxpr | None = None
    ) -> While:
        """Trace the loop of `step(*carry) -> carry` while `proceed(*carry)`, where the carry is a list of arrays.

        Errors and reports give it the source line of the body `like`.
        """
        _check_lists("While.trace", carry=carry)
        avals = list(map(typeof, carry))
        debug = jaxprs.INTERNAL_DEBUG_INFO if like is None else like.debug_info.with_unknown_names()

        def run_predicate(*carry: Array) -> list[Array]:
            if not is_array(flag := proceed(*carry)) or typeof(flag).dtype != bool:
                raise TypeError(
                    f"While.trace: proceed must return a boolean, but its result is {describe_value(flag)}."
                )
            return [flag]

        cond = jaxprs.trace_flat(run_predicate, avals)
        body = jaxprs.trace_flat(lambda *args: _check_carry("While.trace: step", step(*args), avals), avals, debug)
        return cls(*cond, *body, carry)

    @property
    def has_array_predicate(self) -> bool:
        return bool(get_array_type(self.cond.out_avals[0]).shape)

    def with_scalar_predicate(self) -> While:
        def step_masked(*carry: Array) -> list[Array]:
            return [values.select(self.proceed(*carry), *pair) for pair in zip(self.step(*carry), carry, strict=True)]

        if not self.has_array_predicate:
            return self
        return While.trace(lambda *carry: self.proceed(*carry).any(), step_masked, self.carry, like=self.body)

    @classmethod
    def from_shared_consts(cls, cond: Jaxpr, body: Jaxpr, args: Sequence[Operand]) -> While:
        """Return the loop of a `cond` and a `body` that both take `args`, which are constants and then the carry."""
        consts, carry = split_list(args, len(args) - len(body.outvars))
        return cls(cond, consts, body, consts, carry)

    def with_shared_consts(self) -> While:
        """Return the loop with a condition and a body that both take the constants of both."""
        cond_consts, carry = split_list(self.cond.invars, len(self.cond_consts))
        cond = jaxprs.replace_fields(self.cond, invars=[*cond_consts, *(Var(x.aval) for x in self.inputs[0]), *carry])
        body = jaxprs.replace_fields(self.body, invars=[*(Var(x.aval) for x in cond_consts), *self.body.invars])
        consts = [*self.cond_consts, *self.consts]
        return While(cond, consts, body, consts, self.carry)

    def proceed(self, *carry: Array) -> Array:
        return jaxprs.run(self.cond, *as_arrays(self.cond_consts), *carry)[0]

    def step(self, *carry: Array) -> list[Array]:
        return jaxprs.run(self.body, *as_arrays(self.consts), *carry)

    @property
    def bodies(self) -> tuple[Jaxpr, ...]:
        return self.body, self.cond

    @property
    def args(self) -> list[Operand]:
        return [*self.consts, *self.carry]

    @property
    def operands(self) -> list[Operand]:
        return [*self.cond_consts, *self.args]

    @property
    def params(self) -> dict[str, object]:
        counts = dict(cond_nconsts=len(self.cond_consts), body_nconsts=len(self.consts))
        return dict(cond_jaxpr=self.cond, body_jaxpr=self.body, **counts)

    def map_bodies(self, run: Run) -> While:
        """Return the loop with `run(jaxpr, *args)` traced in place of the body and then of the condition."""
        loop = self.map_body(run)
        cond, cond_consts = _retrace_body(self.cond, run, self.cond_consts)
        return loop.replace(cond=cond, cond_consts=cond_consts)


@dataclasses.dataclass(frozen=True, eq=False)
class Cond(_View):
    """A view of a `cond` equation, which runs `branches[index]` on `args`.

    Args:
        index: An integer or boolean scalar, which must be in range.
        branches: Jaxprs with equal input and output types.
        args: The inputs of the selected branch.
        platforms: The platforms of each branch, if `lax.platform_dependent` created the equation.
    """

    primitive = primitives.cond_p

    index: Operand
    branches: Sequence[Jaxpr]
    args: Sequence[Operand]
    platforms: Platforms | None = None

    @classmethod
    def from_params(cls, operands: Sequence[Operand], params: Params) -> Cond:
        return cls(operands[0], tuple(params["branches"]), list(operands[1:]), params.get("branches_platforms"))

    @classmethod
    def trace(cls, index: Operand, branches: Sequence[Callable[[], Sequence[Array]]]) -> Cond:
        """Trace the `cond` that calls `branches[index]`. Each takes no arguments and returns a list of arrays."""

        def stage_branch(branch: Callable[[], Sequence[Array]]) -> Staged:
            return Staged(
                *jaxprs.trace_flat(lambda: check_arrays("Cond.trace: a branch", branch()), []), Structure(0, 0)
            )

        joined = join_branches(list(map(stage_branch, branches)))
        for i, jaxpr in enumerate(joined.jaxprs[1:], 1):
            check_types(f"Cond.trace: branch {i}", jaxpr.out_avals, joined.jaxprs[0].out_avals, reference="branch 0")
        return cls(index, joined.jaxprs, joined.consts)

    @property
    def bodies(self) -> tuple[Jaxpr, ...]:
        return tuple(self.branches)

    @property
    def operands(self) -> list[Operand]:
        return [self.index, *self.args]

    @property
    def params(self) -> dict[str, object]:
        platforms = {} if self.platforms is None else {"branches_platforms": self.platforms}
        return dict(branches=tuple(self.branches), **platforms)

    def bind(self) -> list[Array]:
        """XLA takes only an int32 for the index."""
        index = typeof(self.index)
        if index.shape or values.is_inexact(index):
            raise TypeError(f"Cond: the index must be one integer or boolean, but it is {describe_value(self.index)}.")
        if index.dtype == np.int32:
            return _View.bind(self)
        return _View.bind(self.replace(index=lax.convert_element_type(cast(Array, self.index), np.int32)))

    def map_bodies(self, run: Run) -> Cond:
        """Return the `cond` with `run(branch, *args)` traced in place of each branch."""
        traced = Cond.trace(self.index, [functools.partial(run, branch, *self.args) for branch in self.branches])
        pairs = zip(traced.branches, self.branches, strict=True)
        branches = [jaxprs.replace_debug_info(new, old.debug_info.with_unknown_names()) for new, old in pairs]
        return traced.replace(branches=branches, platforms=self.platforms)


View = Scan | While | Cond
_VIEWS: dict[Primitive, type[View]] = {kind.primitive: kind for kind in (Scan, While, Cond)}


def view(eqn: Eqn, operands: Sequence[Operand] | None = None) -> View | None:
    """Describe a `scan`, `while` or `cond` equation independently of the JAX version.

    Args:
        eqn: The equation.
        operands: Values that replace the equation's input variables in the view.

    Returns:
        The view. It is None for other primitives, and if `eqn` has an unknown parameter that the view would drop.
    """
    kind = _VIEWS.get(eqn.primitive)
    return kind.of(eqn, operands) if kind is not None and has_known_parameters(eqn) else None
