"""Which sites the selectors of `force_kernels` and `forbid_kernels` match, and what that means for a gradient."""

import os
import warnings
from collections.abc import Sequence

from stagedflow._ir import sites
from stagedflow._ir.gradient_pair import GradientPair
from stagedflow._ir.sites import Override, Site

# A program that is already compiled is not matched again, so matches outlive the context of their override.
matched_overrides: set[Override] = set()


def _is_match(selector: str, site: Site) -> bool:
    position, suffix = site.position, "/" + selector.replace(os.sep, "/").removeprefix("./").lstrip("/")
    lines = (f"/{line.replace(os.sep, '/')}" for line in (position.line, position.library_line))
    return any(line.endswith(suffix) for line in lines) or f"/{selector}/" in f"/{'/'.join(position.scopes)}/"


def find_override(site: Site) -> Override | None:
    """The innermost context takes precedence."""
    matches = [override for override in sites.overrides.value if _is_match(override.selector, site)]
    matched_overrides.update(matches)
    return matches[-1] if matches else None


def apply_to_pairs(site: Site, pairs: Sequence[GradientPair]) -> None:
    """If `site` is forbidden, leave both passes of each of the `pairs` around it to XLA.

    Forcing needs no such step, because a pair's verdict does not depend on an estimate of its speed.
    """
    if not site.is_forbidden:
        return
    if all(pair.can_refuse_kernels() for pair in pairs):
        for pair in pairs:
            pair.refuse_kernels(site.describe_prohibition())
        return
    site.override = None
    warnings.warn(
        f"forbid_kernels: ignored for the {site.description} at {site.position.line}, because both passes of a "
        "gradient must round alike, and the other may already be a kernel. Differentiate and compile the loop inside "
        "the same context.",
        stacklevel=1,
    )
