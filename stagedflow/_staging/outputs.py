"""Comparison of a function's result with its expected structure and types, and the resulting error messages."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from jax import Array, ShapeDtypeStruct
from jax.api_util import shaped_abstractify

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import AbstractValue, ShapedArray, is_same_type, typeof
from stagedflow._compat.jaxprs import Aval, Jaxpr, Value
from stagedflow._staging import literals
from stagedflow._staging.arrays import is_array, split
from stagedflow._staging.names import format_type
from stagedflow.tree._match import Difference, Match, describe_node, format_bullets, match_structures
from stagedflow.tree._structure import Structure, partition

ErrorFactory = Callable[[list[Difference]], Exception]


@dataclasses.dataclass(frozen=True)
class Typed:
    """A pytree structure with the abstract value of each leaf.

    Args:
        structure: The structure, including static leaves.
        avals: The type of each array, in the order that `split` returns them.
    """

    structure: Structure
    avals: Sequence[Aval]

    def match(self, actual: "Typed") -> Match:
        return match_structures(
            self.structure, actual.structure, self._format_leaf, actual._format_leaf, lists_are_tuples=True
        )

    def _format_leaf(self, index: int) -> str:
        return format_type(self.avals[index])

    def find_leaf_indices(self, actual: "Typed", make_error: ErrorFactory) -> list[int]:
        """Return the index in `actual` of each leaf. Raise `make_error(differences)` if the structures differ."""
        matching = self.match(actual)
        if matching.differences:
            raise make_error(self.find_differences(actual, _are_promotable))
        return [i for i in matching.indices if i is not None]

    def extract_arrays(self, tree: object, make_error: ErrorFactory) -> list[Array]:
        """Return the arrays of `tree` in the leaf order of this structure."""
        leaves, structure = split(tree)
        return [leaves[i] for i in self.find_leaf_indices(typed(leaves, structure), make_error)]

    def find_differences(
        self, actual: "Typed", are_compatible: Callable[[Aval, Aval], bool] = is_same_type
    ) -> list[Difference]:
        """Return the differences in structure, and the leaves whose types fail `are_compatible`."""
        matching = self.match(actual)
        pairs = [(i, self.avals[i], actual.avals[j]) for i, j in enumerate(matching.indices) if j is not None]
        mismatched = [(i, a, b) for i, a, b in pairs if a is not b and not are_compatible(a, b)]
        paths = self.structure.paths() if mismatched else []
        return matching.differences + [Difference(paths[i], "type", *_format_type_pair(a, b)) for i, a, b in mismatched]


def _are_promotable(a: Aval, b: Aval) -> bool:
    """Return whether two types may become equal after weak types are promoted."""
    if not (isinstance(a, ShapedArray) and isinstance(b, ShapedArray)):
        return is_same_type(a, b)
    return a.shape == b.shape and (a.dtype == b.dtype or literals.find_promotion_target([a, b]) is not None)


def are_type_differences(differences: Sequence[Difference]) -> bool:
    return all(difference.kind == "type" for difference in differences)


def _format_type_pair(a: Aval, b: Aval) -> tuple[str, str]:
    return (format_type(a), format_type(b)) if format_type(a) != format_type(b) else (repr(a), repr(b))


def make_mismatch_error(
    rule: str, differences: Sequence[Difference], name: str, expected_label: str, actual_label: str, hint: str
) -> TypeError:
    """Return the error for trees that violate `rule`, listing each difference by its path under `name`."""
    lines = format_bullets(differences, lambda difference: difference.describe(name, expected_label, actual_label))
    kinds = {difference.kind for difference in differences}
    hints = [hint]
    # A type is formatted as `float32[2,3]`, with any sharding inside or after the brackets.
    types = [(d.expected.partition("["), d.actual.partition("[")) for d in differences if d.kind == "type"]
    if any(a[0] != b[0] for a, b in types):
        hints.append("Convert one side with `.astype(...)`, so that the dtypes are equal.")
    if any(_parse_shape(a[2]) != _parse_shape(b[2]) for a, b in types):
        hints.append("Reshape, pad or broadcast one side, so that the shapes are equal.")
    if "static" in kinds:
        hints.append("A value that is not an array is static, and cannot change. Encode it as an array if it must.")
    return TypeError(f"{rule}, but they differ:\n{lines}\n{' '.join(hints)}")


def _parse_shape(dimensions: str) -> list[str]:
    return [size.partition("@")[0] for size in re.sub(r"@\(.*?\)", "", dimensions).partition("]")[0].split(",")]


def describe_tree(typed: Typed) -> str:
    """Return a short description of the root of a tree."""
    root = typed.structure.root
    return f"a single {format_type(typed.avals[root])}" if isinstance(root, int) else describe_node(root)


def permute_outputs(jaxpr: Jaxpr, indices: Sequence[int]) -> Jaxpr:
    """Permute the leading outputs of `jaxpr` by `indices`."""
    if all(i == index for i, index in enumerate(indices)):
        return jaxpr
    return jaxprs.replace_fields(jaxpr, outvars=[*(jaxpr.outvars[i] for i in indices), *jaxpr.outvars[len(indices) :]])


def abstractify_tree(tree: object) -> Typed:
    """Return the structure and types of a pytree of arrays or abstract values. A `Typed` is returned unchanged."""
    if isinstance(tree, Typed):
        return tree
    is_abstract = lambda value: isinstance(value, AbstractValue | ShapeDtypeStruct)
    leaves, structure = partition(tree, lambda value: is_abstract(value) or is_array(value))
    return Typed(structure, [shaped_abstractify(leaf) if is_abstract(leaf) else typeof(leaf) for leaf in leaves])


def typed(leaves: Sequence[Value], structure: Structure) -> Typed:
    """Describe a pytree that is already split.

    Args:
        leaves: The arrays that `split` returned.
        structure: The structure that `split` returned.

    Returns:
        `structure` with the type of each array.
    """
    return Typed(structure, [typeof(leaf) for leaf in leaves])
