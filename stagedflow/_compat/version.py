"""The installed JAX version, and the errors for an unsupported one."""

import contextlib
from collections.abc import Iterator

import jax

JAX = tuple(jax.__version_info__[:3])
MIN_VERSION, MAX_VERSION = (0, 10, 2), (0, 12, 2)
# The first two lack private functions. In 0.12.1, scan's gradient and XLA's numerics are not yet what this package
# assumes for 0.12. `pyproject.toml` excludes the same releases.
EXCLUDED_VERSIONS = ((0, 11, 0), (0, 12, 0), (0, 12, 1))

# From here on a Cholesky factorization on the CPU fails at a pivot that is NaN. Earlier it continued.
CHOLESKY_FAILS_ON_NAN = JAX >= (0, 12)
# From here on XLA:CPU compiles a loop of any size as one function, unless it calls a library.
COMPILES_LARGE_LOOPS = JAX >= (0, 12)


def is_tested() -> bool:
    return JAX <= MAX_VERSION


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _describe_supported_versions() -> str:
    excluded = ", ".join(map(_format_version, EXCLUDED_VERSIONS))
    return (
        f"stagedflow supports JAX {_format_version(MIN_VERSION)} to {_format_version(MAX_VERSION)}, except {excluded}"
    )


def make_incompatibility_error(cause: Exception) -> ImportError:
    return ImportError(
        f"{_describe_supported_versions()}. JAX {jax.__version__} lacks something that it uses ({cause}). "
        f"Upgrade stagedflow, or run `pip install jax=={_format_version(MAX_VERSION)}`."
    )


@contextlib.contextmanager
def check_jax_compatibility() -> Iterator[None]:
    """Reject an unsupported JAX. On an untested one, report a failed import in this context as an incompatibility."""
    if JAX < MIN_VERSION or JAX in EXCLUDED_VERSIONS:
        raise ImportError(f"{_describe_supported_versions()}, but {jax.__version__} is installed. Upgrade JAX.")
    try:
        yield
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        if is_tested():
            raise
        raise make_incompatibility_error(error) from error
