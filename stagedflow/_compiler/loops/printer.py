"""The text form of the loop IR."""

from collections.abc import Iterable, Iterator

from stagedflow._compiler.loops.ir import (
    Access,
    For,
    Function,
    If,
    Instruction,
    LibraryCall,
    Module,
    Operand,
    Owner,
    Statement,
)


def _format_uses(operands: Iterable[Operand]) -> str:
    return ", ".join(x.name for x in operands)


def _format_definitions(operands: Iterable[Operand]) -> str:
    return ", ".join(f"{x.name}: {x.dtype}{f'x{x.width}' * (x.width > 1)}" for x in operands)


def _format_access(access: Access) -> str:
    buffer, index = access.buffer, access.index
    terms = [f"{coefficient}*{x.name}" for x, coefficient in index.terms]
    terms += [f"{index.lane_stride}*lane"] * bool(index.lane_stride)
    terms += [f"{access.block_stride}*block"] * bool(access.block_stride)
    owner = f" by {access.owner.value}" * (access.owner is not Owner.ANY)
    return f"({buffer.base}+{buffer.offset_bytes})[{' + '.join([*terms, str(index.constant)])}]{owner}"


def _format_instruction(instruction: Instruction) -> str:
    attribute, text = instruction.attribute, f"{instruction.opcode} {_format_uses(instruction.operands)}"
    if isinstance(attribute, Access):
        text += f" {_format_access(attribute)}"
    elif isinstance(attribute, LibraryCall):
        text += f"@{attribute.routine} {', '.join(f'{x.base}+{x.offset_bytes}' for x in attribute.buffers)}"
    elif attribute is not None:
        text += f" @{attribute.name}" if isinstance(attribute, Function) else f" {list(attribute)}"
    return f"{text}  # {instruction.location}" if instruction.location else text


def _format_statements(statements: Iterable[Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        start, nested = indent + f"{_format_definitions(statement.results)} = " * bool(statement.results), indent + "  "
        if isinstance(statement, Instruction):
            yield start + _format_instruction(statement)
            continue
        if isinstance(statement, If):
            yield f"{start}if {statement.condition.name} default ({_format_uses(statement.defaults)}) {{"
        else:
            carry = f"({_format_definitions(statement.args)}) = ({_format_uses(statement.initial)})"
            if isinstance(statement, For):
                threads = f" on {statement.thread_count} threads" * (statement.thread_count > 1)
                head = f"{'parallel ' * statement.is_parallel}for {statement.induction_variable.name}"
                yield f"{start}{head} < {statement.trip_count}{threads} {carry} {{"
            else:
                yield f"{start}while {carry} {{"
                yield from _format_statements(statement.header, nested)
                yield f"{nested}continue if {statement.condition.name}"
        yield from _format_statements(statement.body, nested)
        yield f"{nested}yield {_format_uses(statement.yields)}"
        yield f"{indent}}}"


def format_module(module: Module) -> str:
    lines = [
        f"module vector_bytes={module.vector_bytes} block_size={module.block_size} block_count={module.block_count}"
    ]
    lines += [f"{name}: constant[{len(data)} bytes]" for name, data in module.tables.items()]
    for function in module.functions.values():
        pointers = "".join(f"{name}: {space.value}, " for name, space in function.pointers.items())
        lines.append(f"function @{function.name}({pointers}{_format_definitions(function.parameters)}) {{")
        lines += [*_format_statements(function.body, "  "), f"  return {_format_uses(function.results)}", "}"]
    return "\n".join(lines) + "\n"
