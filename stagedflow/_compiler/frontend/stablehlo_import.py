"""From a StableHLO module to the tensor IR."""

import functools
import re
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from stagedflow._compat.tracebacks import is_user_file
from stagedflow._compiler import dump
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value, create_pruned_block
from stagedflow._compiler.tensor.operations import ALLOWS_TF32, LITERAL_DIVISOR

# The prefix of a custom call that stands for an operation which StableHLO lacks.
CUSTOM_OPERATION_PREFIX = "stagedflow."
_DTYPES = {
    "i1": np.dtype(bool),
    "bf16": np.dtype(jnp.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
    **{f"{u}i{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_IDENTITIES = ("sdy.sharding_constraint",)
# The results of these are not literals, even if all their operands are.
_OPAQUE = ("func.call", "stablehlo.iota", "stablehlo.custom_call", "stablehlo.optimization_barrier")
# Attributes that cannot change a result by more than its rounding.
_IGNORED_ATTRIBUTES = ("precision_config", "indices_are_sorted", "unique_indices", "mhlo.frontend_attributes")
_INTEGER = re.compile(r"-?\d+")
_FIELD = re.compile(r"(\w+) = (\[[^\]]*\]|\d+)")
_FILE_LOCATION = re.compile(r'"([^"]*)":(\d+):\d+')

stablehlo.register_stablehlo_passes()


def _parse_integers(text: str) -> Shape:
    return tuple(map(int, _INTEGER.findall(text)))


@functools.lru_cache(1024)
def _parse_type(text: str) -> tuple[Shape, np.dtype]:
    match = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text)
    if match is None or match[2] not in _DTYPES:
        raise UnsupportedError(f"it has a value of type {text}")
    return _parse_integers(match[1]), _DTYPES[match[2]]


def _create_value(source: ir.Value) -> Value:
    return Value(*_parse_type(str(source.type)))


def _parse_constant(source: ir.Operation, value: Value) -> np.ndarray:
    """The bindings cannot convert every type to an array, but the printed form has them all. A splat is a scalar."""
    reshape = lambda data: data.reshape(() if data.size == 1 else value.shape)
    if value.dtype.kind in "iub" or (value.dtype.kind == "f" and value.dtype.itemsize > 2):
        dense = ir.DenseElementsAttr(source.attributes["value"])
        return reshape(np.array(dense).reshape(-1)[: 1 if dense.is_splat else None].astype(value.dtype))
    text = str(source.get_asm(use_local_scope=True)).partition("dense<")[2].rpartition(" : ")[0]
    if '"' in text:
        return reshape(np.frombuffer(bytes.fromhex(text.split('"')[1][2:]), value.dtype))
    real_dtype = np.dtype(jnp.finfo(value.dtype).dtype)

    def parse_number(token: str) -> np.ndarray | float:
        return np.array(int(token, 16), f"u{real_dtype.itemsize}").view(real_dtype) if "x" in token else float(token)

    numbers = list(map(parse_number, re.findall(r"0x[0-9A-F]+|-?\d[\d.eE+-]*", text)))
    return reshape(np.array(numbers, real_dtype).view(value.dtype))


def _parse_attributes(source: ir.Operation) -> dict[str, Shape]:
    attributes = {}
    for attribute in (source.attributes[i] for i in range(len(source.attributes))):
        if (name := attribute.name) in _IGNORED_ATTRIBUTES:
            continue
        if (text := str(attribute.attr)).startswith("array<i64"):
            attributes[name] = _parse_integers(text.removeprefix("array<i64"))
        elif text.endswith((": i64", ": i32")):
            attributes[name] = _parse_integers(text)[:1]
        elif text.startswith(("#stablehlo.dot<", "#stablehlo.gather<", "#stablehlo.scatter<")):
            attributes |= {field: _parse_integers(integers) for field, integers in _FIELD.findall(text)}
        elif name != "result_accuracy" or "TOLERANCE" in text or "atol" in text or "ulps" in text:
            raise UnsupportedError(f"it has an operation with the attribute {name}")
    return attributes


def _find_user_location(source: ir.Operation) -> str:
    return next(
        (f"{path}:{line}" for path, line in _FILE_LOCATION.findall(str(source.location)) if is_user_file(path)), ""
    )


_Environment = dict[ir.Value, Value]


class _Importer:
    def __init__(self, functions: Mapping[str, ir.Block]) -> None:
        self._functions = functions
        # Block arguments are never literals: a loop's operand may be a constant in the forward pass of a gradient,
        # and a residual in the backward pass.
        self._literals: set[ir.Value] = set()
        self._records_locations, self._location = dump.get_directory() is not None, ""

    def import_block(self, source: ir.Block, environment: _Environment, args: Sequence[Value] | None = None) -> Block:
        args = list(map(_create_value, source.arguments)) if args is None else list(args)
        ops: list[Op] = []
        return create_pruned_block(args, ops, self._inline_block(source, args, environment, ops))

    def _inline_block(
        self, source: ir.Block, args: list[Value], environment: _Environment, ops: list[Op]
    ) -> list[Value]:
        """Append the operations of `source` to `ops`, and return its results."""
        environment.update(zip(source.arguments, args, strict=True))
        *body, terminator = (op.operation for op in source.operations)
        for op in body:
            if self._literals.issuperset(op.operands) and op.name not in _OPAQUE and not len(op.regions):
                self._literals.update(op.results)
            # JAX lowers a jitted function once, so the locations inside it are those of its first call.
            if self._records_locations:
                self._location = _find_user_location(op) or self._location
            results = self._import_op(op, [environment[x] for x in op.operands], environment, ops)
            environment.update(zip(op.results, results, strict=True))
        return [environment[x] for x in terminator.operands]

    def _import_op(
        self, source: ir.Operation, operands: list[Value], environment: _Environment, ops: list[Op]
    ) -> list[Value]:
        name, attributes = source.name.removeprefix("stablehlo."), source.attributes
        if name in ("func.call", "composite"):
            callee = ir.FlatSymbolRefAttr(attributes["callee" if name == "func.call" else "decomposition"]).value
            return self._inline_block(self._functions[callee], operands, {}, ops)
        if name in _IDENTITIES:
            return operands
        if name == "optimization_barrier":
            results = [Value(x.shape, x.dtype) for x in operands]
            ops += [Op(name, [x], [y]) for x, y in zip(operands, results, strict=True)]
            return results
        if name == "while":
            return self._import_while(source, operands, environment, ops)
        op = Op(name, operands, list(map(_create_value, source.results)), location=self._location)
        if name == "constant":
            op.constant = _parse_constant(source, op.results[0])
        elif name == "custom_call":
            target = ir.StringAttr(attributes["call_target_name"]).value
            if not target.startswith(CUSTOM_OPERATION_PREFIX):
                raise UnsupportedError(f"it calls {target}")
            op.name = target.removeprefix(CUSTOM_OPERATION_PREFIX)
            keys = (
                key for i in range(len(attributes)) if (key := attributes[i].name).startswith(CUSTOM_OPERATION_PREFIX)
            )
            op.attributes = {
                key.removeprefix(CUSTOM_OPERATION_PREFIX): tuple(ir.DenseI64ArrayAttr(attributes[key])) for key in keys
            }
        elif name == "compare":
            is_total = "compare_type" in attributes and "TOTALORDER" in str(attributes["compare_type"])
            op.name = "total_" * is_total + stablehlo.ComparisonDirectionAttr(attributes["comparison_direction"]).value
        elif name == "divide" and [x in self._literals for x in source.operands] == [False, True]:
            op.attributes = {LITERAL_DIVISOR: ()}
        else:
            op.attributes = _parse_attributes(source)
        if name == "dot_general" and not (
            "precision_config" in attributes and "HIGH" in str(attributes["precision_config"])
        ):
            op.attributes[ALLOWS_TF32] = ()
        op.blocks = [self.import_block(region.blocks[0], environment) for region in source.regions]
        ops.append(op)
        return op.results

    def _import_while(
        self, source: ir.Operation, operands: list[Value], environment: _Environment, ops: list[Op]
    ) -> list[Value]:
        """A loop-invariant carry becomes a captured value."""
        regions, location = [region.blocks[0] for region in source.regions], self._location
        yielded = list(regions[1].operations)[-1].operands
        carried = [i for i, arg in enumerate(regions[1].arguments) if arg != yielded[i]]
        args, results = list(operands), list(operands)
        for i in carried:
            args[i], results[i] = (Value(operands[i].shape, operands[i].dtype) for _ in range(2))
        select_carried = lambda values: [values[i] for i in carried]
        condition, body = (self.import_block(region, environment, args) for region in regions)
        blocks = [
            Block(select_carried(args), condition.ops, condition.results),
            Block(select_carried(args), body.ops, select_carried(body.results)),
        ]
        ops.append(Op("while", select_carried(operands), select_carried(results), blocks=blocks, location=location))
        return results


def import_module(module: ir.Module) -> Block:
    """Return the `main` function of `module`."""
    with module.context:
        passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo,cse))").run(module.operation)
        functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op.regions[0].blocks[0]
            for op in (view.operation for view in module.body.operations)
            if op.name == "func.func"
        }
        return _Importer(functions).import_block(functions["main"], {})
