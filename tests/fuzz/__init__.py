"""Fuzzers for the kernel compiler. `python -m tests.fuzz [arithmetic] --help` says how to run each."""
