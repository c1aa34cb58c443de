"""Lowering rules that trace a function, and lowering a jaxpr to StableHLO outside any `jit`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import Array
from jax.interpreters import mlir

from stagedflow._compat.jaxprs import Jaxpr, Primitive
from stagedflow._compat.tables import Rule
from stagedflow._compat.version import JAX

# JAX knows no platform of this name, so it uses its platform-independent rules, and calls no CPU library.
_GENERIC_PLATFORM = "stagedflow"


class Gpu(NamedTuple):
    core_count: int
    # Such as 75, for 7.5.
    compute_capability: int
    shared_memory_bytes: int
    # It is not if a program is compiled ahead of time, for a described device.
    is_present: bool


class Target(NamedTuple):
    """What a program is lowered for. It is `partitioned` if XLA may still partition its arrays across devices."""

    platforms: tuple[str, ...]
    partitioned: bool
    exported: bool
    in_shard_map: bool = False
    gpu: Gpu | None = None

    @property
    def is_cpu(self) -> bool:
        return self.platforms == ("cpu",)

    @property
    def has_kernels(self) -> bool:
        return self.platforms in (("cpu",), ("cuda",)) and not self.exported

    @property
    def is_unpartitioned_cpu(self) -> bool:
        return self.is_cpu and not self.partitioned


def describe_gpus(devices: Sequence[jax.Device], is_present: bool) -> Gpu:
    """Return what all of `devices` have."""
    return Gpu(
        min(device.core_count for device in devices),
        min(round(10 * float(device.compute_capability)) for device in devices),
        min(device.shared_memory_per_block_optin for device in devices),
        is_present,
    )


def _get_target(ctx: mlir.LoweringRuleContext) -> Target:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = axes.num_devices > 1
    exported = module.lowering_parameters.for_export
    platforms, backend, gpu = tuple(ctx.platforms or module.platforms), module.backend, None
    if platforms == ("cuda",) and backend is not None and backend.platform in ("gpu", "cuda"):
        gpu = describe_gpus(backend.devices(), is_present=bool(backend.local_devices()))
    return Target(platforms, partitioned, exported, isinstance(axes, mlir.SPMDAxisContext), gpu)


_in_custom_lowering = contextvars.ContextVar("in_custom_lowering", default=False)
is_in_custom_lowering = _in_custom_lowering.get


@contextlib.contextmanager
def enter_custom_lowering() -> Iterator[None]:
    """The loops that are lowered inside this context are final, and get lax's own rules."""
    token = _in_custom_lowering.set(True)
    try:
        yield
    finally:
        _in_custom_lowering.reset(token)


def create_target_lowering(f: Callable[..., Sequence[Array]]) -> Rule:
    """Return a lowering rule that traces `f(target, *args, **params)`."""

    def lower_eqn(ctx: mlir.LoweringRuleContext, *args: object, **params: object) -> object:
        with enter_custom_lowering():
            return mlir.lower_fun(partial(f, _get_target(ctx), **params))(ctx, *args)

    return lower_eqn


def register_target_lowering(primitive: Primitive, f: Callable[..., Sequence[Array]]) -> None:
    mlir.register_lowering(primitive, create_target_lowering(f))


def create_lowering_rule(primitive: Primitive, f: Callable[..., object]) -> Rule:
    """Return a lowering rule that traces `f(*operands, **params)`."""
    return mlir.lower_fun(f, multiple_results=primitive.multiple_results)


def lower_to_stablehlo(jaxpr: Jaxpr, rules: Mapping[Primitive, Rule]) -> mlir.ir.Module:
    """`rules` replace JAX's. Every input is an argument of the module's `main`, used or not."""
    # JAX annotates the overrides as a tuple of exactly one entry.
    parameters = mlir.LoweringParameters(tuple(rules.items()), hoist_constants_as_args=False)  # type: ignore[arg-type]
    with jax.core.eval_context():
        return mlir.lower_jaxpr_to_module(
            "kernel",
            jaxpr,
            num_const_args=0,
            in_avals=jaxpr.in_avals,
            ordered_effects=[],
            platforms=(_GENERIC_PLATFORM,),
            backend=None,
            axis_context=mlir.ShardingContext(1),
            donated_args=[False] * len(jaxpr.in_avals),
            lowering_parameters=parameters,
            **({"out_avals": jaxpr.out_avals} if JAX >= (0, 11) else {}),
        ).module
