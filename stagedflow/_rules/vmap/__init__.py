"""Batching rules and strategies for `cond` and `while` equations whose predicate is batched."""
