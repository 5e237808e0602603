"""Saved files name `torch_jagged._storage.rebuild`; docs/storage.md gives their format."""

from ._tensor.pickling import rebuild

__all__ = ["rebuild"]
