"""A bounded LRU cache whose entries are evicted when an object that they depend on is garbage-collected.

It has no lock, which could be held during a collection or a fork. Each mutation is one atomic dict operation.
"""

import dataclasses
import gc
import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from stagedflow._compat.runtime import register_cache

V = TypeVar("V")

_clock = itertools.count()


@dataclasses.dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    nbytes: int
    weak_references: list[weakref.ref[object]]
    last_use: int


class BoundedCache(Generic[V]):
    """Stores at most `capacity` entries, whose declared sizes total at most `max_bytes`."""

    def __init__(self, name: str, capacity: int, max_bytes: int = 0) -> None:
        self.entries: dict[Hashable, _Entry[V]] = {}
        self._capacity, self._max_bytes = capacity, max_bytes
        register_cache(self, name)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.copy().values())

    def get(self, key: Hashable) -> V | None:
        if (entry := self.entries.get(key)) is None:
            return None
        entry.last_use = next(_clock)
        return entry.value

    def put(self, key: Hashable, value: V, dependencies: Iterable[object] = (), nbytes: int = 0) -> None:
        if nbytes > self._max_bytes:
            return
        try:
            weak_references = [
                weakref.ref(dependency, lambda _: self.entries.pop(key, None)) for dependency in dependencies
            ]
        except TypeError:  # a dependency does not support weak references
            return
        self.entries[key] = _Entry(value, nbytes, weak_references, next(_clock))
        if len(self.entries) > self._capacity or (nbytes and self.nbytes > self._max_bytes):
            self._evict_least_recent()

    def _evict_least_recent(self) -> None:
        newest_first, total_bytes = sorted(self.entries.copy().items(), key=lambda item: -item[1].last_use), 0
        # Evict an eighth at once, so that a full cache does not sort on every insertion.
        retained_count = self._capacity * 7 // 8 if len(newest_first) > self._capacity else self._capacity
        for index, (key, entry) in enumerate(newest_first):
            total_bytes += entry.nbytes
            if index >= retained_count or (entry.nbytes and total_bytes > self._max_bytes):
                self.entries.pop(key, None)

    def cache_clear(self) -> None:
        self.entries = {}


class GCClearedCache(BoundedCache[V]):
    """A cache that is cleared before each full garbage collection.

    Its values reference their own dependencies, which would otherwise never be collected.
    """

    def put(self, key: Hashable, value: V, dependencies: Iterable[object] = (), nbytes: int = 0) -> None:
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        super().put(key, value, dependencies, nbytes)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == 2:
            self.cache_clear()
