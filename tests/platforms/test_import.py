"""Importing stagedflow leaves JAX usable in a process that cannot run kernels."""

import subprocess
import sys

import pytest
from llvmlite import binding as llvm

from stagedflow._compiler.cpu import jit
from stagedflow._compiler.llvm.optimizer import parse_module
from stagedflow._cost import host

pytestmark = pytest.mark.cpu

EXPLAIN_SCRIPT = """
import jax, stagedflow as sf
double = lambda x: sf.fori_loop(0, 9, lambda _, x: 2 * x, x)
print(sf.explain(jax.vmap(lambda x: sf.while_loop(lambda x: x < 9, double, x)), jax.ShapeDtypeStruct((999,), "f4")))
"""

NO_EXECUTABLE_MEMORY = """
import ctypes, sys, jax
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as under systemd's MemoryDenyWriteExecute
    sys.exit(77)
"""

# The handlers report FFI version 99.0, which XLA refuses.
UNSUPPORTED_FFI_VERSION = """
import importlib.util, pathlib, sys, jax
name, package = "stagedflow._compiler.xla_ffi", importlib.util.find_spec("stagedflow")
spec = importlib.util.spec_from_file_location(name, pathlib.Path(package.origin).parent / "_compiler/xla_ffi.py")
xla_ffi = sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(xla_ffi)
xla_ffi.VERSION = (99, 0)
"""


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    if result.returncode == 77:
        pytest.skip("this Linux kernel has no PR_SET_MDWE")
    assert result.returncode == 0, result.stderr
    return " ".join(result.stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="it uses prctl")
def test_loops_stay_with_xla_without_executable_memory():
    assert "may not make memory executable" in run_script(NO_EXECUTABLE_MEMORY + EXPLAIN_SCRIPT + "jax.device_put(1.0)")


def test_loops_stay_with_xla_if_it_refuses_the_ffi_version():
    assert "XLA refused the FFI handler" in run_script(
        UNSUPPORTED_FFI_VERSION + EXPLAIN_SCRIPT + "assert double(1.0) == 512"
    )


def test_aarch64_code_does_not_use_extensions_that_the_core_name_implies(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "neoverse-v1")
    # NEON cannot divide integers, so LLVM uses SVE's instruction wherever it may.
    text = "define <4 x i32> @f(<4 x i32> %a, <4 x i32> %b) { %c = sdiv <4 x i32> %a, %b ret <4 x i32> %c }"

    def uses_sve(processor):
        machine = jit.create_target_machine(processor)
        return "ptrue" in machine.emit_assembly(parse_module(text, machine))

    assert uses_sve(host.Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), ""))
    assert not uses_sve(host.get_host.__wrapped__().processor)
