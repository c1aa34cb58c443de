"""An order on dict keys that is the same in every process, even for keys that do not support `<`."""

import dataclasses
import enum
import numbers
from collections.abc import Hashable, Sequence
from typing import Any


def argsort_keys(keys: Sequence[Hashable]) -> list[int]:
    """Return the indices that sort `keys` by value. Keys without a sortable value keep their insertion order."""
    sort_keys = keys if set(map(type, keys)) == {str} else [_get_sort_key(key) for key in keys]
    return sorted(range(len(keys)), key=sort_keys.__getitem__)  # type: ignore[arg-type]


def _get_sort_key(key: Any) -> tuple[str, Any]:
    # Equal keys of different types (1 and 1.0, a str and a StrEnum) must have the same sort key.
    if isinstance(key, str):
        return "str", str.__str__(key)
    if isinstance(key, numbers.Real):
        return "number", key
    if isinstance(key, bytes):
        return "bytes", key
    if isinstance(key, tuple):
        return "tuple", [_get_sort_key(part) for part in key]
    if isinstance(key, frozenset):
        return "frozenset", sorted(_get_sort_key(part) for part in key)
    type_name = f"{type(key).__module__}.{type(key).__qualname__}"
    if isinstance(key, enum.Enum):
        return type_name, [_get_sort_key(key.name)]
    if hasattr(key, "__qualname__"):
        return type_name, [_get_sort_key((getattr(key, "__module__", None), key.__qualname__))]
    if dataclasses.is_dataclass(key):
        return type_name, [
            _get_sort_key(getattr(key, field.name)) for field in dataclasses.fields(key) if field.compare
        ]
    text = repr(key)
    # The default `repr` contains an address, which differs between processes.
    if " at 0x" in text:
        return type_name, [
            _get_sort_key(item) for item in sorted(getattr(key, "__dict__", {}).items()) if _is_sortable_scalar(item[1])
        ]
    return type_name, [_get_sort_key(text)]


def _is_sortable_scalar(value: object) -> bool:
    return isinstance(value, str | bytes | numbers.Real | enum.Enum)
