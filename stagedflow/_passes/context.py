"""The context in which a pass transforms a loop: the target, and the sites on which it reports."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

from stagedflow._compat.jaxprs import Eqn
from stagedflow._compat.lowering import Target
from stagedflow._compiler.backends import get_backend
from stagedflow._compiler.kernel import Backend
from stagedflow._cost.model import CostModel, get_cost_model
from stagedflow._ir import walk
from stagedflow._ir.sites import Site, get_site
from stagedflow._ir.views import Scan, While
from stagedflow._passes import log

Loop = Scan | While
T = TypeVar("T")
L = TypeVar("L", bound=Loop)

KERNELS = "kernels"
HAS_PROGRESS_BAR = "it has a progress bar"
UNSUPPORTED_TARGET = "there are kernels only for CPUs and NVIDIA GPUs, and not in an exported program"


@dataclasses.dataclass(frozen=True)
class PassContext:
    """`target` is None before autodiff, when the platform is not yet known."""

    target: Target | None = None
    # The loop, or the outermost loops of one kernel. There are none unless sites are being tracked.
    sites: tuple[Site, ...] = ()
    # The loop is in the forward or backward pass of a gradient pair.
    is_rematerialized: bool = False
    # The loop is in the program of one batch element of a kernel.
    is_batch_element: bool = False
    # The loops that are nearly all of a kernel that was too slow, with the reason. Child contexts share it.
    slow_loops: dict[Eqn, str] = dataclasses.field(default_factory=dict, compare=False)
    # Before autodiff, the `id` of each operand that is known not to be differentiated.
    unperturbed_ids: frozenset[int] = frozenset()

    def create_child(self) -> "PassContext":
        """Return the context of the nested loop or cond that is being evaluated. A helper has its parent's sites."""
        site = get_site()
        return self if site is None else dataclasses.replace(self, sites=(site,))

    @property
    def is_forced(self) -> bool:
        return any(site.is_forced for site in self.sites)

    def create_backend(self) -> Backend:
        assert self.target is not None
        backend = get_backend(self.target)
        if self.is_forced:
            backend.min_speedup = 0
        return backend

    @property
    def cost_model(self) -> CostModel:
        return get_cost_model(self.target)

    @property
    def is_cpu(self) -> bool:
        return self.target is not None and self.target.is_cpu

    @property
    def is_unpartitioned_cpu(self) -> bool:
        return self.target is not None and self.target.is_unpartitioned_cpu

    def is_pass_enabled(self, pass_name: str) -> bool:
        """Whether the pass is enabled. If not, the log records that."""
        if log.is_disabled(pass_name):
            self.report_missed(pass_name, log.DISABLED_REASON)
        return not log.is_disabled(pass_name)

    def allows_kernels(self, is_batched: bool = False) -> bool:
        if self.target is None or not self.is_pass_enabled(KERNELS):
            return False
        if forbidden := [site for site in self.sites if site.is_forbidden]:
            self.report_missed(KERNELS, forbidden[0].describe_prohibition())
        elif not self.target.has_kernels:
            self.report_missed(KERNELS, UNSUPPORTED_TARGET)
        elif self.target.partitioned and (not is_batched or self.target.in_shard_map):
            self.report_missed(KERNELS, "its arrays may be sharded across devices. Put it in a shard_map")
        else:
            return True
        return False

    def report_applied(self, pass_name: str, detail: str = "") -> None:
        log.add_entry(self.sites, pass_name, True, detail)

    def report_missed(self, pass_name: str, reason: str) -> T | None:
        """Always returns None, so that a pass can return the call's result."""
        log.add_entry(self.sites, pass_name, False, reason)
        return None


@dataclasses.dataclass(frozen=True)
class LoopPass(Generic[L]):
    """`name` is public: `disable_passes` takes it and `explain` prints it.

    `rewrite` evaluates whatever the new loop needs before it, and returns that loop, or None to leave it unchanged.
    """

    name: str
    rewrite: Callable[[L, PassContext], Loop | None]


def define_pass(name: str) -> Callable[[Callable[[L, PassContext], Loop | None]], LoopPass[L]]:
    return lambda rewrite: LoopPass(name, rewrite)


def get_memory_budget(loop: Loop, total_bytes: int) -> int:
    """Return the share of `total_bytes` for `loop`. Inner loops gain more, so they get larger shares."""
    return total_bytes // 4 ** walk.get_nesting_depth(loop.body, "scan", "while")
