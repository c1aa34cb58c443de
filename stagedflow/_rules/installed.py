"""The rules that lax's own primitives have after `install()`. Each wraps its equation in a region."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import cast

import jax
from jax import Array
from jax.extend.core.primitives import jit_p

from stagedflow._compat import jaxprs, primitives, proxies, tables, transforms
from stagedflow._compat.avals import get_varying_axes, typeof
from stagedflow._compat.custom_vjp import intercept_custom_vjp
from stagedflow._compat.jaxprs import Jaxpr, Primitive
from stagedflow._compat.lowering import Target, create_target_lowering, enter_custom_lowering, is_in_custom_lowering
from stagedflow._compat.parameters import find_unknown_parameters
from stagedflow._compat.residual_layouts import track_residual_layouts
from stagedflow._compat.runtime import is_jit_disabled, weak_cache
from stagedflow._compat.tables import Rule
from stagedflow._compat.tracebacks import is_threefry_body
from stagedflow._compat.transforms import AxisData, Batched, Dims
from stagedflow._ir import equinox, walk
from stagedflow._ir.divergence import fix_varying_axes
from stagedflow._ir.executables import run_control_flow
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import is_plain_mode, region_p
from stagedflow._ir.views import Cond, Scan, While
from stagedflow._passes.pipeline import run_optimized
from stagedflow._rules.grad import equinox_pairs, while_gradients

# This is part of the key of each of JAX's caches, and so of ours.
is_installed = jax.make_user_context(False)

_LAX_SCAN_PROXY = proxies.create_lax_proxy(Scan.primitive)


@weak_cache
def _insert_lax_scan_proxies(jaxpr: Jaxpr) -> Jaxpr:
    return walk.insert_proxies(jaxpr, DEFAULTS, _LAX_SCAN_PROXY)


def delegate_scans_to_lax(rule: Rule) -> Rule:
    """Wrap a region's `rule` so that its own scans get lax's rules, which do not wrap them in a region again."""

    def call_default(default: Rule, *args: object, call_jaxpr: Jaxpr, **params: object) -> object:
        return default(
            *args, call_jaxpr=_insert_lax_scan_proxies(call_jaxpr) if is_installed.value else call_jaxpr, **params
        )

    return lambda default, *args, **params: rule(functools.partial(call_default, default), *args, **params)


def is_enabled() -> bool:
    return is_installed.value and not is_plain_mode()


def _is_equinox_loop(function: object) -> bool:
    return is_enabled() and equinox.is_checkpointed_loop(function) and not is_jit_disabled()


def _batch_in_region(
    primitive: Primitive, lax_rule: Rule, axis: AxisData, args: Sequence[Array], dims: Dims, **params: object
) -> Batched:
    needs_region = dims[0] is not None if primitive is Cond.primitive else any(dim is not None for dim in dims)
    if not is_enabled() or not needs_region or find_unknown_parameters(primitive, params):
        return lax_rule(axis, args, dims, **params)
    avals = [transforms.get_element_aval(axis, typeof(x), dim) for x, dim in zip(args, dims, strict=True)]
    body = jaxprs.trace_primitive(primitive, avals, **params)
    return tables.TABLES["vmap"][region_p](axis, args, dims, call_jaxpr=body)


def _linearize_in_region(
    primitive: Primitive, lax_rule: Rule, is_vjp: bool, perturbed: Sequence[bool], *args: Array, **params: object
) -> object:
    is_loop = is_vjp and primitive is not Cond.primitive
    needs_region = is_loop or any(get_varying_axes(typeof(x)) for x in args)
    if not is_enabled() or not needs_region or find_unknown_parameters(primitive, params):
        return lax_rule(is_vjp, perturbed, *args, **params)
    original = jaxprs.trace_primitive(primitive, list(map(typeof, args)), **params)
    body = fix_varying_axes(original)
    if not is_loop and body is original:
        return lax_rule(is_vjp, perturbed, *args, **params)
    return tables.TABLES["linearize"][region_p](is_vjp, perturbed, *args, call_jaxpr=body)


def _linearize_jit(lax_rule: Rule, *args: object, jaxpr: Jaxpr, **params: object) -> object:
    """The types in a `shard_map` that is already staged can only be corrected all at once."""
    has_shard_map = is_enabled() and any(primitives.get_jax_name(eqn.primitive) == "shard_map" for eqn in jaxpr.eqns)
    return lax_rule(*args, jaxpr=fix_varying_axes(jaxpr) if has_shard_map else jaxpr, **params)


def _transpose_while(lax_rule: Rule, cotangents: Sequence[Array], *args: Array, **params: Jaxpr) -> object:
    if not is_enabled() or params["cond_jaxpr"].out_avals[0].shape or find_unknown_parameters(While.primitive, params):
        return lax_rule(cotangents, *args, **params)
    return while_gradients.transpose_loop(cotangents, args, {**params, "options": DEFAULTS})


def _run_optimized_eqn(primitive: Primitive, target: Target, *args: Array, **params: object) -> list[Array]:
    return run_optimized(target, *args, call_jaxpr=jaxprs.trace_primitive(primitive, list(map(typeof, args)), **params))


def _lower_optimized(primitive: Primitive, lax_rule: Rule, *args: object, **params: object) -> object:
    if is_in_custom_lowering() or not is_enabled():
        return lax_rule(*args, **params)
    # JAX lowers Threefry's rounds to a scan, which is not the user's and gains nothing.
    if primitive is Scan.primitive and is_threefry_body(cast(Jaxpr, params["jaxpr"])):
        with enter_custom_lowering():
            return lax_rule(*args, **params)
    return create_target_lowering(functools.partial(_run_optimized_eqn, primitive))(*args, **params)


def _run_eagerly(primitive: Primitive, lax_rule: Rule, *args: Array, **params: object) -> object:
    """lax compiles each new jaxpr, whereas a runner shares one executable among all that have the same structure."""
    if not is_enabled() or is_jit_disabled() or find_unknown_parameters(primitive, params):
        return lax_rule(*args, **params)
    return run_control_flow(primitive, *args, **params)


_LOOP_PRIMITIVES = Scan.primitive, While.primitive
RULES: dict[tuple[tables.Table, Primitive], tables.Rule] = {
    **{
        ("vmap", primitive): functools.partial(_batch_in_region, primitive)
        for primitive in (*_LOOP_PRIMITIVES, Cond.primitive)
    },
    **{
        ("linearize", primitive): functools.partial(_linearize_in_region, primitive)
        for primitive in (*_LOOP_PRIMITIVES, Cond.primitive)
    },
    **{("lowering", primitive): functools.partial(_lower_optimized, primitive) for primitive in _LOOP_PRIMITIVES},
    **{
        ("impl", primitive): functools.partial(_run_eagerly, primitive)
        for primitive in (*_LOOP_PRIMITIVES, Cond.primitive)
    },
    ("linearize", jit_p): _linearize_jit,
    ("plain_transpose", While.primitive): _transpose_while,
}

_lock = threading.Lock()
_reference_count = 0
_restore_callbacks = contextlib.ExitStack()


@contextlib.contextmanager
def register_rules() -> Iterator[None]:
    """Keep our rules in JAX's tables while any thread is in this context. They apply only where `is_installed`."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _restore_callbacks.callback(tables.replace_rules(RULES))
            track_residual_layouts()
            _restore_callbacks.callback(intercept_custom_vjp(_is_equinox_loop, equinox_pairs.bind_with_pair))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _restore_callbacks.close()


@contextlib.contextmanager
def enable_temporarily() -> Iterator[None]:
    """Act as after `install()` for what this thread traces and lowers in this context."""
    with register_rules(), is_installed(True):
        yield
