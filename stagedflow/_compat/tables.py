"""JAX's tables of rules: reading, overriding and restoring an entry."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, Literal, cast

from jax._src.checkify import error_checks
from jax._src.interpreters.ad import fallback_linearize_rule, fancy_transposes, primitive_linearizations
from jax._src.interpreters.mlir import _lowerings
from jax._src.state.discharge import _discharge_rules
from jax.interpreters import ad, batching, partial_eval

from stagedflow._compat.jaxprs import Primitive

Table = Literal[
    "vmap",
    "jvp",
    "linearize",
    "transpose",
    "plain_transpose",
    "partial_eval",
    "dce",
    "checkify",
    "discharge",
    "lowering",
    "impl",
]
Rule = Callable[..., Any]  # each table has a signature of its own


class _ImplTable(MutableMapping[Primitive, Rule]):
    """The rules that run primitives outside `jit`, which are attributes of the primitives."""

    def __getitem__(self, primitive: Primitive) -> Rule:
        return primitive.impl

    def __setitem__(self, primitive: Primitive, rule: Rule) -> None:
        primitive.def_impl(rule)

    def __delitem__(self, primitive: Primitive) -> None:
        del primitive.impl

    def __iter__(self) -> Iterator[Primitive]:
        return iter(())

    def __len__(self) -> int:
        return 0


TABLES: dict[Table, MutableMapping[Primitive, Rule]] = {
    "vmap": batching.fancy_primitive_batchers,
    "jvp": ad.primitive_jvps,
    "linearize": primitive_linearizations,
    "transpose": fancy_transposes,  # whose rules add to accumulators
    "plain_transpose": ad.primitive_transposes,  # whose rules return cotangents
    "partial_eval": partial_eval.custom_partial_eval_rules,
    "dce": partial_eval.dce_rules,
    "checkify": error_checks,
    "discharge": _discharge_rules,
    "impl": _ImplTable(),
    "lowering": cast(MutableMapping[Primitive, Rule], _lowerings),  # whose entries wrap the rules; see `override_rule`
}


def override_rule(primitive: Primitive, table: Table, rule: Rule) -> None:
    """Register `rule`, which gets the rule that it replaces as its first argument."""
    rules = TABLES[table]
    if table == "lowering":
        entry: Any = rules[primitive]  # a dataclass, of which the rule is one field
        rules[primitive] = dataclasses.replace(entry, rule=partial(rule, entry.rule))
    elif table == "linearize" and primitive not in rules:
        rules[primitive] = partial(rule, partial(fallback_linearize_rule, primitive))
    else:
        rules[primitive] = partial(rule, rules[primitive])


def replace_rules(rules: Mapping[tuple[Table, Primitive], Rule]) -> Callable[[], None]:
    """Apply all the overrides in `rules` or none. Returns a function that restores the tables."""
    original_entries = {(table, primitive): TABLES[table].get(primitive) for table, primitive in rules}

    def restore_tables() -> None:
        for (table, primitive), entry in original_entries.items():
            if entry is None:
                TABLES[table].pop(primitive, None)
            else:
                TABLES[table][primitive] = entry

    try:
        for (table, primitive), rule in rules.items():
            override_rule(primitive, table, rule)
    except Exception:
        restore_tables()
        raise
    return restore_tables
