"""Hugging Face models on real tokens only. Needs the `huggingface` extra.

model = torch_jagged.huggingface.adapt(model)
"""

from .integrations.huggingface import adapt, restore

__all__ = ["adapt", "restore"]
