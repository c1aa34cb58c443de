"""Resolves the symbols of LAPACK and BLAS routines in a kernel's object code to SciPy's functions."""

import ctypes
import re

from llvmlite import binding as llvm

from stagedflow._compiler.loops.ir import LIBRARY_SYMBOL_PREFIX

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def register_symbols(code: bytes) -> None:
    for routine in map(bytes.decode, re.findall(LIBRARY_SYMBOL_PREFIX.encode() + rb"([a-z]+)\0", code)):
        from scipy.linalg import cython_blas, cython_lapack  # they take long to import

        capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[routine]
        llvm.add_symbol(LIBRARY_SYMBOL_PREFIX + routine, _get_capsule_pointer(capsule, _get_capsule_name(capsule)))
