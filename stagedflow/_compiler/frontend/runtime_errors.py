"""A batch element that reaches Equinox's `error_if` stops its tile, and the error is raised after the kernel.

Such a program has one more result, its status: 0, or else the number of the error and the index of its message.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import equinox, walk
from stagedflow._ir.batched_program import BatchedProgram

_MESSAGE_BITS = 16
# Added to a message index, so that a negative one reaches Equinox too.
_INDEX_BIAS = 1 << (_MESSAGE_BITS - 1)

# It takes a status. Its result is never computed, but keeps it from being dead code.
fail_p = Primitive("fail")
fail_p.def_abstract_eval(lambda status: status)


def find_error_callbacks(jaxpr: Jaxpr) -> list[Eqn]:
    """The last comes first, so that the greatest status is that of the error earliest in the program."""
    return [eqn for eqn in walk.walk(jaxpr) if equinox.get_error_callback_name(eqn) == "raises"][::-1]


def add_status_result(program: BatchedProgram) -> BatchedProgram:
    if not find_error_callbacks(program.jaxpr):
        return program
    jaxpr = jaxprs.trace_closed(lambda *args: [*jaxprs.run(program.jaxpr, *args), np.int32(0)], program.jaxpr.in_avals)
    return dataclasses.replace(program, jaxpr=jaxpr, results=[*program.results, (0,) * len(program.sizes)])


def create_callback_replacement(errors: Sequence[Eqn]) -> Callable[..., Sequence[jax.Array]]:
    numbers = {id(eqn.params["callback"]): number for number, eqn in enumerate(errors, 1)}

    def bind_fail(
        *operands: jax.Array, callback: object, result_avals: Sequence[ShapedArray], **_: object
    ) -> Sequence[jax.Array]:
        if id(callback) not in numbers:  # the second of the pair, which is given the results of the first
            return operands[: len(result_avals)]
        index = jnp.clip(operands[-1], -_INDEX_BIAS, _INDEX_BIAS - 1).astype(np.int32)
        unreachable = fail_p.bind(index + (_INDEX_BIAS + (numbers[id(callback)] << _MESSAGE_BITS)))
        return [lax.broadcast(lax.convert_element_type(unreachable, aval.dtype), aval.shape) for aval in result_avals]

    return bind_fail


def check_statuses(errors: Sequence[Eqn], statuses: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
    """Return `results`, with a data dependency on the check that no batch element has failed."""
    callbacks = [(eqn.params["callback"], len(eqn.invars) > 1) for eqn in errors]

    def raise_error(statuses: np.ndarray) -> object:
        status = np.max(statuses)
        number, biased_index = divmod(int(status), 1 << _MESSAGE_BITS)
        (callback, takes_predicate), index = callbacks[number - 1], np.asarray(biased_index - _INDEX_BIAS, np.int32)
        if not takes_predicate:
            return callback(index)
        # Equinox then reports the batch indices at which the predicate holds.
        return callback(np.asarray(statuses == status), np.broadcast_to(index, np.shape(statuses)))

    types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in results]
    return lax.cond(jnp.max(statuses) > 0, lambda: jax.pure_callback(raise_error, types, statuses), lambda: results)
