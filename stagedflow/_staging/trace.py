"""Uncached tracing of one user function to a jaxpr."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_referent, typeof
from stagedflow._compat.effects import get_disallowed_effects
from stagedflow._compat.jaxprs import Aval, DebugInfo, Jaxpr, Value
from stagedflow._staging import names
from stagedflow._staging.arrays import split
from stagedflow._staging.input_forwarding import is_forwarded_input
from stagedflow._staging.leaks import find_leaking_statics
from stagedflow._staging.mutation import Arguments, Update
from stagedflow._staging.ordering import canonicalize_order, has_multi_key_dict
from stagedflow.tree._match import format_bullets
from stagedflow.tree._structure import Structure

TRACE_EVENT = "/stagedflow/trace_duration"


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function.

    Args:
        jaxpr: Takes `consts` and then the arguments' arrays.
        consts: The values that the function captured.
        out_tree: The structure that the outputs of `jaxpr` unflatten into.
    """

    jaxpr: Jaxpr
    consts: list[Array]
    out_tree: Structure

    @property
    def out_avals(self) -> list[Aval]:
        return self.jaxpr.out_avals

    def __call__(self, *args: object) -> Any:
        """Evaluate the jaxpr on `args`, which must have the structure and types that it was traced with."""
        return self.out_tree.unflatten(jaxprs.run(self.jaxpr, *self.consts, *split(args)[0]))


@dataclasses.dataclass(frozen=True)
class Function:
    """A user function, with the names that error messages use for it.

    Args:
        f: The function.
        operation: The name of the operation that received `f`.
        role: The name of the parameter that received `f`.
    """

    f: Callable[..., Any]
    operation: str
    role: str

    def __str__(self) -> str:
        return f"{self.role} ({names.describe_function(self.f)})"

    def trace(self, structures: Sequence[Structure], avals: Sequence[Aval]) -> Staged:
        """Trace `f` on one tree for each of `structures`, with leaves of types `avals`."""
        out_tree, updates = Structure(0, 0), list[Update]()

        def call_flat(*leaves: Array) -> list[Value]:
            nonlocal out_tree, updates
            arguments = Arguments(structures, leaves)
            results, out_tree = split(self._call(arguments.values))
            self._require_no_leaks(structures, out_tree)
            updates, new_values = arguments.find_unreturned_updates(results, out_tree)
            return [*results, *new_values]

        arg_names = tuple(names.get_argument_names(self.f, structures))
        debug = DebugInfo(self.operation, names.describe_function(self.f), arg_names, None)
        start = time.perf_counter()
        jaxpr, consts = jaxprs.trace_flat(call_flat, avals, debug)
        jax.monitoring.record_event_duration_secs(TRACE_EVENT, time.perf_counter() - start)
        if updates:
            self._require_no_mutation(jaxpr, updates, len(structures))
            jaxpr = jaxprs.replace_fields(jaxpr, outvars=jaxpr.outvars[: -len(updates)])
        result_paths = tuple(names.get_leaf_names(out_tree, "result"))
        jaxpr = jaxprs.replace_debug_info(jaxpr, jaxpr.debug_info._replace(result_paths=result_paths))
        if any(has_multi_key_dict(structure.root) for structure in (*structures, out_tree)):
            jaxpr, consts = canonicalize_order(jaxpr, consts)
        if disallowed_effects := get_disallowed_effects(jaxpr):
            raise NotImplementedError(
                f"Effects not supported in `{self.operation}`: {self} has {disallowed_effects}. "
                "If the effect is yours, declare it with stagedflow.extend.allow_effect."
            )
        return Staged(jaxpr, consts, out_tree)

    def _call(self, args: Sequence[object]) -> object:
        try:
            return self.f(*args)
        except TypeError as error:
            if "positional argument" in str(error) and error.__traceback__ and not error.__traceback__.tb_next:
                argument_count = f"{len(args)} argument{'s' * (len(args) != 1)}"
                error.add_note(f"{self.operation} calls {self} with {argument_count}, and does not unpack tuples.")
            raise

    def _require_no_leaks(self, structures: Sequence[Structure], out_tree: Structure) -> None:
        leaks_by_root = list(map(find_leaking_statics, (*structures, out_tree)))
        if any(leaks_by_root):
            roots = [*names.get_parameter_names(self.f, len(structures)), "result"]
            lines = [
                f"{root}{path} (a {type_name})"
                for root, leaks in zip(roots, leaks_by_root, strict=True)
                for path, type_name in leaks
            ]
            raise TypeError(
                f"{self.operation}: {self} put a traced array in a value that is not a valid JAX type:\n"
                f"{format_bullets(lines)}\nSuch a value is static. Use a dict or a tuple, or register its class, "
                "for example with `jax.tree_util.register_dataclass`."
            )

    def _require_no_mutation(self, jaxpr: Jaxpr, updates: Sequence[Update], num_arguments: int) -> None:
        """Check that each update's new value, among the trailing outputs of `jaxpr`, is the input that it replaced."""
        pairs = zip(updates, jaxpr.outvars[-len(updates) :], strict=True)
        if lost_updates := [
            update
            for update, new in pairs
            if update.input_index is None or not is_forwarded_input(jaxpr, new, update.input_index)
        ]:
            parameters = names.get_parameter_names(self.f, num_arguments)
            lines = list(
                dict.fromkeys(parameters[update.argument_index] + update.description for update in lost_updates)
            )
            raise TypeError(
                f"{self.operation}: {self} changed an operand in place and did not return it:\n"
                f"{format_bullets(lines)}\n"
                "The function gets a copy, so the update would be lost. Return the object, and use the returned one."
            )


def require_function(caller: str, function: object) -> Function:
    if not isinstance(function, Function):
        raise TypeError(
            f"{caller}: wrap each function as `Function(f, operation, role)`, which names it in error messages."
        )
    names.require_callable(function.operation, **{function.role: function.f})
    return function


def require_distinct_refs(operation: str, consts: Sequence[Value], operands: Sequence[Value]) -> None:
    """JAX assumes that no two inputs of a jaxpr are the same Ref."""
    refs = [id(get_referent(value)) for value in (*consts, *operands) if jaxprs.is_ref(typeof(value))]
    if len(set(refs)) < len(refs):
        raise ValueError(
            f"{operation}: only one reference to a mutable array may reach a function, but a Ref was passed twice, "
            "or was both closed over and passed as an argument. Pass it once, or only close over it."
        )
