"""A cached property that is safe to evaluate recursively in several threads."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """Python 3.11 holds one lock per property for all instances, so two properties that use each other can deadlock."""

    def __init__(self, func: Callable[..., T]) -> None:
        super().__init__(func)
        self.lock = contextlib.nullcontext()
