"""The link between the forward and the backward pass of a loop whose gradient rematerializes its steps.

A kernel does not round as XLA does, and an adaptive solver whose rematerialized steps differ from the stored ones has
a wrong gradient. The passes are lowered separately, perhaps into different executables. So both carry one
`GradientPair` in their region's options, and follow its verdict instead of selecting independently.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from stagedflow._cache.parameters import HasCacheKey
from stagedflow._ir import sites


class Verdict(NamedTuple):
    """For each platform, why both passes stay with XLA, or None if both are kernels."""

    cpu: str | None
    cuda: str | None


class GradientPair(HasCacheKey):
    """`select` runs on first use, because a pair inside another follows the outer verdict and never needs its own."""

    def __init__(self, select: Callable[[], Verdict]) -> None:
        self._state: Callable[[], Verdict] | Verdict = select
        # Overrides are in the key of every cache, so only programs that have the same ones share this pair.
        self._has_overrides = bool(sites.overrides.value)
        self._is_final = not self._has_overrides

    def _select_verdict(self) -> Verdict:
        # Dropping `select` releases the loop's jaxpr, and with it the user's custom derivative rules.
        if callable(state := self._state):
            state = self._state = state()
        return state

    def get_verdict(self) -> Verdict:
        """A pass may be compiled with the result, so it never changes afterwards."""
        self._is_final = True
        return self._select_verdict()

    def can_refuse_kernels(self) -> bool:
        return not self._is_final or all(self._select_verdict())

    def refuse_kernels(self, reason: str) -> None:
        """Leave both passes to XLA, which requires `can_refuse_kernels`."""
        if not self._is_final:
            self._state, self._is_final = Verdict(reason, reason), True

    def get_cache_key(self) -> Hashable:
        """An override may still change the verdict, so such a pair shares no executable with another."""
        verdict = self._select_verdict()
        return self if self._has_overrides else verdict

    def __repr__(self) -> str:
        return "<gradient pair>"
