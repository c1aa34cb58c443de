"""The extension API for authors of control-flow operations. It is identical on every supported JAX version.

The built-in operations trace, cache and run user functions only through these names.
"""

from stagedflow import _region  # noqa: F401
from stagedflow._cache.stage import stage, stage_branches
from stagedflow._compat.effects import allow_effect
from stagedflow._compat.jaxprs import Eqn, Jaxpr, run
from stagedflow._compat.lowering import Target
from stagedflow._compat.tracebacks import public
from stagedflow._compat.zeros import instantiate_zeros, is_zero, prune_zeros
from stagedflow._ir.batch import Batch
from stagedflow._ir.define import define
from stagedflow._ir.definition import Definition
from stagedflow._ir.expansion import call_expansion
from stagedflow._ir.views import Cond, Scan, While, view
from stagedflow._ir.walk import evaluate, walk
from stagedflow._staging.arrays import split
from stagedflow._staging.branches import StagedBranches, stage_choice
from stagedflow._staging.carry import StagedLoop, stage_loop
from stagedflow._staging.names import require_callable
from stagedflow._staging.trace import Function, Staged
from stagedflow.extend import jaxprs, trees, values
from stagedflow.extend._checks import leaves_like, require_param, require_same_tree, require_same_types, split_aux
from stagedflow.extend._operation import operation
from stagedflow.extend._rewriting import callee, close, rewrite

__all__ = [
    "Batch",
    "Cond",
    "Definition",
    "Eqn",
    "Function",
    "Jaxpr",
    "Scan",
    "Staged",
    "StagedBranches",
    "StagedLoop",
    "Target",
    "While",
    "allow_effect",
    "call_expansion",
    "callee",
    "close",
    "define",
    "evaluate",
    "instantiate_zeros",
    "is_zero",
    "jaxprs",
    "leaves_like",
    "operation",
    "prune_zeros",
    "public",
    "require_callable",
    "require_param",
    "require_same_tree",
    "require_same_types",
    "rewrite",
    "run",
    "split",
    "split_aux",
    "stage",
    "stage_branches",
    "stage_choice",
    "stage_loop",
    "trees",
    "values",
    "view",
    "walk",
]
