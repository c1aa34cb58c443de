"""Which passes are disabled, and a log of what the others did."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from stagedflow._ir import sites
from stagedflow._ir.sites import PassResult, Site

PASS_NAMES = (
    *("hoist_invariants", "recompute", "sparse_updates", "weight_layouts"),
    *("hoist_per_step", "sink_outputs", "sink_accumulations", "batch_axes", "kernels", "group_lanes", "drop_lanes"),
    *("defer_callbacks", "convolution_layouts"),
)
DISABLED_REASON = "the pass is switched off"


class _Log:
    """It is hashed by identity, so that a new log misses all of JAX's caches."""

    def __init__(self) -> None:
        self.entries: list[PassResult] = []


_disabled_passes = jax.make_user_context(frozenset())
_active_log = jax.make_user_context(None)


def _check_pass_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in PASS_NAMES]:
        raise ValueError(f"disable_passes: there is no pass {unknown[0]!r}. The passes are {', '.join(PASS_NAMES)}.")


@contextlib.contextmanager
def disable_passes(*names: str) -> Iterator[None]:
    """Disable passes for everything that is traced and compiled inside this context.

    Args:
        *names: The names of the passes, as `explain` prints them.

    Raises:
        ValueError: If one of `names` is not the name of a pass.
    """
    _check_pass_names(names)
    with _disabled_passes(_disabled_passes.value | frozenset(names)):
        yield


def disable_passes_globally(names: Sequence[str]) -> None:
    """Like `disable_passes`, for every thread and until the process exits."""
    _check_pass_names(names)
    _disabled_passes.set_global(frozenset(names))


@contextlib.contextmanager
def record_entries() -> Iterator[list[PassResult]]:
    """Yield a list of all that the passes report, including attempts whose code is discarded."""
    log = _Log()
    with _active_log(log):
        yield log.entries


@contextlib.contextmanager
def use_defaults() -> Iterator[None]:
    """Enable every pass and record nothing inside this context."""
    with _disabled_passes(frozenset()), _active_log(None):
        yield


def add_entry(subjects: Sequence[Site], pass_name: str, is_applied: bool, detail: str = "") -> None:
    """Report on each of `subjects`, or if there is none, on what is being transformed."""
    result = PassResult(pass_name, is_applied, detail)
    for notes in subjects or filter(None, [sites.current_notes.get()]):
        notes.results.append(result)
    if _active_log.value is not None:
        _active_log.value.entries.append(result)


def is_disabled(pass_name: str) -> bool:
    return pass_name in _disabled_passes.value
