"""Tracing a loop body until the type of its carry is a fixed point."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray, get_array_type, get_varying_axes
from stagedflow._compat.jaxprs import Aval, Jaxpr
from stagedflow._compat.tracebacks import public
from stagedflow._staging import literals, names, outputs
from stagedflow._staging.arrays import split
from stagedflow._staging.outputs import Typed
from stagedflow._staging.trace import Function, require_function
from stagedflow.tree._match import Difference
from stagedflow.tree._structure import Node, Structure, get_leaf_indices

_EMPTY_STRUCTURE = Structure(0, 0)


@dataclasses.dataclass(frozen=True)
class StagedLoop:
    """A traced loop body.

    Args:
        jaxpr: Takes `consts` and the arguments' arrays. Returns the arrays of the carry, then those of `extra_tree`.
        consts: The values that the body captured.
        init: The arrays of the initial carry, promoted to the types that the body returns.
        carry_tree: The structure of the carry.
        extra_tree: The structure of `y`, if the body returns `(carry, y)`.
    """

    jaxpr: Jaxpr
    consts: list[Array]
    init: list[Array]
    carry_tree: Structure
    extra_tree: Structure


@public
def stage_loop(
    body: Function,
    init: Any,
    *args: object,
    returns_pair: bool = False,
    before: Sequence[object] = (),
    structure: Structure | None = None,
) -> StagedLoop:
    """Trace `body(*before, carry, *args)` until the carry's type reaches a fixed point, promoting `init` to it.

    It does not cache, so call it inside an `operation`.

    Args:
        body: The loop body.
        init: The initial carry, or its arrays if `structure` is given.
        *args: The arguments after the carry. Each is a pytree of arrays or abstract values, or a `Typed`.
        returns_pair: Whether `body` returns `(carry, y)` instead of only the carry.
        before: The arguments before the carry, in the same form as `args`.
        structure: The structure of the carry, if `init` is already split.

    Returns:
        The traced body and the promoted initial carry.

    Raises:
        TypeError: If the carry input and output differ in structure or type.
        ValueError: If the carry contains a Ref.
    """
    require_function("stage_loop", body)
    init, tree = split(init) if structure is None else (list(init), structure)
    get_carry_name = lambda: names.get_parameter_names(body.f, len(before) + 1 + len(args))[len(before)]
    describe_leaf = lambda i: f"{body.operation}: {names.get_leaf_names(tree, get_carry_name())[i]} of {body}"
    carry = outputs.typed(init, tree)
    if any(map(jaxprs.is_ref, carry.avals)):
        index = next(i for i, aval in enumerate(carry.avals) if jaxprs.is_ref(aval))
        raise ValueError(f"{describe_leaf(index)} is a Ref, which cannot be carried. Close over it instead.")

    while True:
        arguments = [outputs.abstractify_tree(argument) for argument in (*before, carry, *args)]
        staged = body.trace([a.structure for a in arguments], [aval for a in arguments for aval in a.avals])
        output = Typed(staged.out_tree, staged.out_avals)
        trees = require_pair(body, output) if returns_pair else (staged.out_tree, _EMPTY_STRUCTURE)
        indices = carry.find_leaf_indices(
            Typed(trees[0], output.avals), lambda mismatches: make_carry_error(body, mismatches, get_carry_name())
        )
        jaxpr = outputs.permute_outputs(staged.jaxpr, indices)
        # Each iteration makes a leaf's type stronger, wider, sharded or more varying, so the loop terminates.
        type_pairs = list(zip(carry.avals, jaxpr.out_avals[: len(init)], strict=True))
        promoted = {i: new for i, pair in enumerate(type_pairs) if (new := _find_promotion(*pair))}
        resharded = [i for i, pair in enumerate(type_pairs) if _gains_sharding(*pair)]
        if not (promoted or resharded):
            break
        for i in resharded:
            init[i] = jax.reshard(init[i], get_array_type(jaxpr.out_avals[i]).sharding)
        for i, (dtype, weak, axes) in promoted.items():
            init_dtype = get_array_type(carry.avals[i]).dtype
            if dtype != init_dtype and literals.can_overflow(init_dtype, dtype):
                literals.require_representable(init[i], dtype, f"{describe_leaf(i)}, at the start,")
            init[i] = literals.convert_value(init[i], dtype, weak, axes)
        carry = outputs.typed(init, tree)

    jaxpr = literals.convert_outputs(jaxpr, staged.consts, carry.avals, lambda i: f"{describe_leaf(i)}, as returned,")
    returned = jaxpr.out_avals[: len(init)]
    if returned != carry.avals and (differences := carry.find_differences(Typed(tree, returned))):
        raise make_carry_error(body, differences, get_carry_name())
    return StagedLoop(jaxpr, staged.consts, init, tree, trees[1])


def make_carry_error(body: Function, differences: Sequence[Difference], name: str) -> TypeError:
    rule = "equal types" if outputs.are_type_differences(differences) else "the same pytree structure"
    return outputs.make_mismatch_error(
        f"{body.operation}: in {body}, the carry input and carry output must have {rule}",
        *(differences, name, "input", "output"),
        hint="Revise the function or the initial value so that they match.",
    )


def require_pair(body: Function, output: Typed) -> tuple[Structure, Structure]:
    """Return the structures of `carry` and `y` in a step's output, each with leaf indices that start at zero."""
    root = output.structure.root
    if isinstance(root, int) or not issubclass(root.type, tuple | list) or len(root.children) != 2:
        raise TypeError(
            f"{body.operation}: in {body}, the body output must be a pair (carry, y), "
            f"but it is {outputs.describe_tree(output)}. Return `carry, None` if there is no y."
        )
    carry, y = root.children
    count = len(get_leaf_indices(carry))
    return Structure(carry, count), Structure(_offset_leaf_indices(y, -count), output.structure.num_leaves - count)


def _offset_leaf_indices(node: Node | int, offset: int) -> Node | int:
    return (
        node + offset
        if isinstance(node, int)
        else node._replace(children=tuple(_offset_leaf_indices(x, offset) for x in node.children))
    )


def _gains_sharding(input_type: Aval, returned: Aval) -> bool:
    """Return whether a replicated input, such as an array of zeros, is returned sharded."""
    if not (isinstance(input_type, ShapedArray) and isinstance(returned, ShapedArray)):
        return False
    return any(returned.sharding.spec) and not any(input_type.sharding.spec) and input_type.shape == returned.shape


def _find_promotion(input_type: Aval, returned: Aval) -> tuple[np.dtype, bool, frozenset[Hashable]] | None:
    """Return the dtype, weak type flag and varying axes that the initial value needs, or None if it is unchanged."""
    if input_type is returned or not (isinstance(input_type, ShapedArray) and isinstance(returned, ShapedArray)):
        return None
    axes = get_varying_axes(input_type) | get_varying_axes(returned)
    if input_type.dtype != returned.dtype and input_type.weak_type and literals.promotes_to(input_type, returned):
        return returned.dtype, False, axes
    return (input_type.dtype, input_type.weak_type, axes) if axes != get_varying_axes(input_type) else None
