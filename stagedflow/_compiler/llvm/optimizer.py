"""Parsing and optimizing LLVM IR."""

from collections.abc import Sequence

from llvmlite import binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# The loop IR is already value-numbered, hoisted and vectorized, so a few passes do what LLVM's usual dozens would.
_DEFAULT_PASSES = ("instruction_combine", "simplify_cfg", "aggressive_dce")


def parse_module(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    # A context keeps every constant and type that it has seen, so each module has its own.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def optimize_module(text: str, machine: llvm.TargetMachine, passes: Sequence[str] = _DEFAULT_PASSES) -> llvm.ModuleRef:
    """`passes` have llvmlite's names."""
    module, manager = parse_module(text, machine), llvm.create_new_module_pass_manager()
    module.verify()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    # A pass builder cannot run twice, because it keeps pointers into the first run. llvmlite leaks 1.5 KB with each.
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    # llvmlite never frees a manager: of its two base classes, the first has a `_dispose` that does nothing.
    NewPassManager._dispose(manager)
    manager.detach()
    return module
