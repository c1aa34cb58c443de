"""Reductions of a failing case."""

import dataclasses

from tests.differential.programs import Block


def _remove_each(items):
    return (items[:i] + items[i + 1 :] for i in range(len(items)))


def _remove_subsets(items):
    if len(items) > 3:
        yield from (items[: len(items) // 2], items[len(items) // 2 :])
    yield from _remove_each(items)


def _reset_each_field(record, *names):
    for field in dataclasses.fields(record):
        if field.name in names and getattr(record, field.name) != field.default:
            yield record.replace(**{field.name: field.default})


def _shrink_block(block):
    for i, body in enumerate(block.bodies):
        for smaller in _shrink_body(body):
            yield block.replace(bodies=(*block.bodies[:i], smaller, *block.bodies[i + 1 :]))
    for name in ("options", "carry", "xs", "ys"):
        yield from (block.replace(**{name: fewer}) for fewer in _remove_each(getattr(block, name)))
    yield from _reset_each_field(block, "counter", "tree", "hangs_if_inactive")
    if block.length > 2:
        yield from (block.replace(length=n) for n in {2, max(2, block.length // 4)})


def _shrink_body(body):
    yield from _remove_each(body)
    for i, statement in enumerate(body):
        if isinstance(statement, Block):
            yield from ((*body[:i], *inner, *body[i + 1 :]) for inner in statement.bodies)
            yield from ((*body[:i], smaller, *body[i + 1 :]) for smaller in _shrink_block(statement))


def generate_reductions(case):
    yield from _reset_each_field(case, "tuning", "disabled", "written_in_lax")
    for layers in _remove_each(case.layers):
        if not case.written_in_lax or any(layer.kind == "optimize" for layer in layers):
            yield case.replace(layers=layers)
    yield from (case.replace(outputs=outputs) for outputs in _remove_subsets(case.outputs) if outputs)
    yield from (case.replace(body=body) for body in _shrink_body(case.body))
    yield from (case.replace(tuning=tuning) for tuning in _remove_subsets(case.tuning))
    yield from _reset_each_field(
        case, "width", "row_count", "dtype", "extra_type", "keys", "partitionable", "special_values"
    )
    if (
        case.x64
        and "64" not in case.dtype + case.other_dtype + case.extra_type[0]
        and "128" not in case.dtype + case.extra_type[0]
    ):
        yield case.replace(x64=False)
    for i, layer in enumerate(case.layers):
        simpler = [*_reset_each_field(layer, "last_axis", "keeps_values"), *[layer.replace(size=2)] * (layer.size > 2)]
        for smaller in (*simpler, *(layer.replace(names=names) for names in _remove_subsets(layer.names))):
            yield case.replace(layers=(*case.layers[:i], smaller, *case.layers[i + 1 :]))
