"""Finding the passes of gradient pairs in a jaxpr, and what their verdicts mean for a target."""

from collections.abc import Iterator

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compiler.backends import get_backend
from stagedflow._ir import equinox, traits, walk
from stagedflow._ir.batched_program import get_batched_program
from stagedflow._ir.gradient_pair import GradientPair
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import region_p
from stagedflow._passes.context import UNSUPPORTED_TARGET

UNPAIRED_LOOP = "its gradient rematerializes steps in a way that cannot be matched with its forward pass"


def get_pair(eqn: Eqn) -> GradientPair | None:
    """The pair of which `eqn` is one pass."""
    return eqn.params.get("options", DEFAULTS).pair if eqn.primitive is region_p else None


def _walk_to_pairs(jaxpr: Jaxpr) -> Iterator[Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in traits.get_subjaxprs(eqn) if get_pair(eqn) is None else ():
            yield from _walk_to_pairs(body)


def find_outermost_passes(jaxpr: Jaxpr) -> list[Eqn]:
    return [eqn for eqn in _walk_to_pairs(jaxpr) if get_pair(eqn) is not None]


def has_unpaired_loop(jaxpr: Jaxpr) -> bool:
    """Whether a loop of Equinox's may be one pass of a gradient with no pair. Both of its passes stay with XLA."""
    return any(map(equinox.may_be_gradient_pass, _walk_to_pairs(jaxpr)))


def is_pass_of(jaxpr: Jaxpr, pair: GradientPair) -> bool:
    return len(jaxpr.eqns) == 1 and get_pair(jaxpr.eqns[0]) is pair


def has_batched_pass(jaxpr: Jaxpr, pair: GradientPair) -> bool:
    """Whether `vmap` has left a batched call in `jaxpr` whose batch elements each run one pass of `pair`."""
    return any(is_pass_of(program.jaxpr, pair) for program in map(get_batched_program, walk.walk(jaxpr)) if program)


def find_refusal(pair: GradientPair, target: Target) -> str | None:
    """Why both passes stay with XLA. It depends on nothing that can differ between them, such as a sharding."""
    if not target.has_kernels:
        return UNSUPPORTED_TARGET
    verdict = pair.get_verdict()
    return (verdict.cpu if target.is_cpu else verdict.cuda) or get_backend(target).find_unavailable_reason()
