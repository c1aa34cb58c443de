"""Helpers that report which passes and rules apply to a function."""

import jax

from stagedflow._passes import log


def collect_log_entries(f, *args, platforms=None):
    with log.record_entries() as log_entries:
        jax.jit(lambda *xs: f(*xs)).trace(*args).lower(lowering_platforms=platforms)
    return log_entries


def get_applied_passes(f, *args, platforms=None):
    return {entry.name for entry in collect_log_entries(f, *args, platforms=platforms) if entry.is_applied}


def get_temp_bytes(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def get_line(function, offset):
    """Return the `file:line` that is `offset` lines below the definition of `function`."""
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"
