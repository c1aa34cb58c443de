"""`cond` and `switch`."""

from collections.abc import Callable, Iterable, Sequence
from typing import SupportsInt, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from stagedflow._compat.avals import is_concrete
from stagedflow._compat.runtime import is_jit_disabled
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ops.arguments import get_scalar_kind
from stagedflow._staging.names import describe_value
from stagedflow.extend import Cond, Function, call_expansion, public, require_callable, split, stage_choice
from stagedflow.tree import Structure

T = TypeVar("T")
_UNSET = object()


@public
def cond(
    pred: ArrayLike,
    true_fun: Callable[..., T],
    false_fun: Callable[..., T],
    *operands: object,
    operand: object = _UNSET,
) -> T:
    """Evaluate one of two branches.

    Args:
        pred: A boolean or real scalar. Nonzero is true.
        true_fun: The function to call if `pred` is true.
        false_fun: The function to call otherwise. Its result must have the structure and types of `true_fun`'s.
        *operands: The pytrees that the branch receives.
        operand: A single operand, as an alternative to `operands`.

    Returns:
        The result of the selected branch.

    Raises:
        TypeError: If `pred` is not a scalar, or the results of the branches differ in structure or type.
    """
    if not callable(true_fun) and callable(false_fun) and len(operands) == 2 and callable(operands[1]):
        # lax's other form: cond(pred, true_operand, true_fun, false_operand, false_fun)
        on_true, on_false = false_fun, operands[1]
        return cond(pred, lambda x, _: on_true(x), lambda _, y: on_false(y), true_fun, operands[0])
    require_callable("cond", true_fun=true_fun, false_fun=false_fun)
    operands = _resolve_operands("cond", operands, operand)
    kind = get_scalar_kind(pred)
    if kind not in ("b", "i", "u", "f"):
        raise _make_predicate_error(pred)
    if kind != "b" and isinstance(pred, int | float | np.generic | np.ndarray):
        pred = bool(pred)  # before JAX truncates it to 32 bits
    if is_jit_disabled() and is_concrete(pred):
        return true_fun(*operands) if pred else false_fun(*operands)
    return _call_conditional("cond", pred, (true_fun, false_fun), operands)


@public
def switch(index: ArrayLike, branches: Iterable[Callable[..., T]], *operands: object, operand: object = _UNSET) -> T:
    """Evaluate one of several branches.

    Args:
        index: An integer scalar, which is clamped to the range of `branches`.
        branches: Functions whose results have the same structure and types.
        *operands: The pytrees that the branch receives.
        operand: A single operand, as an alternative to `operands`.

    Returns:
        The result of the selected branch.

    Raises:
        TypeError: If `index` is not an integer scalar, or the results of the branches differ in structure or type.
        ValueError: If `branches` is empty.
    """
    if not isinstance(branches, Iterable) or isinstance(branches, dict):
        raise TypeError(f"switch: branches must be a sequence of callables, but it is {describe_value(branches)}.")
    functions = tuple(branches)
    if not all(map(callable, functions)):
        require_callable("switch", **{f"branches[{i}]": f for i, f in enumerate(functions)})
    operands = _resolve_operands("switch", operands, operand)
    if get_scalar_kind(index) not in ("i", "u"):
        raise _make_index_error(index)
    if not functions:
        raise ValueError("switch: Empty branch sequence. Give at least one branch.")
    run_in_python = is_jit_disabled() and is_concrete(index)
    if run_in_python or isinstance(index, int | np.generic | np.ndarray):
        index = min(max(int(cast(SupportsInt, index)), 0), len(functions) - 1)
        if run_in_python:
            return functions[index](*operands)
    if len(functions) == 1:
        return functions[0](*operands)
    return _call_conditional("switch", index, functions, operands)


def _is_non_scalar(value: object) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))


def _make_predicate_error(pred: object) -> TypeError:
    if pred is None:
        return TypeError("cond predicate is None. Pass a boolean scalar.")
    if _is_non_scalar(pred):
        return TypeError(
            f"cond: Pred must be a scalar, but it is {describe_value(pred)}. "
            "Reduce an array with `.any()` or `.all()`, or use `jnp.where` to choose for each element."
        )
    return TypeError(
        f"cond: Pred type must be either boolean or number, and not complex, but it is {describe_value(pred)}. "
        "Use a comparison to get a boolean."
    )


def _make_index_error(index: object) -> TypeError:
    if _is_non_scalar(index):
        return TypeError(
            f"switch: Branch index must be scalar, but it is {describe_value(index)}. "
            "Use `jax.vmap` to select a branch for each element."
        )
    return TypeError(
        f"switch: Index type must be an integer, but it is {describe_value(index)}. Convert it with `.astype(int)`."
    )


def _resolve_operands(operation: str, operands: tuple[object, ...], operand: object) -> tuple[object, ...]:
    if operand is _UNSET:
        return operands
    if operands:
        raise TypeError(f"{operation}: got both the keyword `operand` and positional operands. Pass only one of them.")
    return (operand,)


def _call_conditional(
    operation: str, selector: ArrayLike, fs: Sequence[Callable[..., T]], operands: Sequence[object]
) -> T:
    parts = [split(operand) for operand in operands]
    statics = (operation, fs, tuple(structure for _, structure in parts))
    arrays = [selector, *(x for leaves, _ in parts for x in leaves)]
    outs, out_tree = call_expansion(operation, _expand, statics, arrays)
    return out_tree.unflatten(outs)


def _expand(
    operation: str, fs: Sequence[Callable[..., object]], structures: Sequence[Structure], arrays: list[Array]
) -> tuple[list[Array], Structure]:
    selector, *operands = arrays
    roles = ("true_fun", "false_fun") if operation == "cond" else [f"branches[{i}]" for i in range(len(fs))]
    functions = [Function(f, operation, role) for f, role in zip(fs, roles, strict=True)]
    joined = stage_choice(functions, *operands, structures=structures)
    if operation == "cond":
        index, jaxprs = selector if selector.dtype == bool else selector != 0, joined.jaxprs[::-1]
    else:
        max_index = min(len(fs) - 1, jnp.iinfo(selector.dtype).max)
        index, jaxprs = (
            lax.clamp(np.array(0, selector.dtype), selector, np.array(max_index, selector.dtype)),
            joined.jaxprs,
        )
    return bind_forwarding(Cond(index, jaxprs, [*joined.consts, *operands])), joined.out_trees[0]
