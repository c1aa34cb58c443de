"""A primitive that is defined by a reference expansion, and the `call` parameter of its equations."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
from jax import Array, lax

from stagedflow._cache.fingerprint import FingerprintProvider
from stagedflow._cache.guards import GuardedCode
from stagedflow._cache.pure import is_pure
from stagedflow._compat import jaxprs
from stagedflow._compat.avals import Ref, Tracer, typeof
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr, Primitive, Value
from stagedflow._compat.lowering import Target
from stagedflow._compat.properties import cached_property
from stagedflow._compat.tables import Rule
from stagedflow._compat.tracebacks import public
from stagedflow._ir import region
from stagedflow._ir.checks import check_arrays, check_types
from stagedflow._ir.expansion import call_expansion
from stagedflow._staging.arrays import is_array
from stagedflow._staging.names import describe_value
from stagedflow._staging.trace import require_distinct_refs
from stagedflow.tree._match import format_bullets

Keywords = Mapping[str, object]


class _AbbreviatedRepr(reprlib.Repr):
    def repr_instance(self, x: object, level: int) -> str:
        return "<jaxpr>" if isinstance(x, jaxprs.JAXPR_TYPES) else super().repr_instance(x, level)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """The parameter `call` of a defined primitive's equation.

    The rules describe `jaxpr`, so they apply only until a transformation replaces the equation's `call_jaxpr`.
    """

    definition: Definition
    params: Keywords
    jaxpr: Jaxpr
    expanded: Jaxpr  # `jaxpr` without the jvp rule around it
    num_consts: int
    lowering: Rule | None  # (target, *args) -> results or None

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={_AbbreviatedRepr().repr(value)}' for name, value in self.params.items())})"

    def lowers_as(self, jaxpr: Jaxpr) -> bool:
        """Return whether the equation is lowered as `jaxpr` itself, with no lowering or rewrite rule."""
        return self.definition.rewrite is None and (self.lowering is None or jaxpr is not self.jaxpr)

    def trace_lowering(self, target: Target) -> Jaxpr:
        def run_lowering(*args: Value) -> list[Array]:
            results = None if self.lowering is None else self.lowering(target, *args[self.num_consts :])
            if results is None:
                return jaxprs.run(self.jaxpr, *args)
            return check_arrays(f"{self.definition.name}: the lowering", results, self.jaxpr.out_avals)

        return jaxprs.trace_closed(run_lowering, self.jaxpr.in_avals)

    def get_lowered_jaxpr(self, target: Target, jaxpr: Jaxpr) -> Jaxpr:
        rewrite, subject = self.definition.rewrite, f"{self.definition.name}: the rewrite"
        if self.lowering is not None and jaxpr is self.jaxpr:
            jaxpr = self.trace_lowering(target)
        if rewrite is None or (rewritten := rewrite(target, jaxpr)) is None:
            return jaxpr
        if not isinstance(rewritten, jaxprs.JAXPR_TYPES):
            raise TypeError(f"{subject} must return a jaxpr or None, but its result is {describe_value(rewritten)}.")
        check_types(subject, rewritten.in_avals, jaxpr.in_avals, "input")
        check_types(subject, rewritten.out_avals, jaxpr.out_avals)
        return rewritten


def get_untransformed_call(eqn: Eqn) -> Call | None:
    """Return the `call` parameter of `eqn`, if it is a defined primitive that no transformation has changed."""
    call = eqn.params.get("call")
    return call if isinstance(call, Call) and call.jaxpr is eqn.params["call_jaxpr"] else None


@dataclasses.dataclass(frozen=True, eq=False)
class Definition(FingerprintProvider):
    """The result of `define`. Calling it with arrays and keyword parameters returns a list of arrays."""

    primitive: Primitive
    expansion: Rule
    vmap: Rule | None
    jvp: Rule | None
    lowering: Rule | Mapping[str, Rule] | None
    rewrite: Rule | None

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def has_rules(self) -> bool:
        """Whether any rule takes the call's arguments."""
        return bool(self.vmap or self.jvp or self.lowering)

    def get_fingerprint_parts(self) -> tuple[object, ...]:
        return (self._guarded_code,)

    @cached_property
    def _guarded_code(self) -> GuardedCode:
        # The other rules are equivalent to the expansion.
        return GuardedCode((self.primitive, self.expansion, self.jvp))

    @public
    def __call__(self, /, *args: Value, **params: object) -> list[Array]:
        if errors := [f"args[{i}] is {describe_value(x)}" for i, x in enumerate(args) if not is_array(x)]:
            raise TypeError(
                f"{self.name}: positional arguments must be arrays or Refs:\n{format_bullets(errors)}\n"
                "Flatten trees with `stagedflow.extend.split`, and pass anything else by keyword."
            )
        if _has_function(params.values()):  # the equation holds it, so a cached trace would keep it alive
            require_distinct_refs(self.name, (), args)
            return self.bind(*args, **params)
        return call_expansion(
            self.name, _expand_call, (self, tuple(params), tuple(params.values())), args, inline=True
        )[0]

    def bind(self, /, *args: Value, **params: object) -> list[Array]:
        """Like `__call__`, but without the trace cache. For use inside rules."""

        def run_expansion(*inputs: Value) -> list[Array]:
            return check_arrays(f"{self.name}: the expansion", self.expansion(*inputs, **params))

        expanded, consts = jaxprs.trace_flat(run_expansion, list(map(typeof, args)))
        has_captures = any(isinstance(const, Tracer | Ref) for const in consts)
        if has_captures and self.has_rules:
            raise TypeError(
                f"{self.name}: the expansion closes over a traced value or a Ref, which the rules could not see. Pass "
                "it as an argument. `stagedflow.stage` and `stage_branches` give a function's as `.consts`."
            )
        if has_captures:  # JAX's caches keep the equation, and would keep what these functions close over
            params = {name: value for name, value in params.items() if not _has_function([value])}
        lowering = functools.partial(self._run_lowering, params, expanded.out_avals) if self.lowering else None
        return self.bind_expanded(expanded, consts, args, params, lowering)

    def bind_expanded(
        self, expanded: Jaxpr, consts: Sequence[Value], args: Sequence[Value], params: Keywords, lowering: Rule | None
    ) -> list[Array]:
        const_count = len(consts)

        def run_region(*operands: Value) -> list[Array]:
            return region.bind_region(expanded, *operands)

        def run_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            return self.run_jvp(primals[const_count:], tangents[const_count:], params, expanded.out_avals)

        reference: Callable[..., list[Array]] = run_region
        if self.jvp is not None:
            reference = custom_jvp = jax.custom_jvp(run_region)
            custom_jvp.defjvp(run_jvp)
        if region.is_plain_mode():
            return reference(*consts, *args)
        jaxpr = jaxprs.trace_closed(reference, expanded.in_avals)
        call = Call(self, params, jaxpr, expanded, const_count, lowering)
        return list(self.primitive.bind(*consts, *args, call_jaxpr=jaxpr, call=call))

    def params_of(self, eqn: Eqn) -> Keywords | None:
        """Return the parameters of `eqn`, if it is a call of this primitive that no transformation has changed."""
        return call.params if eqn.primitive is self.primitive and (call := get_untransformed_call(eqn)) else None

    def run_jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array], params: Keywords, out_avals: Sequence[Aval]
    ) -> tuple[list[Array], list[Array]]:
        assert self.jvp is not None
        pair, subject = self.jvp(list(primals), list(tangents), **params), f"{self.name}: the jvp rule"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{subject} must return a pair (results, their tangents).")
        tangent_avals = [aval.to_tangent_aval() for aval in out_avals]
        return check_arrays(subject, pair[0], out_avals), check_arrays(
            f"{subject}, in its tangents,", pair[1], tangent_avals
        )

    def _run_lowering(
        self, params: Keywords, out_avals: Sequence[Aval], target: Target, *args: Value
    ) -> Sequence[Array] | None:
        if callable(self.lowering):
            return self.lowering(target, *args, **params)
        rules = {name: rule for name, rule in (self.lowering or {}).items() if name in target.platforms}
        if len(target.platforms) == 1 or not rules:
            return next((rule(*args, **params) for rule in rules.values()), None)

        def run_rule(rule: Rule) -> list[Array]:
            return check_arrays(f"{self.name}: the lowering", rule(*args, **params), out_avals)

        cases = {name: functools.partial(run_rule, rule) for name, rule in rules.items()}
        return lax.platform_dependent(default=functools.partial(run_rule, self.expansion), **cases)


def _has_function(values: Iterable[object]) -> bool:
    def contains_function(value: object) -> bool:
        if isinstance(value, tuple | list | dict):
            return _has_function(value.values() if isinstance(value, dict) else value)
        return callable(value) and not is_pure(value)

    return any(map(contains_function, values))


def _expand_call(
    definition: Definition, keys: Sequence[str], values: Sequence[object], arrays: list[Array]
) -> tuple[list[Array], None]:
    return definition.bind(*arrays, **dict(zip(keys, values, strict=True))), None
