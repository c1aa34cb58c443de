"""Tracing of functions on flat lists, without caching or checks."""

from stagedflow._compat.jaxprs import trace_closed, trace_flat

__all__ = ["trace_closed", "trace_flat"]
