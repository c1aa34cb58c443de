"""`associative_scan`."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from stagedflow._compat.avals import is_symbolic, typeof
from stagedflow._compat.runtime import is_jit_disabled
from stagedflow._ops import python_loops
from stagedflow._ops.arguments import parse_static_int
from stagedflow._ops.axes import reject_static_values
from stagedflow._ops.operators import vectorize_operator
from stagedflow._rules import recurrence
from stagedflow._staging.names import format_type, get_leaf_names, get_parameter_names
from stagedflow._staging.outputs import make_mismatch_error
from stagedflow.extend import Function, call_expansion, leaves_like, public, require_callable, split
from stagedflow.extend.trees import typed
from stagedflow.tree import Structure
from stagedflow.tree._match import format_bullets
from stagedflow.tree._structure import Node

T = TypeVar("T")
_NAME = "associative_scan"


@public
def associative_scan(fn: Callable[[T, T], T], elems: T, reverse: bool = False, axis: int = 0) -> T:
    """Compute the inclusive prefix scan of `elems` with an associative operator.

    Args:
        fn: The operator. It may take two single elements or two batches of elements.
        elems: A pytree of arrays that have the same size along `axis`.
        reverse: Whether to scan from the last element to the first.
        axis: The axis to scan over.

    Returns:
        A pytree like `elems`, whose element `i` combines the elements up to and including `i`.
    """
    require_callable(_NAME, fn=fn)
    leaves, tree = split(elems)
    statics = (fn, tree, bool(reverse), parse_static_int(_NAME, "axis", axis, minimum=None))
    if not is_jit_disabled():
        # lax does not trace `fn`, so outside `jit` it may be a NumPy function or read concrete values.
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return tree.unflatten(call_expansion(_NAME, _expand, (*statics, True), leaves)[0])
    return tree.unflatten(_expand(*statics, False, python_loops.convert_to_arrays(leaves))[0])


def _expand(
    fn: Callable[..., object], tree: Structure, reverse: bool, axis: int, is_staged: bool, arrays: list[Array]
) -> tuple[list[Array], None]:
    function = Function(fn, _NAME, "fn")
    if not arrays:
        reject_static_values(function, tree, "elems")
        return [], None
    # As in lax, a negative axis counts from the end of the first array.
    scan_axis = axis + arrays[0].ndim if axis < 0 else axis
    sizes = [x.shape[scan_axis] if 0 <= scan_axis < x.ndim else None for x in arrays]
    if invalid := [i for i, size in enumerate(sizes) if size is None or size != sizes[0]]:
        paths = get_leaf_names(tree, "elems")
        lines = format_bullets(sorted({0, *invalid}), lambda i: f"{paths[i]} is {format_type(typeof(arrays[i]))}")
        rule = "the same first dimension" if axis == 0 else f"an axis {axis} of the same size"
        hint = "Pad or slice them to one size, or choose another axis."
        if not any(x.ndim for x in arrays):
            hint = "Make an array of the elements, for example with `stagedflow.tree.stack`."
        raise ValueError(f"{_NAME}: the arrays of elems must have {rule} for {function}:\n{lines}\n{hint}")

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        result, root = fn(tree.unflatten(a), tree.unflatten(b)), tree.root
        # lax accepts a plain tuple in place of a namedtuple or another registered node.
        if isinstance(root, Node) and root.is_registered and type(result) is tuple:
            result = root.build(list(result)) if len(result) == len(root.children) else result
        input_type, name = typed(a, tree), get_parameter_names(fn, 1)[0]
        leaves = leaves_like(function, result, input_type, name)
        have_equal_dtypes = lambda x, y: x.dtype == y.dtype
        if differences := input_type.find_differences(typed(leaves, tree), have_equal_dtypes):
            rule = f"{_NAME}: in {function}, the arguments and the result must have equal dtypes"
            raise make_mismatch_error(rule, differences, name, "input", "output", "Revise the function or elems.")
        return leaves

    if is_symbolic(arrays[0].shape[scan_axis]):
        raise NotImplementedError(f"{_NAME}: associative scan over axis of non-constant size {sizes[0]}. Use `scan`.")
    operator = (
        vectorize_operator(combine, list(map(typeof, arrays)), scan_axis) if arrays[0].shape[scan_axis] > 1 else combine
    )
    return (recurrence.run_associative_scan if is_staged else recurrence.scan_in_parallel)(
        operator, arrays, scan_axis, reverse
    ), None
