"""Patches for the knobs of `tuning.py`."""

from unittest import mock


def patch_result(owner, name, transform):
    """Return a patch that applies `transform` to the result of the function `owner.name`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: transform(original(*args)))
