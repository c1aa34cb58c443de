"""Tracing functions to jaxprs: joining branches, type checks and their messages."""
