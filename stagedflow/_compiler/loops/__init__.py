"""The loop IR, which has scalars and SIMD vectors as values, with its builder and analyses."""
