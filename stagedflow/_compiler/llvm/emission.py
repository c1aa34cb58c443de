"""Emits a module of the loop IR as LLVM IR: its control flow, functions and tables."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from stagedflow._compiler.llvm.instructions import MATMUL_RESULT_TYPE, RULES, format_result_type
from stagedflow._compiler.llvm.line_tables import LineTable
from stagedflow._compiler.llvm.syntax import format_constant, format_type
from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    FORK_JOIN_POINTER,
    I64,
    Access,
    For,
    Function,
    If,
    Module,
    Operand,
    Operands,
    Statement,
    While,
    get_definitions,
    get_uses,
    walk_statements,
)
from stagedflow._compiler.loops.memory import get_storage_dtype

TABLE_ALIGNMENT = 64
# A branch that is taken less often is laid out as cold code.
_MAX_COLD_PROBABILITY = 0.02
_COLD_WEIGHTS = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_RANGE = Operand("%start", I64), Operand("%stop", I64)
_RUNTIME_DECLARATIONS = (
    *("declare void @fork_join(ptr, ptr, ptr, i64, i64)", "declare void @block_barrier()"),
    *("declare void @group_barrier(ptr)", "declare i32 @warp_shuffle(i32, i32)", "declare void @prefetch_global(ptr)"),
    f"declare {MATMUL_RESULT_TYPE} @warp_matmul({', '.join(['i32'] * 6 + ['float'] * 4)})",
)


def _format_attributes(module: Module) -> str:
    return f'nounwind "min-legal-vector-width"="{8 * module.vector_bytes}"'


class FunctionEmitter:
    def __init__(
        self, function: Function, module: Module, symbols: dict[str, str], line_table: LineTable | None
    ) -> None:
        """Declarations and outlined functions are added to `symbols`, by name."""
        self._function, self._module, self._symbols, self._line_table = function, module, symbols, line_table
        self.indexed_opcodes, self.is_gpu = module.indexed_opcodes, module.vector_bytes == 4
        # The names of the results of `select` instructions.
        self.selects: set[str] = set()
        self._outlined_loop: For | None = None
        self._allocations = [
            f"{buffer.base} = alloca [{buffer.size} x {format_type(get_storage_dtype(buffer.dtype))}]"
            for buffer in function.private_buffers
        ]
        self._lines, self._label = list[str](), "entry"
        self._numbers = itertools.count()
        # The results of a loop are values inside it.
        self._aliases: dict[str, str] = {}
        # The addresses that dominate the current statement, by their text.
        self._addresses: dict[str, str] = {}
        self._debug_suffix = line_table.format_location(function.name, "") if line_table else ""

    def format_value(self, x: Operand) -> str:
        return (
            self._aliases.get(x.name, x.name) if x.constant is None else format_constant(x.constant, x.dtype, x.width)
        )

    def format_typed(self, x: Operand) -> str:
        return f"{format_type(x.dtype, x.width)} {self.format_value(x)}"

    def format_external_call(self, result_type: str, name: str, args: Sequence[tuple[str, str]]) -> str:
        """Declare a function, and return a call of it. `args` are pairs of a type and a value."""
        self._symbols[name] = f"declare {result_type} @{name}({', '.join(kind for kind, _ in args)})"
        return f"call {result_type} @{name}({', '.join(map(' '.join, args))})"

    def format_intrinsic(self, result_type: str, name: str, args: Sequence[tuple[str, str]]) -> str:
        return self.format_external_call(result_type, f"llvm.{name}", args)

    def emit_line(self, text: str) -> None:
        self._lines.append(text + self._debug_suffix)

    def emit_temporary(self, text: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.emit_line(f"{name} = {text}")
        return name

    def emit_address(self, access: Access, dtype: np.dtype, offset: Operand) -> str:
        """Return a pointer to the element at `offset` plus the constant of the index."""
        pointer, constant_bytes = (
            access.buffer.base,
            access.buffer.offset_bytes + access.index.constant * dtype.itemsize,
        )
        steps = [(f"[{access.block_stride} x {format_type(dtype)}]", f"i64 {BLOCK_INDEX.name}")] * bool(
            access.block_stride
        )
        steps += [(format_type(dtype), self.format_typed(offset))] * (offset.constant != 0)
        for element_type, step in steps + [("i8", f"i64 {constant_bytes}")] * (constant_bytes != 0):
            text = f"getelementptr {element_type}, ptr {pointer}, {step}"
            pointer = self._addresses.get(text) or self._addresses.setdefault(text, self.emit_temporary(text))
        return pointer

    def _create_label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start_block(self, label: str, terminator: str = "") -> None:
        """End the current block with `terminator`, or else with a jump to the new one."""
        self._lines += [terminator or f"br label %{label}", f"{label}:"]
        self._label = label

    def _format_phis(self, results: Operands, *incoming: tuple[Operands, str]) -> list[str]:
        format_edges = lambda i: ", ".join(f"[{self.format_value(values[i])}, %{label}]" for values, label in incoming)
        return [f"{y.name} = phi {format_type(y.dtype, y.width)} {format_edges(i)}" for i, y in enumerate(results)]

    def _emit_if(self, branch: If) -> None:
        predecessor, then, end = self._label, self._create_label(), self._create_label()
        weights = _COLD_WEIGHTS * (0 < branch.probability < _MAX_COLD_PROBABILITY)
        self._start_block(then, f"br {self.format_typed(branch.condition)}, label %{then}, label %{end}{weights}")
        self._emit_statements(branch.body)
        phis = self._format_phis(branch.results, (branch.yields, self._label), (branch.defaults, predecessor))
        self._start_block(end)
        self._lines += phis

    def _emit_fork_join(self, loop: For) -> None:
        """Outline `loop` as a function of a range of iterations, whose other inputs are in a context structure."""
        statements = list(walk_statements([loop]))
        defined = {y.name for statement in statements for y in get_definitions(statement)}
        uses = {x.name: x for statement in statements for x in get_uses(statement) if x.constant is None}
        captured = [x for name, x in uses.items() if name not in defined]
        name, pointers = f"{self._function.name}.loop{next(self._numbers)}", list(self._function.pointers)
        callee = FunctionEmitter(
            Function(name, self._function.pointers, [*captured, *_RANGE], [loop], []),
            self._module,
            self._symbols,
            self._line_table,
        )
        callee._outlined_loop = loop
        types = [*["ptr"] * len(pointers), *(format_type(x.dtype, x.width) for x in captured)]
        context_type, context = f"{{{', '.join(types)}}}", f"%t{next(self._numbers)}"
        get_field = lambda base, i: f"getelementptr {context_type}, ptr {base}, i32 0, i32 {i}"
        self._allocations.append(f"{context} = alloca {context_type}")
        for i, value in enumerate([*pointers, *map(self.format_value, captured)]):
            self.emit_line(f"store {types[i]} {value}, ptr {self.emit_temporary(get_field(context, i))}")
        counts = f"i64 {loop.trip_count}, i64 {loop.thread_count}"
        self.emit_line(f"call void @fork_join(ptr {FORK_JOIN_POINTER}, ptr @{name}.task, ptr {context}, {counts})")
        loads = (
            f"%field{i} = {get_field('%context', i)}\n%x{i} = load {t}, ptr %field{i}\n" for i, t in enumerate(types)
        )
        args = "".join(f"{field_type} %x{i}, " for i, field_type in enumerate(types))
        self._symbols[name] = f"""{callee.emit_definition()}
        define internal void @{name}.task(ptr %context, i64 %start, i64 %stop) {_format_attributes(self._module)} {{
        {"".join(loads)}call void @{name}({args}i64 %start, i64 %stop)
        ret void
        }}"""

    def _emit_loop(self, loop: For | While) -> None:
        predecessor, header, end = self._label, self._create_label(), self._create_label()
        self._start_block(header)
        phi_index = len(self._lines)
        if isinstance(loop, For):
            self._emit_statements(loop.body)
            counter, following = loop.induction_variable.name, f"%t{next(self._numbers)}"
            self.emit_line(f"{following} = add nuw nsw i64 {counter}, 1")
            start, stop = map(self.format_value, _RANGE) if loop is self._outlined_loop else (0, loop.trip_count)
            has_more = self.emit_temporary(f"icmp ne i64 {following}, {stop}")
            phis = [f"{counter} = phi i64 [{start}, %{predecessor}], [{following}, %{self._label}]"]
            terminator, final = f"br i1 {has_more}, label %{header}, label %{end}", loop.yields
        else:
            self._emit_statements(loop.header)
            body = self._create_label()
            self._start_block(body, f"br {self.format_typed(loop.condition)}, label %{body}, label %{end}")
            self._emit_statements(loop.body)
            phis, terminator, final = [], f"br label %{header}", loop.args
        phis += self._format_phis(loop.args, (loop.initial, predecessor), (loop.yields, self._label))
        self._lines[phi_index:phi_index] = phis
        self._start_block(end, terminator)
        self._aliases |= {y.name: self.format_value(x) for y, x in zip(loop.results, final, strict=True)}

    def _emit_statements(self, statements: Iterable[Statement]) -> None:
        address_count = len(self._addresses)
        for statement in statements:
            if isinstance(statement, If):
                self._emit_if(statement)
            elif isinstance(statement, For) and statement.thread_count > 1 and statement is not self._outlined_loop:
                self._emit_fork_join(statement)
            elif isinstance(statement, For | While):
                self._emit_loop(statement)
            else:
                if self._line_table and statement.location:
                    self._debug_suffix = self._line_table.format_location(self._function.name, statement.location)
                text = RULES[statement.opcode](self, statement)
                if statement.opcode == "return":
                    self._start_block(self._create_label(), text)
                elif text:
                    self.emit_line(f"{statement.results[0].name} = {text}" if statement.results else text)
        while len(self._addresses) > address_count:
            self._addresses.popitem()

    def emit_definition(self) -> str:
        function, result_type, returned = self._function, format_result_type(self._function), "poison"
        self._emit_statements(function.body)
        for i, y in enumerate(function.results):
            returned = self.emit_temporary(f"insertvalue {result_type} {returned}, {self.format_typed(y)}, {i}")
        self.emit_line(f"ret {result_type} {returned}" if function.results else "ret void")
        # LLVM would move an access through a `noalias` pointer across a barrier.
        pointer_type = "ptr noalias" if self._module.block_size == 1 else "ptr"
        pointers = [f"{pointer_type} {name}" for name in function.pointers]
        parameters = ", ".join([*pointers, *map(self.format_typed, function.parameters)])
        signature = f"{result_type} @{function.name}({parameters})"
        signature = signature if function.pointers else f"fastcc {signature} noinline memory(none) willreturn"
        attributes = _format_attributes(self._module)
        if self._line_table:  # with no caller, an internal function would be removed
            head = f"{signature} {attributes} !dbg {self._line_table.get_subprogram(function.name)}"
        else:
            head = f"internal {signature} {attributes}"
        return "\n".join([f"define {head} {{", "entry:", *self._allocations, *self._lines, "}"])


def _format_table(name: str, data: bytes) -> str:
    escaped = data.hex("\\")
    return f'{name} = private constant [{len(data)} x i8] c"\\{escaped}", align {TABLE_ALIGNMENT}'


def emit_module(module: Module, has_line_table: bool = False) -> str:
    """Return LLVM IR. With `has_line_table`, it stands alone and has debug information for the users' source lines."""
    symbols: dict[str, str] = {}
    line_table = LineTable() if has_line_table else None
    parts = [FunctionEmitter(f, module, symbols, line_table).emit_definition() for f in module.functions.values()]
    parts += [*itertools.starmap(_format_table, module.tables.items()), *symbols.values()]
    parts += [*_RUNTIME_DECLARATIONS, *line_table.format_metadata()] if line_table else []
    return "\n".join(parts) + "\n"
