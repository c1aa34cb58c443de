"""Random choices among the arrays that a program has computed so far, while it is being traced."""

import math
import random

import jax.numpy as jnp
import numpy as np
from jax import lax

# A letter for each family of types. `h` stands for the 16-bit floats.
DTYPES = {
    "b": ["bool"],
    "i": ["int32", "int8", "int16", "int64"],
    "u": ["uint32", "uint8", "uint16", "uint64"],
    "f": ["float32", "float64"],
    "h": ["bfloat16", "float16"],
    "c": ["complex64", "complex128"],
}
ALL, NUMBERS, REALS, FLOATS, INTEGERS = "biufhc", "iufhc", "iufh", "fh", "iu"


def get_dtype_family(dtype):
    return next(letter for letter, names in DTYPES.items() if dtype.name in names)


def cast(x, dtype):
    dtype = jnp.dtype(dtype)
    return (x.real if x.dtype.kind == "c" and dtype.kind != "c" else x).astype(dtype)


def resize(x, shape):
    """Return `x` with `shape`: broadcast if that is possible, and otherwise sliced or tiled."""
    if x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        return jnp.broadcast_to(x, shape)
    if x.ndim == len(shape) and all(n >= m for n, m in zip(x.shape, shape, strict=True)):
        return lax.slice(x, [0] * x.ndim, shape)
    size = math.prod(shape)
    return lax.reshape(lax.slice(jnp.tile(x.ravel(), -(-size // x.size)), [0], [size]), shape)


def get_edge_values(dtype):
    """No conversion of these is subnormal, where a CPU and a GPU differ."""
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [info.min, info.min + 1, info.max, info.max // 2 + 1, info.bits, -1, 100, 2**32 + 1, 1 - 2**32]
        return [x for x in values if info.min <= x <= info.max]
    return [np.nan, np.inf, -np.inf, -0.0, 128, -129, 256, 2**15, 2**31, -(2**31), 2**32, 2**63, 2**64]


@np.errstate(over="ignore", invalid="ignore")
def draw_random_array(rng, shape, dtype, edge_probability=0.0):
    """Draw small integers, or multiples of 0.25. `rng` is a NumPy generator."""
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    x = np.asarray(rng.integers(0 if dtype.kind == "u" else -30, 31, shape))
    if dtype.kind not in "iu":
        x = x / 4 + (1j * rng.integers(-9, 9, shape) if dtype.kind == "c" else 0)
    edge_values = np.array(get_edge_values(dtype), dtype if dtype.kind in "iu" else float).astype(dtype)
    return np.where(rng.random(shape) < edge_probability, rng.choice(edge_values, shape), np.asarray(x).astype(dtype))


class Draw(random.Random):
    """`arrays` are the candidate operands, none of them empty. New arrays mostly get one of `dtypes`."""

    def __init__(self, seed, arrays, dtypes):
        super().__init__(seed)
        self.arrays, self.dtypes, self.used = arrays, dtypes, []

    def bernoulli(self, p=0.5):
        return self.random() < p

    def dtype(self, families=ALL):
        preferred = [name for name in self.dtypes if get_dtype_family(jnp.dtype(name)) in families]
        return jnp.dtype(self.choice(preferred or DTYPES[self.choice(families)]))

    def select_array(self, *predicates):
        """Select an array by the first of `predicates` that has a match, if any. Recent arrays are more likely."""
        matches = ([x for x in self.arrays if predicate(x)] for predicate in predicates if self.bernoulli(0.9))
        arrays = next(filter(None, matches), self.arrays)
        self.used.append(self.choice(arrays[-self.choice([1, 2, 4, 100]) :]))
        return self.used[-1]

    def array(self, families=ALL, rank=0):
        """Draw an array with at least `rank` axes."""
        is_in_families = lambda x: get_dtype_family(x.dtype) in families
        x = self.select_array(lambda x: is_in_families(x) and x.ndim >= rank, lambda x: x.ndim >= rank)
        x = x.reshape(*[1] * (rank - x.ndim), *x.shape) if x.ndim < rank else x
        return x if is_in_families(x) else cast(x, self.dtype(families))

    def array_of(self, shape, dtype):
        shape, dtype = tuple(shape), jnp.dtype(dtype)
        if self.bernoulli(0.08):
            return jnp.asarray(resize(self.constant(self.choice([(), shape]), dtype), shape))
        has_shape, has_dtype = lambda x: x.shape == shape, lambda x: x.dtype == dtype
        x = self.select_array(lambda x: has_shape(x) and has_dtype(x), self.choice([has_shape, has_dtype]))
        return cast(resize(x, shape), dtype)

    def array_like(self, x):
        return self.array_of(x.shape, x.dtype)

    def constant(self, shape, dtype):
        return draw_random_array(np.random.default_rng(self.getrandbits(32)), shape, dtype, 0.15 * (dtype.kind in "iu"))

    def integers_below(self, limit, shape=()):
        return self.array_of(shape, np.int32) % limit

    def indices(self, extent, shape=(), dtype=None):
        """Draw indices that are in bounds, just out of bounds, or arbitrary."""
        dtype = dtype or self.dtype(INTEGERS)
        if self.bernoulli(0.4):
            return self.array_of(shape, dtype)
        margin = self.choice([0, 0, 2])
        return (self.integers_below(extent + 2 * margin, shape) - margin).astype(dtype)

    def axis(self, x):
        return self.randrange(x.ndim)

    def axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self.bernoulli()) or (self.axis(x),)

    def slice_sizes(self, shape):
        return tuple(self.choice([1, n, n, max(1, n - 1), self.randint(1, n)]) for n in shape)
