"""Acts on a module once someone imports it, so that we need not pay for the import ourselves."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """While it is in `sys.meta_path`, it waits for one import and then leaves."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action

    def start(self) -> None:
        if self.name not in sys.modules and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        self.stop()
        spec: Any = importlib.util.find_spec(name)
        self.start()  # The caller may only be asking whether the module exists.
        load = spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            del spec.loader.exec_module
            load(module)
            self.stop()
            self.action()

        spec.loader.exec_module = load_and_act
        found: ModuleSpec = spec
        return found
