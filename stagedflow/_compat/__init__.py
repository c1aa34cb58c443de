"""Every import from `jax._src`, and every difference between the JAX versions we support."""
