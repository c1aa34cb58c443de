"""The trace cache, and the cache keys of executables."""
