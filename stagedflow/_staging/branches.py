"""Tracing several functions to jaxprs with one signature."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray, get_array_type, get_referent, get_varying_axes, typeof
from stagedflow._compat.jaxprs import Aval, Jaxpr, Value, Var
from stagedflow._compat.tracebacks import public
from stagedflow._staging import literals, outputs
from stagedflow._staging.arrays import split
from stagedflow._staging.names import get_leaf_names
from stagedflow._staging.outputs import Typed
from stagedflow._staging.trace import Function, Staged, require_function
from stagedflow.tree._match import Difference
from stagedflow.tree._structure import Structure


@dataclasses.dataclass(frozen=True)
class StagedBranches:
    """Traced functions with a common signature: `consts`, and then the arrays of the arguments.

    Args:
        jaxprs: One jaxpr for each function.
        consts: The union of the values that the functions captured.
        out_trees: The structure of each function's result.
    """

    jaxprs: tuple[Jaxpr, ...]
    consts: list[Array]
    out_trees: tuple[Structure, ...]


def join_branches(branches: Sequence[Staged]) -> StagedBranches:
    """Give `branches` one list of deduplicated constants, adding unused inputs where a branch lacks one."""
    get_identity = lambda value: id(get_referent(value) if jaxprs.is_ref(typeof(value)) else value)
    consts = {get_identity(value): value for branch in branches for value in branch.consts}
    const_indices = {key: i for i, key in enumerate(consts)}
    # An unused input can be the same variable in every branch, so padding is one list copy.
    padding = [Var(typeof(value)) for value in consts.values()]

    def pad_inputs(branch: Staged) -> Jaxpr:
        if not padding:
            return branch.jaxpr
        invars, branch_invars = list(padding), branch.jaxpr.invars
        for var, value in zip(branch_invars[: len(branch.consts)], branch.consts, strict=True):
            invars[const_indices[get_identity(value)]] = var
        padded = jaxprs.replace_fields(branch.jaxpr, invars=invars + branch_invars[len(branch.consts) :])
        debug = branch.jaxpr.debug_info
        arg_names = debug.arg_names and ("",) * len(padding) + debug.arg_names[len(branch.consts) :]
        return jaxprs.replace_debug_info(padded, debug._replace(arg_names=arg_names or None))

    distinct = {id(branch): branch for branch in branches}
    padded = {key: pad_inputs(branch) for key, branch in distinct.items()}
    return StagedBranches(
        tuple(padded[id(branch)] for branch in branches),
        list(consts.values()),
        tuple(branch.out_tree for branch in branches),
    )


@public
def stage_choice(
    functions: Sequence[Function], *operands: object, structures: Sequence[Structure] | None = None
) -> StagedBranches:
    """Trace branches on `operands`, and check that their result types match after weak types are promoted.

    It does not cache, so call it inside an `operation`.

    Args:
        functions: The branches.
        *operands: The pytrees that each branch receives, or their arrays if `structures` is given.
        structures: The structure of each operand, if the operands are already split.

    Returns:
        Jaxprs with equal input and output types, their constants and the result structures.

    Raises:
        TypeError: If the results differ in structure or type.
        ValueError: If `functions` is empty.
    """
    if not (functions := [require_function("stage_choice", function) for function in functions]):
        raise ValueError("stage_choice: functions is empty. Give at least one.")
    arrays = cast(Sequence[Array], operands)
    if structures is None:
        parts = [split(operand) for operand in operands]
        structures, arrays = [tree for _, tree in parts], [x for leaves, _ in parts for x in leaves]
    return join_branches(
        _unify_results(functions, trace_branches(functions, structures, list(map(typeof, arrays))), arrays)
    )


def trace_branches(
    functions: Sequence[Function], structures: Sequence[Structure], avals: Sequence[Aval]
) -> list[Staged]:
    traced: dict[int, Staged] = {}
    for function in functions:
        if id(function.f) not in traced:
            traced[id(function.f)] = function.trace(structures, avals)
    return [traced[id(function.f)] for function in functions]


def _unify_results(
    functions: Sequence[Function], branches: Sequence[Staged], operands: Sequence[Value]
) -> list[Staged]:
    """Convert all branches to the first branch's result structure and to common types, or raise `TypeError`."""
    tree = branches[0].out_tree
    first = Typed(tree, branches[0].out_avals)

    def make_error(function: Function, differences: Sequence[Difference]) -> TypeError:
        rule = (
            "equal output types"
            if outputs.are_type_differences(differences)
            else "outputs of the same pytree structure"
        )
        return outputs.make_mismatch_error(
            f"{function.operation}: the branches must have {rule} in {functions[0]} and {function}",
            *(differences, "result", functions[0].role, function.role),
            hint="Revise the branches so that their results match.",
        )

    aligned = []
    for function, branch in zip(functions, branches, strict=True):
        indices = first.find_leaf_indices(
            Typed(branch.out_tree, branch.out_avals), functools.partial(make_error, function)
        )
        aligned.append(outputs.permute_outputs(branch.jaxpr, indices))

    targets = [_find_common_type(avals) for avals in zip(*(jaxpr.out_avals for jaxpr in aligned), strict=True)]
    unified: list[Staged] = []
    for function, branch, jaxpr in zip(functions, branches, aligned, strict=True):
        describe_output = lambda i: f"{function.operation}: {get_leaf_names(tree, 'result')[i]} of {function}"
        jaxpr = literals.convert_outputs(jaxpr, [*branch.consts, *operands], targets, describe_output)
        is_identical = not unified or jaxpr.out_avals == unified[0].out_avals
        if not is_identical and (
            differences := Typed(tree, unified[0].out_avals).find_differences(Typed(tree, jaxpr.out_avals))
        ):
            raise make_error(function, differences)
        unified.append(Staged(jaxpr, branch.consts, tree))
    return unified


def _find_common_type(avals: Sequence[Aval]) -> Aval:
    first = avals[0]
    if all(aval is first for aval in avals) or not all(isinstance(aval, ShapedArray) for aval in avals):
        return first
    target = literals.find_promotion_target(avals) or get_array_type(first)
    axes = frozenset().union(*map(get_varying_axes, avals))
    return (
        target if axes == get_varying_axes(target) else target.update(manual_axis_type=target.mat.update(varying=axes))
    )
