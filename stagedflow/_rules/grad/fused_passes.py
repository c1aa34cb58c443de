"""The gradient of a large batch of short scans, with no residuals between its two passes.

The backward pass runs the scan again. In a kernel, a tile's residuals then stay in the cache, where those of the whole
batch would go to main memory and back. The passes are a gradient pair, so both runs of the scan round alike.
"""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.interpreters.ad import Zero

from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compat.tables import Rule
from stagedflow._compat.zeros import is_zero
from stagedflow._cost.trip_counts import estimate_trip_count
from stagedflow._ir import array_sizes, traits, walk
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import bind_region, region_p
from stagedflow._ir.views import Scan, view
from stagedflow._passes import gradient_pairs
from stagedflow._rules.grad.pair_selection import add_pair

# In bytes of the carries of all steps, which are the least that a gradient saves: for the batch, and for one element.
MIN_BATCH_BYTES, _MAX_ELEMENT_BYTES = 1 << 20, 16 << 10
_CPU = Target(("cpu",), partitioned=False, exported=False)


def count_carry_bytes(jaxpr: Jaxpr) -> float:
    """Count the carries of all steps of the scans in `jaxpr`, and in its regions."""
    regions = (eqn.params["call_jaxpr"] for eqn in jaxpr.eqns if eqn.primitive is region_p)
    scans = ((eqn, loop) for eqn in jaxpr.eqns if isinstance(loop := view(eqn), Scan))
    return sum(map(count_carry_bytes, regions)) + sum(
        estimate_trip_count(eqn) * (array_sizes.count_total_bytes(loop.inputs[1]) + count_carry_bytes(loop.body))
        for eqn, loop in scans
    )


def is_large_batch(jaxpr: Jaxpr, batch_size: int) -> bool:
    element_bytes = count_carry_bytes(jaxpr)
    return element_bytes <= _MAX_ELEMENT_BYTES and batch_size * element_bytes >= MIN_BATCH_BYTES


def _run_vjp(
    jaxpr: Jaxpr, options: Options, is_perturbed: Sequence[bool], args: Sequence[Array], params: object
) -> object:
    has_tangent = transforms.find_perturbed_outputs(jaxpr, is_perturbed)

    def run_backward(residuals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        is_nonzero = [not is_zero(cotangent) for cotangent in cotangents]
        is_used = merge_lists(has_tangent, is_nonzero, [False] * len(has_tangent))

        def compute_gradients(*operands: Array) -> list[Array]:
            inputs, used_cotangents = split_list(operands, len(residuals))
            constants = filter_list(inputs, is_perturbed, False)
            run = lambda *primals: bind_region(jaxpr, *merge_lists(is_perturbed, primals, constants))
            zeros = [Zero(aval.to_ct_aval()) for aval in filter_list(jaxpr.out_avals, is_used, False)]
            pullback = jax.vjp(run, *filter_list(inputs, is_perturbed))[1]
            return list(pullback(merge_lists(is_used, used_cotangents, zeros)))

        operands = [*residuals, *filter_list(cotangents, is_nonzero)]
        backward_jaxpr = jaxprs.trace_closed(compute_gradients, list(map(typeof, operands)))
        return bind_region(backward_jaxpr, *operands, options=options)

    return bind_region(jaxpr, *args, options=options), has_tangent, list(args), run_backward


def create_vjp_rule(jaxpr: Jaxpr, options: Options, is_perturbed: Sequence[bool], batch_size: int) -> Rule | None:
    """Return a VJP rule for a region that `vmap` runs `batch_size` times, or None if it should save residuals.

    The platform is not known yet, so the default one stands for it. A wrong guess costs one more forward pass.
    """
    batch_size, options = batch_size * options.batch_size, options._replace(batch_size=1)
    if options != DEFAULTS or not is_large_batch(jaxpr, batch_size):
        return None
    is_simple = all(traits.is_rewritable(eqn) and traits.get_name(eqn) != "while" for eqn in walk.walk(jaxpr))
    if not is_simple or traits.has_custom_derivatives(jaxpr) or jax.default_backend() != "cpu":
        return None
    paired = add_pair(options, jaxpr, is_perturbed)
    assert paired.pair is not None
    return None if gradient_pairs.find_refusal(paired.pair, _CPU) else partial(_run_vjp, jaxpr, paired)
