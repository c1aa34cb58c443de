"""The two reasons for which a loop stays with XLA. `explain` shows the message."""


class NoKernelError(Exception):
    pass


class UnsupportedError(NoKernelError):
    """No correct kernel can be generated, or it would exceed a resource limit."""


class UnprofitableError(NoKernelError):
    """A kernel is legal, but XLA's loop is estimated to be at least as fast."""


class SlowKernelError(UnprofitableError):
    """Its code was generated, and is estimated to be too slow."""
