"""Elementary functions and small factorizations in JAX, which are compiled as part of the kernel that calls them."""
