"""Splitting and merging flat lists of operands."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def split_list(items: Sequence[T], *sizes: int) -> list[list[T]]:
    """Split `items` into consecutive sublists of these `sizes`, followed by the remainder."""
    sublists, start = [], 0
    for size in sizes:
        sublists.append(list(items[start : start + size]))
        start += size
    return [*sublists, list(items[start:])]


def filter_list(items: Sequence[T], mask: Sequence[object], value: bool = True) -> list[T]:
    """Return the `items` whose flag in `mask` equals `value`. Items beyond the end of `mask` are dropped."""
    return [item for item, flag in zip(items, mask, strict=True) if bool(flag) == value]


def merge_lists(mask: Sequence[object], if_true: Sequence[T], if_false: Sequence[T]) -> list[T]:
    """The inverse of `filter_list`."""
    sources = iter(if_false), iter(if_true)
    return [next(sources[bool(flag)]) for flag in mask]


def fill_missing(items: Sequence[T | None], replacements: Sequence[T]) -> list[T]:
    """Return `items`, with each None replaced by the next of `replacements`."""
    remaining = iter(replacements)
    return [next(remaining) if item is None else item for item in items]
