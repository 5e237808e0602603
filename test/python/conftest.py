import contextlib
import os

import devices
import hypothesis
import pytest
import torch

import torch_jagged

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.differing_executors],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "emulated"),
        help="run only the tests marked `devices`, on this one; else on the CPU and any GPU",
    )


def pytest_configure(config):
    if config.getoption("device") == "emulated":
        devices.register_emulated()
    if config.getoption("device") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))
    torch.backends.cudnn.allow_tf32 = False  # the tolerances are those of float32


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("devices"):
        chosen = metafunc.config.getoption("device")
        names = [chosen] if chosen else ["cpu", *["cuda"] * torch.cuda.is_available()]
        wanted = [name for name in names if name != "cpu" or marker.kwargs.get("cpu", True)]
        metafunc.parametrize("device", wanted, indirect=True)


def pytest_collection_modifyitems(config, items):
    """A GPU's time may run out. So what the emulator cannot show comes first, then one case of
    each test or op, and then the rest."""
    if not config.getoption("device"):
        return
    seen = set()

    def urgency(item):
        if item.path.stem in ("test_streams", "test_routes"):
            return 0
        kind = item.path, item.originalname, item.callspec.params.get("name")
        is_first = kind not in seen
        seen.add(kind)
        return (1 if item.path.stem == "test_device_kernels" else 2) if is_first else 3

    items[:] = sorted((item for item in items if item.get_closest_marker("devices")), key=urgency)


class FailuresAtOnce:
    """Writes each failure when it happens, in case the run is cut off."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


@pytest.fixture(autouse=True)
def device(request):
    """It is torch's default device during the test, so the oracle runs there too."""
    device = torch.device(getattr(request, "param", "cpu"))
    with contextlib.nullcontext() if device.type == "cpu" else device:
        yield device
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # every later test would fail too, so xdist must start afresh
            print(error, flush=True)
            os._exit(1)


@pytest.fixture(autouse=True)
def backend():
    torch.manual_seed(0)
    torch_jagged.enable()
    yield
    torch_jagged.disable()


@pytest.fixture(params=["kernels", "composites"])
def route(request, device):
    """Runs a test on the kernels, and on the ATen ops that serve devices without any."""
    if request.param == "kernels":
        yield request.param
        return
    if device.type != "emulated":
        pytest.skip("only the emulated device can give up its kernels")
    torch.ops.emulator.set_kernels_enabled(False)
    yield request.param
    torch.ops.emulator.set_kernels_enabled(True)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
