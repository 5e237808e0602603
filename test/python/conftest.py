import hypothesis
import pytest
import torch

import torch_jagged

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def backend():
    torch.manual_seed(0)
    torch_jagged.enable()
    yield
    torch_jagged.disable()


@pytest.fixture(params=["kernels", "composites"])
def route(request):
    """Runs a test on the CPU kernels, and on the ATen ops that serve other devices."""
    torch_jagged._C.set_kernels_enabled(request.param == "kernels")
    yield request.param
    torch_jagged._C.set_kernels_enabled(True)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
