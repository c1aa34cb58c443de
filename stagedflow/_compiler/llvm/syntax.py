"""The spelling of types and constants in LLVM IR."""

import functools
import struct
from collections.abc import Iterable

import numpy as np

from stagedflow._compiler.tensor.ir import is_float


@functools.cache
def format_type(dtype: np.dtype, width: int = 1) -> str:
    if is_float(dtype):
        name = "double" if dtype.itemsize == 8 else "float"
    else:
        name = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return name if width == 1 else f"<{width} x {name}>"


def format_intrinsic_suffix(dtype: np.dtype, width: int) -> str:
    name = format_type(dtype).replace("float", "f32").replace("double", "f64")
    return name if width == 1 else f"v{width}{name}"


def format_constant(number: int | float, dtype: np.dtype, width: int) -> str:
    if is_float(dtype):
        text = "0x" + struct.pack(">d", number).hex()
    elif dtype.kind == "b":
        text = "true" if number else "false"
    else:
        half_range = 1 << 8 * dtype.itemsize - 1
        text = str((number + half_range) % (2 * half_range) - half_range)
    return text if width == 1 else f"splat ({format_type(dtype)} {text})"


def format_vector(numbers: Iterable[int], dtype: np.dtype) -> str:
    """Return a constant vector of integers, with its type."""
    elements = [f"{format_type(dtype)} {number}" for number in numbers]
    return f"<{len(elements)} x {format_type(dtype)}> <{', '.join(elements)}>"
