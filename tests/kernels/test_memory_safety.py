"""No index, inactive lane or batch size makes a kernel access memory out of bounds."""

import dataclasses
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compiler import xla_ffi
from stagedflow._compiler.cpu import custom_call
from stagedflow._cost.host import Processor, get_host
from tests.kernels import guard_pages
from tests.kernels.comparison import draw_array
from tests.kernels.helpers import assert_same, compile_to_assembly, create_kernel, in_kernel

HOST = get_host().processor
AVX2 = Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c")
NEON = Processor("aarch64-unknown-linux-gnu", "generic", "")
EXTREME_INDICES = np.array([-(2**31), 2**31 - 1, -1, 0, 3, 39, 40, 41, 2**30, -41, 2**16, 1, -(2**30)], np.int32)


def read_at_index(i, row, table):
    return (
        lax.dynamic_slice(row, [i], [5]),
        lax.dynamic_slice(table, [i, -i], [2, 3]),
        table.at[i].get(mode="promise_in_bounds"),
        row.at[i + jnp.arange(19)].get(mode="fill", fill_value=7),
        table.at[i * jnp.arange(3), i].get(mode="clip"),
    )


def write_at_index(i, row, table):
    return (
        lax.dynamic_update_slice(row, table[0], [i]),
        row.at[i + jnp.arange(19)].add(1, mode="drop"),
        table.at[i].set(row[:7], mode="promise_in_bounds")[::9],
        row.at[i * jnp.arange(3)].max(2, mode="clip"),
    )


def index_in_inactive_lanes(i, row, table):
    """Lanes that have finished, or took the other branch, hold indices far out of bounds."""

    def step(state):
        index, row = state
        row = lax.cond(
            index % 2 == 0, lambda: row.at[index].set(table[index, 1]), lambda: row.at[index - 1].add(row[index])
        )
        return jnp.where(index > 35, 2**31 - 1, index + 7), row

    return lax.while_loop(lambda state: (state[0] >= 0) & (state[0] < 40), step, (i, row))


def transform_arrays(i, row, table):
    step = lambda c, x: (jnp.roll(c, 1) + x[0], (c[::-3], (c[:7] * x).max()))
    last, (rows, maxima) = lax.scan(step, row, table[:5], reverse=True)
    return (
        last,
        rows,
        maxima,
        jnp.sort(row[:21]),
        jnp.pad(row[1::2], (3, 2)),
        row > 0,
        row.astype(np.int8) + i.astype("i1"),
    )


PROGRAMS = read_at_index, write_at_index, index_in_inactive_lanes, transform_arrays
AXES = 0, 0, None


def create_operands(batch_size):
    return np.resize(EXTREME_INDICES, batch_size), draw_array((batch_size, 40), "f4"), draw_array((40, 7), "f4", 1)


@pytest.mark.any_jax
@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize(
    ("width", "is_batch_minor", "processor"), [(1, False, HOST), (16, False, HOST), (5, True, HOST), (8, True, AVX2)]
)
def test_guard_pages(f, width, is_batch_minor, processor):
    if processor is AVX2 and "+avx2" not in HOST.features:
        pytest.skip("the host has no AVX2")
    args = create_operands(19)
    with guard_pages.use_guard_pages():
        actual = in_kernel(f, AXES, width, is_batch_minor, processor)(*args)
    assert_same(actual, jax.jit(jax.vmap(f, AXES))(*args))


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "f", [write_at_index, index_in_inactive_lanes, lambda i, row, table: (jnp.tanh(row) ** row, jnp.sin(row @ table))]
)
def test_aarch64_compiles_with_no_call_to_a_library(f):
    assembly = compile_to_assembly(create_kernel(f, create_operands(19), AXES, 4, True, NEON)[0])
    assert ".4s" in assembly
    callees = set(re.findall(r"\bbl\s+(\S+)", assembly))
    assert {name for name in callees if f"\n{name}:" not in assembly} <= {"memcpy", "memset", "memmove"}


def test_code_that_needs_a_missing_cpu_feature_is_rejected():
    kernel, _ = create_kernel(jnp.negative, [np.ones(4, "f4")])
    compiled = dataclasses.replace(kernel.backend.compile(kernel), features="+unknown_feature")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"compiled for a processor with \+unknown_feature"):
        jax.jit(lambda x: custom_call.bind_call(compiled, [x], [jax.typeof(x)]))(np.ones(4, "f4"))


def _compute_struct_layout(header, structure):
    """Return the offset of each field, and the size of the struct. Only 8-byte fields need padding."""
    body = re.search(rf"struct XLA_FFI_{structure} {{(.*?)}}", header, re.DOTALL)[1]
    offsets, end = {}, 0
    for field in filter(None, map(str.strip, body.split(";"))):
        type_name, name = re.fullmatch(r"(?:const )?(.*?)\W*(\w+)\)?", field, re.DOTALL).groups()
        if "*" in field or "(" in field or type_name in ("size_t", "int64_t"):
            size = 8
        elif re.search(rf"struct {type_name} {{", header):
            size = _compute_struct_layout(header, type_name.removeprefix("XLA_FFI_"))[1]
        else:  # an int or an enum
            size = 4
        offsets[name] = end + -end % min(size, 8)
        end = offsets[name] + size
    return offsets, end + -end % 8


def test_the_offsets_are_those_of_jaxlibs_header():
    header = re.sub(r"//.*", "", (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text())
    for structure, fields in xla_ffi.OFFSETS.items():
        assert fields.items() <= _compute_struct_layout(header, structure)[0].items(), structure
    get_constant = lambda name: int(re.search(rf"XLA_FFI_{name}\W+(\d+)", header)[1])
    assert xla_ffi.VERSION[0] == get_constant("API_MAJOR") and xla_ffi.VERSION[1] <= get_constant("API_MINOR")
    assert get_constant("ExecutionStage_INSTANTIATE") == xla_ffi.INSTANTIATE_STAGE
    assert get_constant("Error_Code_FAILED_PRECONDITION") == xla_ffi.FAILED_PRECONDITION
