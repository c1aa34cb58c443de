"""`jax.lax` with stagedflow's control flow. `from stagedflow import lax` is a drop-in replacement."""

from typing import Any as _Any

import jax.lax as _lax
from jax.lax import *  # noqa: F403

from stagedflow._ops.associative import associative_scan as associative_scan
from stagedflow._ops.conditionals import cond as cond
from stagedflow._ops.conditionals import switch as switch
from stagedflow._ops.fori_loops import fori_loop as fori_loop
from stagedflow._ops.maps import map as map
from stagedflow._ops.maps import map_items as map_items
from stagedflow._ops.scans import scan as scan
from stagedflow._ops.scans import scan_while as scan_while
from stagedflow._ops.solves import custom_linear_solve as custom_linear_solve
from stagedflow._ops.solves import custom_root as custom_root
from stagedflow._ops.while_loops import while_loop as while_loop


def __getattr__(name: str) -> _Any:
    """Forward a deprecated name to `jax.lax`, which emits its warning."""
    if name.startswith("__"):  # such as `__path__`, which would make this a package
        raise AttributeError(f"module 'stagedflow.lax' has no attribute {name!r}")
    return getattr(_lax, name)
