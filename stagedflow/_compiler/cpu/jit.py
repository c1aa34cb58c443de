"""From LLVM IR to an object file, and from an object file to callable code."""

import functools

from llvmlite import binding as llvm

from stagedflow._compiler.llvm.optimizer import optimize_module, parse_module
from stagedflow._cost.host import Processor, get_host

# A call to the C library needs a writable slot for its address. LLVM does not count that when it reserves memory, and
# `load_object` would abort unless something else has it reserve a writable page.
_WRITABLE_GLOBAL = "\n@writable = global i8 0"


def create_target_machine(processor: Processor, optimization_level: int = 2) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, optimization_level, reloc="pic", codemodel="small"
    )


@functools.lru_cache(64)
def compile_object(text: str, processor: Processor) -> bytes:
    machine = create_target_machine(processor)
    return machine.emit_object(optimize_module(text + _WRITABLE_GLOBAL, machine))


def load_object(code: bytes) -> llvm.ExecutionEngine:
    """The code stays in memory for as long as the engine does."""
    machine = create_target_machine(get_host().processor)
    # LLVM's own memory manager maps code and constants apart, and aborts if they are more than 2 GB from each other.
    engine = llvm.create_mcjit_compiler(empty := parse_module("", machine), machine, use_lmm=True)
    engine.remove_module(empty)  # an engine must be created with a module, and would compile it
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
