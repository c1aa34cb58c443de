"""GFLOP/s of a float32 matrix product inside a loop, in a kernel and in XLA."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp

import stagedflow as sf
from benchmarks import regret
from benchmarks.programs import draw_normal

WIDTHS = (8, 16, 32, 64, 128, 256, 512, 1024)
ROW_COUNT, MULTIPLY_COUNT = 64, 1 << 30
MAX_STEP_COUNT = 10_000


def multiply(weights, state):
    return state @ weights


def multiply_transposed(weights, state):
    return state @ weights.T


def iterate_product(flow, product, step_count, weights, state):
    return flow.fori_loop(0, step_count, lambda _, state: product(weights, state), state)


def measure_gigaflops(product, width):
    """Return the GFLOP/s of XLA's loop and of the kernel. The weights are orthogonal, so the state stays finite."""
    args = jnp.linalg.qr(draw_normal(0, width, width))[0], draw_normal(1, ROW_COUNT, width)
    step_count = min(MAX_STEP_COUNT, MULTIPLY_COUNT // (ROW_COUNT * width**2))
    executables = [
        regret.compile_program(partial(iterate_product, flow, product, step_count), args, regret.force_kernels())[0]
        for flow in (jax.lax, sf)
    ]
    flop_count = 2 * step_count * ROW_COUNT * width**2
    return [flop_count / seconds / 1e9 for seconds in regret.measure_interleaved(executables, args)]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Width | `x @ W`: XLA | kernel | `x @ W.T`: XLA | kernel |\n|---|---|---|---|---|")
    for width in WIDTHS:
        rates = [rate for product in (multiply, multiply_transposed) for rate in measure_gigaflops(product, width)]
        print(f"| {width} | {' | '.join(f'{rate:.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
