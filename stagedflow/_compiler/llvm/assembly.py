"""Dumps of a kernel's LLVM IR and assembly."""

from collections.abc import Callable

from llvmlite import binding as llvm

from stagedflow._compiler import dump
from stagedflow._compiler.llvm.emission import emit_module
from stagedflow._compiler.llvm.optimizer import optimize_module
from stagedflow._compiler.loops.ir import Module


def dump_with_source_lines(module: Module, create_machine: Callable[[], llvm.TargetMachine], extension: str) -> None:
    """Dump the assembly of `module` with line tables. It is compiled apart, so that dumping changes no kernel."""

    def compile_to_assembly() -> str:
        machine = create_machine()
        machine.set_asm_verbosity(True)
        return machine.emit_assembly(optimize_module(emit_module(module, has_line_table=True), machine))

    dump.write_stage(f"source_lines.{extension}", compile_to_assembly)
