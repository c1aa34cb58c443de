"""The settings and scopes that a trace depends on, and the caches that JAX keys by them."""

import functools
import operator
import re
import sys
from collections.abc import Hashable

import jax
from jax._src.config import config_states, trace_context_names
from jax._src.config import trace_context as get_jax_trace_context
from jax._src.core import trace_state_clean
from jax._src.util import weakref_lru_cache
from jax.extend import backend, source_info_util

from stagedflow._compat.version import JAX, make_incompatibility_error

JitFunction = type(jax.jit(abs))
NameScope = source_info_util.extend_name_stack

is_eager = trace_state_clean
register_cache = backend.register_backend_cache
weak_cache = weakref_lru_cache
# For a result that depends on no JAX setting.
context_free_weak_cache = functools.partial(weakref_lru_cache, trace_context_in_key=False)


def is_in_pallas_kernel() -> bool:
    """Pallas has its own compilers, which support only lax's primitives."""
    if (pallas := sys.modules.get("jax._src.pallas.core")) is None:
        return False
    try:
        return (pallas._grid_context.value if JAX >= (0, 12) else pallas._pallas_tracing_env.grid_context) is not None
    except AttributeError as error:  # Pallas is imported after stagedflow, so our own import cannot check this
        raise make_incompatibility_error(error) from error


# Settings about logging, compiling, storage and transport. They change no jaxpr.
_NON_TRACING_SETTING_PATTERN = re.compile(
    "cache|log|dump|traceback|guard|export|serializ|pgle|mtls|share_binary|cross_host|timeout|platform|client|devices"
    "|effort|_level|captured_constants|collectives_impl|distributed|url|proxy|recover|preempt|magma|shard_args|compiler"
)
# JAX leaves some settings out of its own cache keys though tracing reads them, such as the default generator.
_EXTRA_TRACING_SETTINGS = [
    state
    for name, state in config_states.items()
    if name not in trace_context_names() and not _NON_TRACING_SETTING_PATTERN.search(name)
]
_get_value = operator.attrgetter("value")


def get_trace_context() -> Hashable:
    """Return every setting and scope that a trace may depend on."""
    return get_jax_trace_context(), is_in_pallas_kernel(), *map(_get_value, _EXTRA_TRACING_SETTINGS)


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit


def cpu_flushes_subnormals() -> bool:
    """The value of `jax_cpu_flush_subnormals`. A JAX without that setting always flushes."""
    return getattr(jax.config, "jax_cpu_flush_subnormals", True)
