"""`STAGEDFLOW_DUMP=directory` writes each stage of each compilation to a file."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import jax

_sequence_numbers = itertools.count()


def get_directory() -> str | None:
    return os.environ.get("STAGEDFLOW_DUMP") or None


def should_verify() -> bool:
    """Whether the verifiers run after each pass. They follow the flag for JAX's own invariant checks."""
    return jax.config.jax_enable_checks or get_directory() is not None


def write_stage(name: str, format_stage: Callable[[], str]) -> None:
    """File names begin with the process ID and a sequence number, so that they sort in pipeline order."""
    if (directory := get_directory()) is not None:
        os.makedirs(directory, exist_ok=True)
        Path(directory, f"{os.getpid()}-{next(_sequence_numbers):05}-{name}").write_text(format_stage(), "utf-8")
