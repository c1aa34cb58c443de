"""From LLVM IR to PTX, and from PTX to the custom call that XLA launches."""

import functools
import hashlib
import re
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from llvmlite import binding as llvm

from stagedflow._compiler import dump
from stagedflow._compiler.cuda import cooperative
from stagedflow._compiler.cuda.runtime import ThreadProgram, format_entry
from stagedflow._compiler.llvm.optimizer import optimize_module

TARGET = "__gpu$xla.gpu.ptx"
# A kernel's parameters may take 4096 bytes.
MAX_PARAMETERS = 512
# Everything is inlined, since only within the kernel itself is a pointer known to be to global memory.
_PASSES = ("always_inliner", "global_dead_code_eliminate", "sroa", "instruction_combine", "simplify_cfg")
# The first version of PTX that has each architecture.
_PTX_VERSIONS = {75: 63, 80: 70, 90: 80}
# A block of this many threads has enough registers, however many the assembler uses.
_MAX_UNBOUNDED_THREADS = 128
_STORE = re.compile(r"(?P<head>\bst\.[\w.]*?[bsu](?P<bits>8|16|32)\s+\[[^]]*\],)(?P<operands>[^;]*);")
# By the prefix that LLVM gives a register's name.
_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}

# Unlike `ffi_call`, it takes operands that differ in how they vary over the devices of a `shard_map`.
_launch_p = Primitive("kernel_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *operands, types, **attributes: types)
mlir.register_lowering(
    _launch_p,
    lambda ctx, *operands, target, types, **attributes: jax.ffi.ffi_lowering(target)(ctx, *operands, **attributes),
)


def _mask_store_operands(store: re.Match[str]) -> str:
    """A store of a register's low bits, as after a bitcast, would get its rounded value from CUDA 13.0's assembler.

    That happens only if the register was last used for a float, so an `and` prevents it.
    """
    bits, masks = int(store["bits"]), list[str]()

    def mask_register(register: re.Match[str]) -> str:
        if (register_bits := _REGISTER_BITS[register[1]]) <= bits:
            return register[0]
        low = f"%low{len(masks)}"
        masks.append(f".reg .b{register_bits} {low}; and.b{register_bits} {low}, {register[0]}, {2**bits - 1}; ")
        return low

    text = store["head"] + re.sub(r"%(rs|rd|r)\d+", mask_register, store["operands"]) + ";"
    return f"{{ {''.join(masks)}{text} }}" if masks else text


def create_target_machine(compute_capability: int) -> llvm.TargetMachine:
    """The driver compiles PTX for its own GPU, so the newest architecture whose instructions kernels use is enough."""
    architecture = max(number for number in _PTX_VERSIONS if number <= max(compute_capability, min(_PTX_VERSIONS)))
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(f"sm_{architecture}", f"+ptx{_PTX_VERSIONS[architecture]}", 2)


@functools.lru_cache(64)
def compile_ptx(program: ThreadProgram, operand_count: int, result_count: int) -> tuple[str, str]:
    """Return the kernel's name and its PTX.

    LLVM gives each addition and multiplication a rounding mode, which forbids the driver to fuse them.
    """
    name = f"stagedflow_{hashlib.sha256(repr(program).encode()).hexdigest()[:16]}"
    machine = create_target_machine(program.compute_capability)
    module = optimize_module(program.text + format_entry(program, name, operand_count, result_count), machine, _PASSES)
    # How LLVM IR spells these directives depends on its version. The first bounds the registers of a thread.
    directives = (
        f"\n.maxntid {program.block_size}, 1, 1\n.minnctapersm 1" if program.block_size > _MAX_UNBOUNDED_THREADS else ""
    )
    directives += f"\n.explicitcluster\n.reqnctapercluster {program.group_size}, 1, 1" * program.is_cluster
    code = re.sub(rf"\.entry {name}\([^)]*\)", lambda head: head[0] + directives, machine.emit_assembly(module))
    return name, _STORE.sub(_mask_store_operands, code)


def launch(
    program: ThreadProgram, operands: Sequence[jax.Array], results: Sequence[jax.core.ShapedArray]
) -> list[jax.Array]:
    name, code = compile_ptx(program, len(operands), len(results))
    dump.write_stage("kernel.ptx", lambda: code)
    if program.is_cooperative:
        kernel = cooperative.Launch(code, name, program.block_count, program.block_size, program.shared_memory_bytes)
        return _launch_p.bind(*operands, target=cooperative.TARGET, types=tuple(results), kernel=kernel.serialize())
    sizes = dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    sizes |= {
        "grid_x": program.block_count,
        "block_x": program.block_size,
        "shared_mem_bytes": program.shared_memory_bytes,
    }
    attributes = {
        "name": name,
        "kernel_type": "ptx",
        "kernel_data": code,
        **{key: np.int32(n) for key, n in sizes.items()},
    }
    return _launch_p.bind(*operands, target=TARGET, types=tuple(results), **attributes)
