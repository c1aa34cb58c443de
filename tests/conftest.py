"""Tests run as most users do, on one CPU device. Those marked `devices` run in a second process, which has four."""

import gc
import os

import jax
import pytest

import stagedflow as sf
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow.testing import ConformanceTest
from tests import sampling
from tests.kernels import gpu_form

CHECKED_DIRECTORIES = {"differential", "extend", "passes", "staging"}


def pytest_addoption(parser):
    parser.addoption("--devices", action="store_true", help="run only the tests that need several devices, on four")
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of every test, with all of XLA's optimizations"
    )
    parser.addoption("--gpu", action="store_true", help="run on the GPU, except for the tests marked `cpu`")
    parser.addoption("--gpu-form", choices=gpu_form.FORMS, help="the GPU form for the kernels of tests/kernels")


def pytest_configure(config):
    gc.set_threshold(100_000)  # tracing allocates so much that the default spends a tenth of the time collecting
    config.addinivalue_line("markers", "devices: needs several devices, and runs only with --devices")
    config.addinivalue_line("markers", "without_kernels: tests a pass or strategy that a kernel would pre-empt")
    config.addinivalue_line("markers", "any_jax: slow, so CI runs it only on the oldest and newest JAX")
    config.addinivalue_line("markers", "cpu: tests CPU-specific behavior, so --gpu deselects it")
    if config.getoption("gpu"):
        # The workers share one GPU, whose dots would otherwise have lower precision than the references.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax.config.update("jax_default_matmul_precision", "highest")
    # The conformance tests run on any accelerator that is present, whichever platform is the default.
    jax.config.update("jax_platform_name", "gpu" if config.getoption("gpu") else "cpu")
    if config.getoption("devices"):
        jax.config.update("jax_num_cpu_devices", 4)


def pytest_collection_modifyitems(config, items):
    omitted = (
        set() if config.getoption("exhaustive") or "::" in "".join(config.args) else sampling.find_omitted_items(items)
    )

    def is_selected(item):
        if item in omitted or (config.getoption("gpu") and item.get_closest_marker("cpu")):
            return False
        supports_any_device_count = (
            item.cls is not None and issubclass(item.cls, ConformanceTest) and "shard" in item.name
        )
        return supports_any_device_count or bool(item.get_closest_marker("devices")) == config.getoption("devices")

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def enable_jaxpr_checks(request):
    """Enable JAX's slow jaxpr checks only in the tests of code that constructs jaxprs."""
    with jax.enable_checks(request.path.parent.name in CHECKED_DIRECTORIES):
        yield


@pytest.fixture(autouse=True)
def apply_without_kernels_marker(request):
    with sf.disable_passes(*["kernels"] * bool(request.node.get_closest_marker("without_kernels"))):
        yield


@pytest.fixture
def installed():
    sf.install()
    yield
    sf.uninstall()


@pytest.fixture(autouse=True, scope="module")
def skip_llvm_optimizations(request):
    """They take a fifth of the time. The tests of kernels keep them, since they compare XLA's rounding."""
    is_skipped = not (request.config.getoption("exhaustive") or request.path.parent.name in ("kernels", "fuzz"))
    jax.config.update("jax_disable_most_optimizations", is_skipped and not request.config.getoption("gpu"))


@pytest.fixture(autouse=True)
def force_kernels_in_kernel_tests(request, monkeypatch):
    """Their programs are too small to gain from a kernel. tests/compiler has the tests of selection."""
    if request.path.parent.name == "kernels" or request.node.get_closest_marker("devices"):
        monkeypatch.setattr(CpuBackend, "min_speedup", 0)
