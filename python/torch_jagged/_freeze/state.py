"""A twin of a model with fake tensors, and a watch on everything that the twin was made from.

The capture runs on the twin, so other threads see nothing of it. A plan holds for as long as every
attribute of every object in the model is the same object as before.
"""

import functools
from collections import OrderedDict
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .. import _C
from .._compile.recording import Recorder, Unrecordable
from .._scope.modules import AROUND_EVERY_FORWARD, AROUND_FORWARD, OTHER_HOOKS
from .._tensor.records import is_plain
from .code import Code, is_fixed, package_of

_MOST_ITEMS = 2**18  # which each call compares


class Twin:
    def __init__(self, recorder: Recorder, watch: _C.Watch) -> None:
        self.recorder, self.watch, self.code = recorder, watch, Code(watch)
        self.own = _C.Watch()  # on the twin, to see whether a call changes it
        self.originals: dict[int, Any] = {}
        self._twins: dict[int, Any] = {}
        self._root: nn.Module | None = None
        self._items = 0

    def of_model(self, model: nn.Module) -> Any:
        for hooks in AROUND_EVERY_FORWARD:
            self.watch.add_table(hooks)
            if hooks:
                raise Unrecordable("all modules have a hook")
        self._root = model
        twin = self.of(model)
        self.code.finish()
        return twin

    def dissolve(self) -> None:
        """Frees the twin now, which its cycles would leave to the collector."""
        for twin in self._twins.values():
            if isinstance(twin, nn.Module):
                vars(twin).clear()

    def of(self, value: Any) -> Any:
        if is_fixed(value):
            return value
        if id(value) not in self._twins:
            self._note(value, self._new(value))
        return self._twins[id(value)]

    def _note(self, value: Any, twin: Any) -> Any:
        self._twins[id(value)] = twin
        if twin is not None:
            self.originals[id(twin)] = value
        return twin

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            fake = self.recorder.constant(value).requires_grad_(value.requires_grad)
            self.watch.add_tensor(value, False)
            self._fill(vars(fake), vars(value), is_watched=False)
            return fake
        if kind in (dict, OrderedDict, list, set):
            return self._fill(self._note(value, kind()), value)
        if issubclass(kind, tuple | frozenset) and not hasattr(value, "__dict__"):
            return getattr(kind, "_make", kind)(map(self.of, value))
        if kind is FunctionType or isinstance(value, type):
            self.code.add(value)
            return value
        if kind is MethodType:
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if kind is functools.partial:
            return kind(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if package_of(kind) == "torch_jagged" and hasattr(kind, "for_twin"):
            return value.for_twin(self.of)
        has_slots = any(vars(cls).get("__slots__") for cls in kind.__mro__)
        if not is_plain(kind) or has_slots or package_of(kind) == "torch_jagged":
            raise Unrecordable(f"it holds a {kind.__name__}")
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        twin = self._note(value, kind() if kind is SimpleNamespace else object.__new__(kind))
        self.watch.add_attribute(value, "__class__")
        self.code.add_class(kind)
        if not isinstance(value, nn.Module):
            self._fill(getattr(twin, "__dict__", {}), attributes)
            return twin
        self.watch.add_table(attributes)
        around = {name: attributes[name] for name in AROUND_FORWARD if name in attributes}
        for table in around.values() if value is not self._root else ():
            if isinstance(table, dict):
                self.watch.add_table(table)
            if table:
                raise Unrecordable(f"its {kind.__name__} has a hook, or is compiled")
        if value is self._root and value.training:
            raise Unrecordable("it is in training mode")
        rest = {k: x for k, x in attributes.items() if k not in around and k not in OTHER_HOOKS}
        vars(twin).update({name: self.of(x) for name, x in rest.items()})
        vars(twin).update({name: OrderedDict() for name in (*OTHER_HOOKS, *AROUND_FORWARD[:2])})
        for table in (vars(twin), *(vars(twin)[name] for name in AROUND_FORWARD[:2])):
            self.own.add_table(table)
        return twin

    def _fill(self, twin: Any, table: Any, is_watched: bool = True) -> Any:
        self._items += len(table)
        if self._items > _MOST_ITEMS:
            raise Unrecordable(f"it holds more than {_MOST_ITEMS} objects")
        self.watch.add_table(table)
        if isinstance(table, dict):
            twin.update({self.of(key): self.of(item) for key, item in list(table.items())})
        else:
            (twin.extend if isinstance(twin, list) else twin.update)(map(self.of, list(table)))
        if is_watched:
            self.own.add_table(twin)
        return twin
