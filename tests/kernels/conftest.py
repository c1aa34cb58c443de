import contextlib

import jax
import pytest

from tests.kernels import gpu_form, helpers


@pytest.fixture
def use_gpu_form(monkeypatch):
    """Make `in_kernel` use one of `gpu_form.FORMS`. Without a GPU, it is emulated on the CPU."""
    create_cpu_kernel, has_gpu = helpers.create_kernel, jax.default_backend() == "gpu"

    def use_form(form, is_reversed=False):
        def create_kernel(function, args, in_axes, width, is_batch_minor, processor):
            kernel, tree = create_cpu_kernel(function, args, in_axes, width, form == "threads", processor)
            return gpu_form.convert_kernel(kernel, form), tree

        monkeypatch.setattr(helpers, "create_kernel", create_kernel)
        if not has_gpu:
            stack.enter_context(gpu_form.emulate(warp_size=8, is_reversed=is_reversed))

    with contextlib.ExitStack() as stack:
        yield use_form


@pytest.fixture(autouse=True)
def apply_gpu_form_option(request, use_gpu_form):
    if form := request.config.getoption("--gpu-form"):
        use_gpu_form(form, is_reversed=len(request.node.name) % 2 == 1)


@pytest.fixture(autouse=True)
def verify_every_kernel():
    with helpers.use_test_settings():
        yield
