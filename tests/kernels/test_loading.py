"""A kernel addresses its constants with 32-bit offsets, even if the address space is fragmented."""

import ctypes
import os
import subprocess
import sys

import pytest

import stagedflow
from stagedflow._compiler.cpu import jit
from stagedflow._cost.host import get_host

# The only free pages that mmap can find first are 3 GB apart. JAX is slow to import, so the package is a stub.
_FRAGMENTED_MEMORY_SCRIPT = """
import ctypes, mmap, sys, types
sys.modules["stagedflow"] = package = types.ModuleType("stagedflow")
package.__path__ = [sys.argv[1]]
from stagedflow._compiler.cpu import jit
from stagedflow._cost.host import get_host
text = "define double @f(double %x) { %y = fmul double %x, 1.25 ret double %y }"
code = jit.compile_object(text, get_host().processor)
libc, word = ctypes.CDLL(None), ctypes.c_size_t
libc.mmap.restype = word
reserve = lambda size: libc.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))
start = reserve(16 << 30)
while reserve(mmap.PAGESIZE) > start:
    pass
for i in range(1, 5):
    libc.munmap(word(start + i * (3 << 30)), word(mmap.PAGESIZE))
engine = jit.load_object(code)
assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(engine.get_function_address("f"))(2) == 2.5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on the placement policy of Linux's mmap")
def test_code_and_constants_are_contiguous_in_fragmented_memory():
    subprocess.run([sys.executable, "-c", _FRAGMENTED_MEMORY_SCRIPT, *stagedflow.__path__], check=True, timeout=60)


def test_a_kernel_may_call_the_c_library():
    text = "declare i32 @getpid() define i32 @run() { %id = call i32 @getpid() ret i32 %id }"
    engine = jit.load_object(jit.compile_object(text, get_host().processor))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(engine.get_function_address("run"))() == os.getpid()
