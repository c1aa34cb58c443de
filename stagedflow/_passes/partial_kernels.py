"""Divides the body of a loop that stays with XLA into segments, each of which may be a kernel of its own."""

import itertools
from collections.abc import Iterator
from functools import partial

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compiler.schedule.size_limits import suits_a_cpu_kernel
from stagedflow._cost.model import CostModel
from stagedflow._ir import dataflow
from stagedflow._ir.region import region_p

# A shorter segment gains less than its launch, and the fusions that XLA loses at its ends, cost.
_MIN_SEGMENT_SECONDS, _MIN_SEGMENT_FRACTION = 2e-5, 0.2


def _outline_segments(body: Jaxpr, model: CostModel) -> Iterator[tuple[Eqn, bool]]:
    remaining_count, estimate_seconds = len(body.eqns), partial(model.estimate_equations_seconds, with_overhead=True)
    min_seconds = max(_MIN_SEGMENT_SECONDS, _MIN_SEGMENT_FRACTION * estimate_seconds(body.eqns))
    for is_supported, group in itertools.groupby(body.eqns, suits_a_cpu_kernel):
        eqns = list(group)
        remaining_count -= len(eqns)
        if not is_supported or estimate_seconds(eqns) < min_seconds:
            yield from ((eqn, False) for eqn in eqns)
            continue
        live_vars = set(dataflow.find_free_variables(body.eqns[len(body.eqns) - remaining_count :], body.outvars))
        inputs, outputs = dataflow.find_free_variables(eqns), [y for eqn in eqns for y in eqn.outvars if y in live_vars]
        params = {"call_jaxpr": jaxprs.make_jaxpr(inputs, outputs, eqns)}
        yield jaxprs.rebuild_eqn(eqns[0], region_p, inputs, outputs, params), True


def outline_segments(body: Jaxpr, model: CostModel) -> tuple[Jaxpr, set[Eqn]]:
    """Return `body` with a call for each long run of equations between those that no kernel holds, and the calls."""
    if all(map(suits_a_cpu_kernel, body.eqns)):
        return body, set()
    pairs = list(_outline_segments(body, model))
    calls = {eqn for eqn, is_call in pairs if is_call}
    return jaxprs.replace_fields(body, eqns=[eqn for eqn, _ in pairs]) if calls else body, calls
