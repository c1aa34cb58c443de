"""The target description and the runtime for CPUs."""
