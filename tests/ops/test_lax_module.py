"""`from stagedflow import lax` is a drop-in replacement for `jax.lax`."""

import jax
import pytest

import stagedflow as sf
from stagedflow import lax


def test_every_name_is_overridden_or_forwarded():
    names = [name for name in dir(jax.lax) if not name.startswith("_")]
    assert {"scan", "linalg", "add"} <= set(names) <= set(dir(lax))
    overridden = set(sf.__all__) - {"stage"}  # `lax.stage` is another function
    assert all(getattr(lax, name) is getattr(sf if name in overridden else jax.lax, name) for name in names)
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = lax.no_such_name
