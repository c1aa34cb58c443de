"""The target description and the runtime for NVIDIA GPUs."""
