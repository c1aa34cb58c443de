"""Keeping a scan's effects in its steps when it is differentiated.

Before 0.12, JAX splits the body by partial evaluation. It hoists an effect that does not depend on the carry, and drops
an `io_callback` whose result is unused. So the body goes in a region that is split only if its first operand is known.
That operand is a new integer carry, which has no derivative, so autodiff can still split the region.
"""

import numpy as np
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.effects import get_external_effects
from stagedflow._compat.version import JAX
from stagedflow._ir.lists import split_list
from stagedflow._ir.options import Options
from stagedflow._ir.region import bind_region
from stagedflow._ir.views import Scan

_ATOMIC_STEP_OPTIONS = Options(saves_forward=False, is_whole_step=True)


def bind_scan(loop: Scan) -> list[Array]:
    if JAX >= (0, 12) or not get_external_effects(loop.body):
        return loop.bind()
    const_count, initial_counter = len(loop.consts), np.int32(0)
    run_and_count = lambda i, *args: [i + 1, *jaxprs.run(loop.body, *args)]
    counting_body = jaxprs.trace_closed(run_and_count, [typeof(initial_counter), *loop.body.in_avals])

    def run_step(*args: Array) -> list[Array]:
        consts, counter, rest = split_list(args, const_count, 1)
        return bind_region(counting_body, *counter, *consts, *rest, options=_ATOMIC_STEP_OPTIONS)

    avals = [*loop.body.in_avals[:const_count], typeof(initial_counter), *loop.body.in_avals[const_count:]]
    body = jaxprs.trace_closed(run_step, avals, loop.body.debug_info.with_unknown_names())
    return loop.replace(body=body, carry=[initial_counter, *loop.carry]).bind()[1:]
