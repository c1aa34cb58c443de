"""The custom call target of all CPU kernels. A kernel's machine code is an attribute of its custom call.

A cached or deserialized executable therefore contains its kernels, and XLA reports when one can be freed.
"""

import ctypes
import dataclasses
import json
import mmap
import threading

import jax
from llvmlite import binding as llvm

from stagedflow._compat.ffi import register_cpu_handlers
from stagedflow._compiler import xla_ffi
from stagedflow._compiler.cpu import dispatch, jit, lapack_symbols
from stagedflow._compiler.llvm.optimizer import parse_module
from stagedflow._cost.host import get_host

# Increment the suffix when the calling convention changes, so that cached executables are not misinterpreted.
TARGET = "stagedflow_kernel_2"
ENTRY = "chunk"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`code` is an object file whose function `ENTRY(buffers, scratch, chunk)` runs one chunk of the batch."""

    code: bytes
    chunks: int
    workers: int
    scratch_bytes: int
    features: str
    # The number of workers that may be added to `workers` at run time.
    spare_workers: int = 0
    # Whether the call has a last operand that only makes XLA dispatch it asynchronously.
    is_asynchronous: bool = False

    @property
    def max_workers(self) -> int:
        return self.workers + self.spare_workers

    def serialize(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)[1:]).encode() + b"\n" + self.code

    @classmethod
    def deserialize(cls, data: bytes) -> "Kernel":
        header, _, code = data.partition(b"\n")
        return cls(code, *json.loads(header))


class Loader:
    """Loads and frees the code of kernels. The constructor registers `TARGET`."""

    def __init__(self) -> None:
        machine = jit.create_target_machine(get_host().processor, optimization_level=0)
        self._dispatch = jit.load_object(machine.emit_object(parse_module(dispatch.LLVM_IR, machine)))
        self._type_id = self._dispatch.get_global_value_address("type_id")
        self._type_info = xla_ffi.pack_words(24, 0, self._dispatch.get_function_address("release_kernel"))
        self._execute = xla_ffi.Handler(self._dispatch.get_function_address("execute"))
        self._on_instantiate = xla_ffi.Handler(self._instantiate)
        self._lock = threading.Lock()
        self._loaded: list[tuple[dispatch.KernelState, llvm.ExecutionEngine]] = []
        # XLA may run and release kernels while Python shuts down, so this object must never be collected.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        capsule = jax.ffi.pycapsule
        state_type = {"type_id": capsule(self._type_id), "type_info": capsule(ctypes.addressof(self._type_info))}
        handlers = {"instantiate": capsule(self._on_instantiate), "execute": capsule(self._execute)}
        register_cpu_handlers(TARGET, state_type, handlers)

    def free_released_kernels(self) -> int:
        """Free the code of the kernels that XLA has released. Return the number still loaded."""
        with self._lock:
            self._loaded = [pair for pair in self._loaded if not pair[0].is_released]
            return len(self._loaded)

    def _instantiate(self, frame: int) -> int | None:
        """XLA calls this once for each kernel, when it compiles or loads an executable."""
        if xla_ffi.read_word(frame + xla_ffi.get_offset("CallFrame.extension_start")):
            return self._execute(frame)  # a metadata query, which both handlers answer alike
        try:
            record = self._load(Kernel.deserialize(xla_ffi.get_only_attribute(frame)))
        except BaseException as error:  # ctypes would print it and report success to XLA
            return xla_ffi.create_error(frame, f"stagedflow could not load a kernel: {error!r}")
        context = xla_ffi.read_word(frame + xla_ffi.get_offset("CallFrame.ctx"))
        return xla_ffi.call_api(
            frame, "State_Set", context, xla_ffi.INSTANTIATE_STAGE, self._type_id, ctypes.addressof(record)
        )[0]

    def _load(self, kernel: Kernel) -> dispatch.KernelState:
        host_features = get_host().processor.features.split(",")
        if missing := [
            name for name in kernel.features.split(",") if name.startswith("+") and name not in host_features
        ]:
            raise RuntimeError(f"it was compiled for a processor with {', '.join(missing)}")
        self.free_released_kernels()
        lapack_symbols.register_symbols(kernel.code)
        engine = jit.load_object(kernel.code)
        record = dispatch.KernelState(
            function=engine.get_function_address(ENTRY),
            chunks=kernel.chunks,
            min_workers=kernel.workers,
            scratch_bytes=kernel.scratch_bytes,
            max_workers=kernel.max_workers,
            initial_workers=kernel.workers,
            ignored_operands=kernel.is_asynchronous,
        )
        with self._lock:
            self._loaded.append((record, engine))
        return record


def _can_make_memory_executable() -> bool:
    """LLVM ignores a failed `mprotect`, so the first call of loaded code would be a segmentation fault."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        return not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC)


def _create_loader() -> tuple[Loader | None, str | None]:
    """Return the loader, or the reason why this process cannot run CPU kernels."""
    if not get_host().processor.supports_kernels:
        return None, "there are no kernels for this processor and system"
    if not _can_make_memory_executable():
        return None, "this process may not make memory executable"
    try:
        return Loader(), None
    except jax.errors.JaxRuntimeError as error:
        return None, f"XLA refused the FFI handler of kernels ({error})"


# At import, because a deserialized executable may be the first to need `TARGET`.
LOADER, UNAVAILABLE_REASON = _create_loader()
