"""The custom call that launches a kernel whose blocks wait for each other.

Only a cooperative launch promises that all blocks are resident, and XLA's own call has none. The PTX is an attribute of
the call, so a cached executable contains its kernels.
"""

import collections
import ctypes
import dataclasses
import functools
import json
import threading
from collections.abc import Callable

import jax

from stagedflow._compiler import xla_ffi

# Increment the suffix when the calling convention changes, so that cached executables are not misinterpreted.
TARGET = "stagedflow_cooperative_kernel_1"
_MAX_LOADED_MODULES = 64
# Values of CUdevice_attribute and CUfunction_attribute.
_MULTIPROCESSOR_COUNT, _MAX_DYNAMIC_SHARED_BYTES = 16, 8
_Handle = ctypes.c_void_p


@dataclasses.dataclass(frozen=True)
class Launch:
    """The last buffer of the kernel `name` begins with the counter of its barrier."""

    code: str
    name: str
    block_count: int
    block_size: int
    shared_memory_bytes: int

    def serialize(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)).encode()


@functools.cache
def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(name: str, *args: object) -> None:
    if status := getattr(load_driver(), name)(*args):
        raise RuntimeError(f"{name} returned CUDA error {status}")


def _query_driver(name: str, result_type: Callable[[], ctypes.c_int | ctypes.c_void_p], *args: object) -> int:
    _call_driver(name, ctypes.byref(result := result_type()), *args)
    return result.value or 0


@dataclasses.dataclass(frozen=True)
class _LoadedKernel:
    launch: Launch
    module: _Handle
    function: _Handle


def _load_kernel(launch: Launch) -> _LoadedKernel:
    module = _Handle(_query_driver("cuModuleLoadData", _Handle, launch.code.encode()))
    try:
        function = _Handle(_query_driver("cuModuleGetFunction", _Handle, module, launch.name.encode()))
        _call_driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_memory_bytes)
        sizes = launch.block_size, ctypes.c_size_t(launch.shared_memory_bytes)
        occupancy = _query_driver("cuOccupancyMaxActiveBlocksPerMultiprocessor", ctypes.c_int, function, *sizes)
        device = _query_driver("cuCtxGetDevice", ctypes.c_int)
        capacity = occupancy * _query_driver("cuDeviceGetAttribute", ctypes.c_int, _MULTIPROCESSOR_COUNT, device)
        if capacity < launch.block_count:
            raise RuntimeError(f"it needs {launch.block_count} resident blocks, and the device has room for {capacity}")
    except RuntimeError:
        _call_driver("cuModuleUnload", module)
        raise
    return _LoadedKernel(launch, module, function)


class Launcher:
    """XLA calls `handler` with the device's context current."""

    def __init__(self) -> None:
        self.handler, self._lock = xla_ffi.Handler(self._handle_call), threading.Lock()
        # For each context, the least recently used first.
        self._kernels = collections.defaultdict[int, dict[bytes, _LoadedKernel]](dict)

    def _get_kernel(self, serialized: bytes) -> _LoadedKernel:
        kernels = self._kernels[_query_driver("cuCtxGetCurrent", _Handle)]
        kernel = kernels.pop(serialized) if serialized in kernels else _load_kernel(Launch(*json.loads(serialized)))
        kernels[serialized] = kernel
        if len(kernels) > _MAX_LOADED_MODULES:
            _call_driver("cuCtxSynchronize")  # the evicted kernel may still be running
            _call_driver("cuModuleUnload", kernels.pop(next(iter(kernels))).module)
        return kernel

    def _launch_kernel(self, frame: int) -> None:
        addresses, stream = xla_ffi.get_buffer_addresses(frame), _Handle(xla_ffi.get_stream(frame))
        values = xla_ffi.pack_words(*addresses)
        parameters = xla_ffi.pack_words(*(ctypes.addressof(values) + 8 * i for i in range(len(addresses))))
        with self._lock:
            launch = (kernel := self._get_kernel(xla_ffi.get_only_attribute(frame))).launch
            _call_driver("cuMemsetD32Async", _Handle(addresses[-1]), 0, ctypes.c_size_t(1), stream)
            sizes = launch.block_count, 1, 1, launch.block_size, 1, 1, launch.shared_memory_bytes
            _call_driver("cuLaunchCooperativeKernel", kernel.function, *sizes, stream, parameters)

    def _handle_call(self, frame: int) -> int | None:
        try:
            if not xla_ffi.answer_metadata_query(frame):
                self._launch_kernel(frame)
        except BaseException as error:  # ctypes would print it and report success to XLA
            return xla_ffi.create_error(frame, f"stagedflow could not launch a kernel: {error}")
        return None


# At import, because a deserialized executable may be the first to need `TARGET`.
LAUNCHER = Launcher()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(LAUNCHER))  # XLA may call it while Python shuts down
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(LAUNCHER.handler), platform="CUDA")
