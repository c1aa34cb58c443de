"""A region's metadata about its loop. Every transformation preserves it."""

from typing import NamedTuple

from stagedflow._ir.gradient_pair import GradientPair


class Options(NamedTuple):
    max_steps: int | None = None
    checkpoints: int | None = None
    # The loop takes exactly `max_steps` steps.
    is_counted: bool = False
    # False inside another loop, which would stack the checkpoints of all its steps.
    saves_forward: bool = True
    # The region is the forward or the backward pass of a gradient that rematerializes steps.
    pair: GradientPair | None = None
    # The label of a progress bar.
    progress: str | None = None
    # The steps of a while loop for each iteration.
    unroll: int = 1
    # The region is one step of a scan, and no equation may be hoisted out of it.
    is_whole_step: bool = False
    # The region is being differentiated as one element of a batch of this size, which its operands do not show.
    batch_size: int = 1

    @property
    def affects_lowering(self) -> bool:
        return self.progress is not None or self.unroll > 1 or self.pair is not None


DEFAULTS = Options()
