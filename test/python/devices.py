"""The emulated device of test/emulator, and what it has in common with a GPU."""

import contextlib
import types
import warnings
from pathlib import Path

import torch

import torch_jagged  # noqa: F401  (the emulator links to it)

LIBRARY = Path(__file__).parents[2] / "build/cmake/test/emulator/libemulated_device.so"


def register_emulated():
    torch.ops.load_library(LIBRARY)
    torch.utils.rename_privateuse1_backend("emulated")
    module = types.ModuleType("emulated")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
    )
    torch._register_device_module("emulated", module)


@contextlib.contextmanager
def counting_waits(device):
    """Yields a function that says how often the host has waited for the device since."""
    if device.type == "emulated":
        before = torch.ops.emulator.waits()
        yield lambda: torch.ops.emulator.waits() - before
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(w.message) for w in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
