"""Python execution of loops under `jax.disable_jit`, where the body receives concrete values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stagedflow._compat.avals import convert_dtype
from stagedflow._ir.lists import merge_lists
from stagedflow._ops import masks
from stagedflow._ops.axes import Axes, ScanInputs, move_output_axes
from stagedflow._staging.carry import make_carry_error, require_pair
from stagedflow._staging.literals import promotes_to, require_representable
from stagedflow._staging.names import get_leaf_names, get_parameter_names
from stagedflow._staging.outputs import make_mismatch_error
from stagedflow.extend import Function, split
from stagedflow.extend.trees import typed
from stagedflow.extend.values import zeros
from stagedflow.tree import Difference, Structure


def convert_to_arrays(leaves: Sequence[ArrayLike]) -> list[Array]:
    return [jnp.asarray(leaf) for leaf in leaves]


def update_carry(body: Function, carry: Sequence[Array], tree: Structure, value: object) -> list[Array]:
    """Return the arrays of `value` in the leaf order of `carry`, with weak types promoted to the carry's dtypes."""
    get_carry_name = lambda: get_parameter_names(body.f, 2)[1 if body.operation == "fori_loop" else 0]
    leaves = convert_to_arrays(
        typed(carry, tree).extract_arrays(
            value, lambda differences: make_carry_error(body, differences, get_carry_name())
        )
    )
    for i, (old, new) in enumerate(zip(carry, leaves, strict=True)):
        if new.dtype != old.dtype and promotes_to(new.aval, old.aval):
            require_representable(
                new, old.dtype, f"{body.operation}: {get_leaf_names(tree, get_carry_name())[i]} of {body}, as returned,"
            )
            leaves[i] = convert_dtype(new, old.dtype, old.aval.weak_type)
    return leaves


def run_scan(
    body: Function,
    call: Callable[..., tuple[object, object]],
    init: object,
    inputs: ScanInputs,
    out_axes: Axes,
    reverse: bool = False,
    mask: Array | np.ndarray | None = None,
    predicate: Callable[..., ArrayLike] = lambda _: True,
) -> tuple[Any, Any, Array] | None:
    """Return the final carry, the ys and the step count. Return None if no step runs, since the ys have no type."""

    def make_structure_error(differences: list[Difference]) -> Exception:
        rule = f"{body.operation}: every step of {body} must return the same structure"
        return make_mismatch_error(rule, differences, "y", "first step", "later step", "Revise the function.")

    if mask is not None:
        masks.require_length(mask, inputs.length)
    carry, tree = split(init)
    carry, rows, y_type = convert_to_arrays(carry), {}, None
    for i in reversed(range(inputs.length)) if reverse else range(inputs.length):
        if not predicate(tree.unflatten(carry)):
            break
        if mask is None or mask[i]:
            x = merge_lists(inputs.is_scanned, [jnp.asarray(x[i]) for x in inputs.scanned], inputs.broadcast)
            result = call(tree.unflatten(carry), inputs.step_type.structure.unflatten(x))
            require_pair(body, typed(*split(result)))
            carry = update_carry(body, carry, tree, result[0])
            y_type = y_type or typed(*split(result[1]))
            rows[i] = convert_to_arrays(y_type.extract_arrays(result[1], make_structure_error))
    if y_type is None:
        return None
    zero_row = list(map(zeros, y_type.avals)) if len(rows) < inputs.length else []
    columns = zip(*(rows.get(i, zero_row) for i in range(inputs.length)), strict=True)
    ys = move_output_axes(body.operation, list(map(jnp.stack, columns)), y_type.structure, out_axes)
    return tree.unflatten(carry), y_type.structure.unflatten(ys), jnp.int32(len(rows))
