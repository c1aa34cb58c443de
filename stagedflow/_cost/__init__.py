"""One cost model for each target, in seconds. An estimate may select a strategy, and must never change a result."""
