"""Faster, safer `cond`, `scan` and `while_loop` for JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from stagedflow._compat.version import check_jax_compatibility

with check_jax_compatibility():
    from stagedflow import extend, lax, tree
    from stagedflow._cache import protocols as _protocols
    from stagedflow._cache import pure as _pure
    from stagedflow._cache.stage import stage, stage_branches
    from stagedflow._ir.region import plain
    from stagedflow._ir.region import region_p as _region_p
    from stagedflow._ir.sites import PassResult
    from stagedflow._ops.associative import associative_scan
    from stagedflow._ops.conditionals import cond, switch
    from stagedflow._ops.fori_loops import fori_loop
    from stagedflow._ops.maps import map, map_items
    from stagedflow._ops.scans import scan, scan_while
    from stagedflow._ops.solves import custom_linear_solve, custom_root
    from stagedflow._ops.while_loops import while_loop
    from stagedflow._passes.log import disable_passes
    from stagedflow._programs.compare import ArrayDifference, Comparison, Measurement, compare
    from stagedflow._programs.explain import Report, explain
    from stagedflow._programs.install import install, uninstall
    from stagedflow._programs.install import load_ipython_extension as load_ipython_extension
    from stagedflow._programs.install import unload_ipython_extension as unload_ipython_extension
    from stagedflow._programs.kernel_overrides import forbid_kernels, force_kernels
    from stagedflow._programs.optimize import optimize
    from stagedflow._programs.report import KernelReport, LoopReport

_pure.register_pure_package(__name__)
_protocols.register_region_primitive(_region_p)

if TYPE_CHECKING:
    from stagedflow import testing as testing

__version__ = "0.3.0"

# `testing` is excluded and imported lazily, because it needs an optional dependency.
__all__ = [
    "ArrayDifference",
    "Comparison",
    "KernelReport",
    "LoopReport",
    "Measurement",
    "PassResult",
    "Report",
    "associative_scan",
    "compare",
    "cond",
    "custom_linear_solve",
    "custom_root",
    "disable_passes",
    "explain",
    "extend",
    "forbid_kernels",
    "force_kernels",
    "fori_loop",
    "install",
    "lax",
    "map",
    "map_items",
    "optimize",
    "plain",
    "scan",
    "scan_while",
    "stage",
    "stage_branches",
    "switch",
    "tree",
    "uninstall",
    "while_loop",
]


def __getattr__(name: str) -> ModuleType:
    if name == "testing":
        return importlib.import_module("stagedflow.testing")
    raise AttributeError(f"module 'stagedflow' has no attribute {name!r}")
