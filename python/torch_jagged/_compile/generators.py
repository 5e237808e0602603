"""The random generators that must be put back before code runs a second time."""

import torch


def default_generators() -> list[torch.Generator]:
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]
