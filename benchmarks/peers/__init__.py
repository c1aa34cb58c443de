"""The ensemble benchmarks in Dr.Jit and Numba."""
