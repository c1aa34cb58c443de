"""Interpret a program with one of the control-flow implementations of `flows.py`."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.differential.flows import REF_SIZE
from tests.differential.operations import OPERATIONS, uses_feature
from tests.differential.programs import Apply, Case

Pair = collections.namedtuple("Pair", "rest first")


def _pack(tree, names, registers):
    values = [registers[name] for name in names]
    if tree == "dict":
        return dict(zip(names, values, strict=True))
    return Pair([None, {"rest": values[1:]}], values[:1]) if tree == "nested" else tuple(values)


def _unpack(tree, names, packed):
    return (
        packed
        if tree == "dict"
        else dict(zip(names, packed.first + packed.rest[1]["rest"] if tree == "nested" else packed, strict=True))
    )


@functools.cache
def _get_typed_operation(name, dtype, seed):
    """Return the operation with its result cast to `dtype`, and a jitted version for the Python reference."""
    f = (
        functools.partial(OPERATIONS[name].f, seed)
        if "seed" in OPERATIONS[name].required_features
        else OPERATIONS[name].f
    )
    typed = lambda *args: jnp.asarray(f(*map(jnp.asarray, args))).astype(dtype)
    return (f, jax.jit(f)) if dtype is None else (typed, jax.jit(typed))


def _reduce_rows(old, rows, is_exact):
    """Reduce `rows` to one value that depends on each row and on their order."""
    if not len(rows):
        return old
    if is_exact or not jnp.issubdtype(rows.dtype, jnp.floating) or rows.dtype.itemsize < 4:
        return rows[len(rows) // 2]
    weights = np.cos(np.arange(len(rows), dtype=rows.dtype)).reshape(-1, *[1] * (rows.ndim - 1)) / max(2, len(rows) / 4)
    return (rows * weights).sum(0)


def _compute_trip_count(statement, registers):
    """Return the trip count of a dynamic loop. Small control values cover the whole range."""
    return registers[statement.control] * (1 + statement.length // 8) % (statement.length + 1)


@dataclasses.dataclass
class _Interpreter:
    case: Case
    flow: object
    ys: dict = dataclasses.field(default_factory=dict)  # of the outermost loops
    depth: int = 0

    def run_body(self, body, registers):
        registers = dict(registers)
        self.depth += 1
        for statement in body:
            run = self.run_apply if isinstance(statement, Apply) else getattr(self, statement.kind)
            registers.update(run(statement, dict(registers)))
        self.depth -= 1
        return registers

    def run_apply(self, statement, registers):
        operation, args = OPERATIONS[statement.operation], [registers[name] for name in statement.args]
        dtype = None if statement.result[0] == "k" else self.case.dtype_of(statement.result)
        if "inline" in operation.required_features:
            value = operation.f(*args)
            stays_weak = args or (not self.flow.is_python and jnp.result_type(value) == dtype)
            return {statement.result: value if stays_weak else dtype.type(value)}
        if "flow" in operation.required_features:
            return {statement.result: jnp.asarray(operation.f(self.flow, *map(jnp.asarray, args))).astype(dtype)}
        return {
            statement.result: _get_typed_operation(statement.operation, dtype, statement.seed)[self.flow.is_python](
                *args
            )
        }

    def update_guard(self, registers, is_active):
        if not self.flow.has_guards:
            return registers
        return {**registers, "g": jnp.where(is_active(), registers["g"], -1)}

    def run_block_body(self, statement, registers, carry, counter=None, x=(), body=0):
        """Run one body of `statement`, and return the next carry and the ys."""
        inputs_by_name = {
            **registers,
            **_unpack(statement.tree, statement.carry, carry),
            **dict(zip(statement.xs, x, strict=True)),
        }
        if statement.counter and counter is not None:
            inputs_by_name[statement.counter] = np.int32(counter) if type(counter) is int else counter.astype(np.int32)
        updated_registers = self.run_body(statement.bodies[body], inputs_by_name)
        return _pack(statement.tree, statement.carry, updated_registers), [
            updated_registers[name] for name in statement.ys
        ]

    def collect_results(self, statement, registers, carry, ys=()):
        if self.depth == 1:
            self.ys.update({f"ys_{name}": y for name, y in zip(statement.ys, ys, strict=True)})
        folded = {
            name: _reduce_rows(registers[name], y, name[0] == "z") for name, y in zip(statement.ys, ys, strict=True)
        }
        return {**folded, **_unpack(statement.tree, statement.carry, carry)}

    def _make_branches(self, statement, registers, index):
        def branch(k, carry):
            is_taken = lambda: jnp.clip(index, 0, len(statement.bodies) - 1) == k
            return self.run_block_body(statement, self.update_guard(registers, is_taken), carry, body=k)[0]

        return [functools.partial(branch, k) for k in range(len(statement.bodies))]

    def cond(self, statement, registers):
        index = registers[statement.control] % 2
        on_false, on_true = self._make_branches(statement, registers, index)
        carry = self.flow.cond(index == 1, on_true, on_false, _pack(statement.tree, statement.carry, registers))
        return self.collect_results(statement, registers, carry)

    def switch(self, statement, registers):
        index = registers[statement.control] % (len(statement.bodies) + 2) - 1
        carry = self.flow.switch(
            index, self._make_branches(statement, registers, index), _pack(statement.tree, statement.carry, registers)
        )
        return self.collect_results(statement, registers, carry)

    def call(self, statement, registers):
        f = lambda carry: self.run_block_body(statement, registers, carry)[0]
        return self.collect_results(
            statement, registers, self.flow.call(statement.kind, f, _pack(statement.tree, statement.carry, registers))
        )

    jit = checkpoint = call

    def _get_xs_and_templates(self, statement, registers):
        rows = [registers[f"{name}*"][: statement.length] for name in statement.xs]
        return rows, [jnp.asarray(registers[name]) for name in statement.ys]

    def scan(self, statement, registers):
        options, (rows, output_template) = dict(statement.options), self._get_xs_and_templates(statement, registers)
        move_axes = lambda arrays, a, b: [jnp.moveaxis(x, a, b) if a != b else x for x in arrays]
        inner = registers if statement.length else self.update_guard(registers, lambda: False)
        step = lambda carry, x: self.run_block_body(statement, inner, carry, *x)
        xs = (
            np.arange(statement.length, dtype=np.int32) if statement.counter else None,
            move_axes(rows, 0, options.get("in_axes", 0)),
        )
        carry, ys = self.flow.scan(
            step, _pack(statement.tree, statement.carry, registers), xs, statement.length, output_template, **options
        )
        return self.collect_results(statement, registers, carry, move_axes(ys, options.get("out_axes", 0), 0))

    def map(self, statement, registers):
        (rows, output_template), carry = (
            self._get_xs_and_templates(statement, registers),
            _pack(statement.tree, statement.carry, registers),
        )
        step = lambda x: self.run_block_body(statement, registers, carry, *x)[1]
        ys = self.flow.map(
            step, (np.arange(statement.length, dtype=np.int32), rows), output_template, **dict(statement.options)
        )
        return self.collect_results(statement, registers, carry, ys)

    def fori_loop(self, statement, registers, count=None):
        options = dict(statement.options)
        stride, count = options.get("step", 1), statement.length if count is None else count
        step = lambda i, carry: self.run_block_body(
            statement, self.update_guard(registers, lambda: (i - 1) // stride < count), carry, i
        )[0]
        start = _pack(statement.tree, statement.carry, registers)
        carry = self.flow.fori_loop(1, 1 + count * stride, step, start, statement.length, **options)
        return self.collect_results(statement, registers, carry)

    def dynamic_fori(self, statement, registers):
        return self.fori_loop(statement, registers, jnp.asarray(_compute_trip_count(statement, registers)))

    def _make_counting_loop(self, statement, registers):
        """Return the condition, the step and the initial carry of a loop that counts to a limit."""
        limit = _compute_trip_count(statement, registers)
        # A body with cross-batch operations uses lax's batching rule, which also runs inactive batch elements.
        if statement.hangs_if_inactive and self.flow.has_guards and not uses_feature(self.case, "cross_batch"):
            limit = jnp.where(registers["g"].real > 0, limit, -1)

        def step(state, x=()):
            i, carry = state
            # A guard that is the same in all steps tests hoisting. But XLA may hoist a pure callback that reads it.
            is_invariant = not statement.counter and not uses_feature(self.case, "callbacks")
            inner = self.update_guard(registers, lambda: limit > 0 if is_invariant else i < limit)
            carry, y = self.run_block_body(statement, inner, carry, i, x)
            return (i + 1, carry), y

        return lambda state: state[0] != limit, step, (0, _pack(statement.tree, statement.carry, registers))

    def while_loop(self, statement, registers):
        cond_fun, step, start = self._make_counting_loop(statement, registers)
        _, carry = self.flow.while_loop(
            cond_fun, lambda state: step(state)[0], start, statement.length, **dict(statement.options)
        )
        return self.collect_results(statement, registers, carry)

    def scan_while(self, statement, registers):
        rows, output_template = self._get_xs_and_templates(statement, registers)
        (_, carry), ys, steps = self.flow.scan_while(
            *self._make_counting_loop(statement, registers),
            rows,
            statement.length,
            output_template,
            **dict(statement.options),
        )
        return {statement.control: steps, **self.collect_results(statement, registers, carry, ys)}


def run_case(case, flow, inputs):
    """Return the outputs by name. PRNG keys are passed and returned as raw key data."""
    wrap = lambda name, x: jax.random.wrap_key_data(x, impl=case.keys) if name[0] == "k" else x
    registers = {name: wrap(name, x) for name, x in inputs.items()} | {"g": jnp.ones((), case.dtype)}
    flow.element_index = inputs["element_index"]
    if uses_feature(case, "refs"):
        flow.create_ref(jnp.full(REF_SIZE, flow.element_index % 2, case.dtype))
    interpreter = _Interpreter(case, flow)
    final_registers = interpreter.run_body(case.body, registers) | interpreter.ys
    outputs = {name: jnp.asarray(final_registers[name]) for name in case.outputs if name in final_registers}
    if uses_feature(case, "refs"):
        outputs["ref"] = flow.get_ref_contents()
    unwrap = lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return {name: unwrap(x) for name, x in outputs.items()}
