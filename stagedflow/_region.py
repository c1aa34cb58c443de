"""Registration of the region primitive's rules.

The primitive is declared without rules in `_ir.region`, because rules and passes create regions too. None of them
imports this module.
"""

import functools

from stagedflow._compat import tables
from stagedflow._compat.lowering import register_target_lowering
from stagedflow._compat.tables import Rule
from stagedflow._ir.executables import run_eagerly
from stagedflow._ir.region import region_p
from stagedflow._passes.pipeline import run_optimized
from stagedflow._rules import installed
from stagedflow._rules.grad import derivatives
from stagedflow._rules.vmap import recording

# Each rule's first argument is the rule that it replaces, which transforms `call_jaxpr` as for any call primitive.
RULES: dict[tables.Table, Rule] = {
    "jvp": derivatives.jvp_region,
    "linearize": installed.delegate_scans_to_lax(derivatives.linearize_region),
    "transpose": derivatives.transpose_region,
    "vmap": installed.delegate_scans_to_lax(recording.batch_region),
}

for transformation, rule in RULES.items():
    tables.override_rule(region_p, transformation, rule)
region_p.def_impl(functools.partial(run_eagerly, region_p))
register_target_lowering(region_p, run_optimized)
