"""The cooperative launch, called by XLA on the CPU, against a mock of the CUDA driver."""

import ctypes

import jax
import numpy as np
import pytest

from stagedflow._compiler import xla_ffi
from stagedflow._compiler.cuda import cooperative

pytestmark = pytest.mark.cpu
# JAX raises one when it first runs an executable, and the other afterwards.
ERROR_TYPES = jax.errors.JaxRuntimeError, ValueError
TARGET, STREAM, SIZE = "mock_cooperative_kernel", 77, 4
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(cooperative.LAUNCHER.handler), platform="cpu")


class MockDriver:
    """Its kernel adds the barrier's counter and 1 to each element. It has 4 multiprocessors, with room for 2 blocks."""

    def __init__(self):
        self.calls, self.failing_name = [], None

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name)
            if name.startswith(("cuCtxGet", "cuModuleLoad", "cuModuleGet", "cuOccupancy", "cuDeviceGet")):
                args[0]._obj.value = {"cuDeviceGetAttribute": 4, "cuCtxGetCurrent": id(self)}.get(name, 2)
            elif name == "cuMemsetD32Async":
                assert args[3].value == STREAM
                ctypes.memset(args[0], args[1], 4 * args[2].value)
            elif name == "cuLaunchCooperativeKernel":
                assert args[1:8] == (8, 1, 1, 64, 1, 1, 512) and args[8].value == STREAM
                x, y, counter = ((ctypes.c_int32 * SIZE).from_address(xla_ffi.read_word(word)) for word in args[9])
                y[:] = [element + counter[0] + 1 for element in x]
            return 720 if name == self.failing_name else 0

        return call


@pytest.fixture
def driver(monkeypatch):
    driver = MockDriver()
    monkeypatch.setattr(cooperative, "load_driver", lambda: driver)
    monkeypatch.setattr(xla_ffi, "get_stream", lambda frame: STREAM)
    yield driver
    cooperative.LAUNCHER._kernels.pop(id(driver), None)


def launch_kernel(name="kernel", block_count=8):
    x, kernel = np.arange(SIZE, dtype=np.int32), cooperative.Launch("code", name, block_count, 64, 512)
    return np.asarray(jax.ffi.ffi_call(TARGET, [x, x])(x, kernel=kernel.serialize())[0])


def test_a_kernel_is_loaded_once_and_gets_its_buffers(driver):
    assert [launch_kernel().tolist() for _ in range(2)] == [[1, 2, 3, 4]] * 2
    assert driver.calls.count("cuModuleLoadData") == 1 and driver.calls.count("cuLaunchCooperativeKernel") == 2


def test_a_grid_that_cannot_be_resident_is_not_launched(driver):
    with pytest.raises(ERROR_TYPES, match="needs 9 resident blocks, and the device has room for 8"):
        launch_kernel(block_count=9)
    assert driver.calls[-1] == "cuModuleUnload" and "cuLaunchCooperativeKernel" not in driver.calls


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuLaunchCooperativeKernel"])
def test_an_error_of_the_driver_reaches_the_caller(driver, name):
    driver.failing_name = name
    with pytest.raises(ERROR_TYPES, match=f"{name} returned CUDA error 720"):
        launch_kernel()


def test_the_least_recently_used_module_is_unloaded_once_it_has_finished(driver, monkeypatch):
    monkeypatch.setattr(cooperative, "_MAX_LOADED_MODULES", 2)
    for name in "abaca":
        launch_kernel(name)
    assert driver.calls.count("cuModuleLoadData") == 3
    assert driver.calls[driver.calls.index("cuModuleUnload") - 1] == "cuCtxSynchronize"
