"""Fourier transforms, as Stockham's stages of butterflies along an axis that is not the last.

SIMD vectors then run along the trailing axes, which are the columns of a stage. The frequencies that a stage resolves
join the columns, so no stage permutes its data. The factor of the length that no radix divides is the last stage: a
product with the DFT matrix if it is short, and otherwise Bluestein's convolution.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library.matrices import multiply_add

# A butterfly of an odd radix has a multiplication for each pair of an input and an output.
_RADICES = (4, 2, 3, 5, 7)
# Up to this length, the DFT matrix takes about as few operations as Bluestein's two padded transforms.
_MAX_DIRECT_LENGTH = 64
# A row of this length fills SIMD vectors when it is folded into a square.
_MIN_FOLDED_LENGTH = 64


class _Complex(NamedTuple):
    """`imag` is None if it is zero."""

    real: jax.Array
    imag: jax.Array | None

    def reshape(self, *shape: int) -> "_Complex":
        return jax.tree.map(lambda part: part.reshape(shape), self)

    def swap_last_axes(self) -> "_Complex":
        return jax.tree.map(lambda part: jnp.swapaxes(part, -1, -2), self)

    @property
    def parts(self) -> list[jax.Array]:
        return [self.real, lax.full_like(self.real, 0) if self.imag is None else self.imag]


def _compute_roots(exponents: np.ndarray, length: int, sign: int) -> np.ndarray:
    """Return `exp(sign * 2 pi i * exponents / length)`, which is exact at each quarter turn."""
    quarters, remainders = np.divmod(4 * (exponents % length), length)
    roots = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * remainders / length)
    return roots if sign > 0 else roots.conj()


def _add(a: _Complex, b: _Complex, is_subtraction: bool = False) -> _Complex:
    combine = lax.sub if is_subtraction else lax.add
    return _Complex(combine(a.real, b.real), a.imag if b.imag is None else combine(a.parts[1], b.imag))


def _multiply(x: _Complex, roots: np.ndarray) -> _Complex:
    """`roots` is a scalar, or has the rank of `x`."""
    if np.all(roots == 1):
        return x
    if np.all(roots == 1j) or np.all(roots == -1j):
        return _Complex(-x.parts[1], x.real) if np.all(roots == 1j) else _Complex(x.parts[1], -x.real)
    cosines, sines = (jnp.broadcast_to(part.astype(x.real.dtype), x.real.shape) for part in (roots.real, roots.imag))
    if x.imag is None:
        return _Complex(lax.mul(x.real, cosines), lax.mul(x.real, sines))
    real = multiply_add(x.real, cosines, lax.neg(lax.mul(x.imag, sines)))
    return _Complex(real, multiply_add(x.real, sines, lax.mul(x.imag, cosines)))


def _compute_butterfly(inputs: Sequence[_Complex], sign: int) -> list[_Complex]:
    n = len(inputs)
    rotate = lambda x, exponent: _multiply(x, _compute_roots(np.array(exponent), n, sign))
    if n % 2:
        outputs = [inputs[0]] * n
        for j in range(1, n):
            outputs = [_add(total, rotate(inputs[j], j * k)) for k, total in enumerate(outputs)]
        return outputs
    evens, odds = _compute_butterfly(inputs[::2], sign), _compute_butterfly(inputs[1::2], sign)
    pairs = [(even, rotate(odd, k)) for k, (even, odd) in enumerate(zip(evens, odds, strict=True))]
    return [_add(*pair, is_subtraction) for is_subtraction in (False, True) for pair in pairs]


def _multiply_by_dft_matrix(x: _Complex, sign: int) -> _Complex:
    """Transform the middle one of three axes by the definition."""
    indices = np.arange(x.real.shape[1])
    roots = _compute_roots(np.outer(indices, indices), len(indices), sign)
    multiply = lambda matrix, part: jnp.einsum("kj,bjc->bkc", matrix.astype(part.dtype), part)
    real, imag = multiply(roots.real, x.real), multiply(roots.imag, x.real)
    if x.imag is None:
        return _Complex(real, imag)
    return _Complex(real - multiply(roots.imag, x.imag), imag + multiply(roots.real, x.imag))


def _convolve_with_chirp(x: _Complex, sign: int) -> _Complex:
    """Transform the middle one of three axes by Bluestein's identity, `2 j k = j**2 + k**2 - (k - j)**2`."""
    length = x.real.shape[1]
    padded_length = min(factor << ((2 * length - 2) // factor).bit_length() for factor in (1, 3, 5))
    chirp = _compute_roots(np.arange(length, dtype=np.int64) ** 2, 2 * length, sign)
    weights = np.concatenate([chirp, np.zeros(padded_length - 2 * length + 1), chirp[:0:-1]]).conj()
    padding = [(0, 0, 0), (0, padded_length - length, 0), (0, 0, 0)]
    x = jax.tree.map(lambda part: lax.pad(part, part.dtype.type(0), padding), _multiply(x, chirp[None, :, None]))
    spectrum = _multiply(_transform_axis(x, 1, -1), np.fft.fft(weights)[None, :, None] / padded_length)
    x = jax.tree.map(lambda part: part[:, :length], _transform_axis(spectrum, 1, 1))
    return _multiply(x, chirp[None, :, None])


def _transform_columns(x: _Complex, sign: int) -> _Complex:
    """Transform the middle one of three axes."""
    shape = x.real.shape
    while (length := x.real.shape[1]) > 1:
        if (radix := next((n for n in _RADICES if length % n == 0), None)) is None:
            transform = _multiply_by_dft_matrix if length <= _MAX_DIRECT_LENGTH else _convolve_with_chirp
            return transform(x, sign).reshape(*shape)
        remaining = length // radix
        inputs = [jax.tree.map(lambda part: part[:, j * remaining :][:, :remaining], x) for j in range(radix)]
        offsets = np.arange(remaining).reshape(1, -1, 1)
        outputs = _compute_butterfly(inputs, sign)
        outputs = [_multiply(y, _compute_roots(k * offsets, length, sign)) for k, y in enumerate(outputs)]
        # One concatenation is one loop, so the outputs share their terms.
        joined = lax.concatenate([y.parts[i] for i in range(2) for y in outputs], 2)
        x = _Complex(*jnp.split(joined, 2, axis=2))
    return x.reshape(*shape)


def _transform_axis(x: _Complex, axis: int, sign: int) -> _Complex:
    shape = x.real.shape
    batch, length, column_count = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if column_count > 1:
        return _transform_columns(x.reshape(batch, length, column_count), sign).reshape(*shape)
    if length < _MIN_FOLDED_LENGTH:
        return _transform_columns(x.reshape(1, batch, length).swap_last_axes(), sign).swap_last_axes().reshape(*shape)
    width = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    x = _transform_columns(x.reshape(batch, length // width, width), sign)
    x = _multiply(x, _compute_roots(np.outer(np.arange(length // width), np.arange(width))[None], length, sign))
    return _transform_columns(x.swap_last_axes(), sign).reshape(*shape)


def _pad_half_spectrum(x: jax.Array, length: int) -> jax.Array:
    """Return a spectrum whose inverse has the same real part as that of the Hermitian extension of `x`."""
    frequencies = np.arange(x.shape[-1])
    weights = np.where((frequencies == 0) | (2 * frequencies == length), 1, 2).astype(x.dtype)
    padding = [*[(0, 0, 0)] * (x.ndim - 1), (0, length - x.shape[-1], 0)]
    return lax.pad(x * lax.broadcast(weights, x.shape[:-1]), x.dtype.type(0), padding)


def fft(operand: jax.Array, *, fft_type: lax.FftType, fft_lengths: tuple[int, ...]) -> jax.Array:
    if not (operand.size and all(fft_lengths) and fft_lengths):
        raise NotImplementedError("an FFT of no elements")
    *outer_axes, last_axis = range(operand.ndim - len(fft_lengths), operand.ndim)
    sign = 1 if fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT) else -1
    if fft_type == lax.FftType.RFFT:
        x = _transform_axis(_Complex(operand, None), last_axis, sign)
        x = jax.tree.map(lambda part: part[..., : fft_lengths[-1] // 2 + 1], x)
    else:
        x = _Complex(lax.real(operand), lax.imag(operand))
    for axis in outer_axes:
        x = _transform_axis(x, axis, sign)
    if fft_type == lax.FftType.IRFFT:
        x = jax.tree.map(lambda part: _pad_half_spectrum(part, fft_lengths[-1]), x)
    if fft_type != lax.FftType.RFFT:
        x = _transform_axis(x, last_axis, sign)
    parts = [part * (1 / math.prod(fft_lengths)) for part in x.parts] if sign > 0 else x.parts
    return parts[0] if fft_type == lax.FftType.IRFFT else lax.complex(*parts)
