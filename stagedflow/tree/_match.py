"""Matching of the leaves of two structures by path, and descriptions of their differences."""

import dataclasses
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from jax import tree_util

from stagedflow.tree._structure import DICT_TYPES, SEQUENCE_TYPES, KeyPath, Node, Static, Structure

T = TypeVar("T")
Kind = Literal["node", "length", "keys", "metadata", "static", "type"]
MAX_LISTED_ITEMS = 10

_repr = reprlib.Repr()
_repr.maxother = _repr.maxstring = 100
format_short = _repr.repr


@dataclasses.dataclass(frozen=True)
class Difference:
    """One difference between two pytrees.

    Args:
        path: The key path of the node or leaf that differs.
        kind: What differs: "node", "length", "keys", "metadata", "static" or "type".
        expected: A description of the expected value.
        actual: A description of the actual value.
        missing: The dict keys that only the expected pytree has.
        extra: The dict keys that only the actual pytree has.
    """

    path: KeyPath
    kind: Kind
    expected: str
    actual: str
    missing: tuple[object, ...] = ()
    extra: tuple[object, ...] = ()

    def describe(self, name: str = "", expected_in: str = "expected", actual_in: str = "actual") -> str:
        """Format the difference as one line, with its path under `name` and a label for each side."""
        location = name + tree_util.keystr(self.path) or "the root"
        sides = f"{self.expected} ({expected_in}) but {self.actual} ({actual_in})"
        return f"{location}: {sides}{format_key_differences(self.missing, self.extra)}"


@dataclasses.dataclass(frozen=True)
class Match:
    """`indices[i]` is the index of the actual leaf at the path of expected leaf `i`, or None below a difference."""

    indices: list[int | None]
    differences: list[Difference]


def match_structures(
    expected: Structure,
    actual: Structure,
    describe_expected: Callable[[int], str] = lambda _: "a leaf",
    describe_actual: Callable[[int], str] = lambda _: "a leaf",
    lists_are_tuples: bool = False,
) -> Match:
    """Match leaves by path, and dict keys by name. `describe_expected` and `describe_actual` take a leaf index."""
    if _are_identical(expected.root, actual.root):
        return Match(list(range(expected.num_leaves)), [])
    result = Match([None] * expected.num_leaves, [])

    def visit(a: Node | int, b: Node | int, path: KeyPath) -> None:
        def add_difference(
            kind: Kind, describe: Callable[[Node], str] = describe_node, **keys: tuple[object, ...]
        ) -> None:
            expected_text = describe_expected(a) if isinstance(a, int) else describe(a)
            actual_text = describe_actual(b) if isinstance(b, int) else describe(b)
            result.differences.append(Difference(path, kind, expected_text, actual_text, **keys))

        if isinstance(a, int) or isinstance(b, int):
            return add_difference("node")  # two leaves are matched by their parents, or are identical roots
        if a.type is not b.type and not (lists_are_tuples and a.type in SEQUENCE_TYPES and b.type in SEQUENCE_TYPES):
            return add_difference("node")
        counterparts: Sequence[Node | int | None] = b.children
        if a.type is Static:
            return None if are_values_equal(a.aux, b.aux) else add_difference("static")
        if a.type in DICT_TYPES:
            by_key = dict(zip(b.keys, b.children, strict=True))
            counterparts = [by_key.pop(key, None) for key in a.keys]
            missing = tuple(key for key, counterpart in zip(a.keys, counterparts, strict=True) if counterpart is None)
            if missing or by_key:
                add_difference("keys", missing=missing, extra=tuple(by_key))
        elif len(a.children) != len(b.children):
            return add_difference("length")
        elif not are_values_equal(a.aux, b.aux):
            return add_difference(
                "metadata", lambda node: f"{node.type.__name__} with metadata {format_short(node.aux)}"
            )
        for i, (child, counterpart) in enumerate(zip(a.children, counterparts, strict=True)):
            if type(child) is int and type(counterpart) is int:
                result.indices[child] = counterpart
            elif counterpart is not None:
                visit(child, counterpart, (*path, a.get_path_entry(i)))
        return None

    visit(expected.root, actual.root, ())
    return result


def _are_identical(a: Node | int, b: Node | int) -> bool:
    """The fast path: a single tuple comparison."""
    try:
        return a == b
    except (ValueError, TypeError):  # `==` reached an array in a node's metadata
        return False


def are_values_equal(a: Any, b: Any) -> bool:
    """Compare static values or metadata, which may be or contain NumPy arrays."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    try:
        return bool(a == b)
    except ValueError:  # `==` reached an array inside a container
        return (
            type(a) is type(b) and type(a) in SEQUENCE_TYPES and len(a) == len(b) and all(map(are_values_equal, a, b))
        )


def format_bullets(lines: Sequence[T], format_item: Callable[[T], str] = str) -> str:
    """Format an indented list of at most `MAX_LISTED_ITEMS` items, followed by a count of the rest."""
    formatted = [f"  * {format_item(line)}" for line in lines[:MAX_LISTED_ITEMS]]
    if len(lines) > MAX_LISTED_ITEMS:
        formatted.append(f"  * ... and {len(lines) - MAX_LISTED_ITEMS} more")
    return "\n".join(formatted)


def format_key_differences(missing: Sequence[object], extra: Sequence[object]) -> str:
    return "".join(
        f"; {kind} keys {format_keys(keys)}" for kind, keys in [("missing", missing), ("extra", extra)] if keys
    )


def format_keys(keys: Sequence[object]) -> str:
    suffix = f", ... and {len(keys) - MAX_LISTED_ITEMS} more" if len(keys) > MAX_LISTED_ITEMS else ""
    return "[" + ", ".join(map(format_short, keys[:MAX_LISTED_ITEMS])) + suffix + "]"


def describe_node(node: Node) -> str:
    if node.type is type(None):
        return "None"
    if node.type is Static:
        return f"the static value {format_short(node.aux)}"
    if node.type in DICT_TYPES:
        return f"a {node.type.__name__} with keys {format_keys(node.keys)}"
    return f"a {node.type.__name__} of length {len(node.children)}"
