"""Methods that one model object has in place of those of its class."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from transformers import PreTrainedModel

from ..._scope.call import Refusals
from ..._scope.modules import REPLICATE
from ..._tensor.warnings import warn
from . import patches
from .context import current

# The model's attribute that lists them, since other libraries may wrap them in turn.
_ATTACHED = "torch_jagged_methods"


class Learned:
    """What earlier calls have shown. A model shares it with its replicas."""

    def __init__(self) -> None:
        self.routes: dict[Hashable, Any] = {}  # for each kind of call
        self.refusals: Refusals = {}
        self.warned: set[str] = set()


class Method:
    """It is an object, and no closure, so that it follows the model through copies and pickles."""

    name: ClassVar[str]

    def __init__(self, model: PreTrainedModel) -> None:
        self.__setstate__({"model": model, "previous": vars(model).get(self.name), "is_on": True})

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "previous": self.previous, "is_on": self.is_on}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: PreTrainedModel = state["model"]
        self.previous: Callable[..., Any] | None = state["previous"]  # as accelerate's hooks set
        self.is_on: bool = state["is_on"]
        self.learned = Learned()
        if self.is_on:
            patches.apply_for(self)

    @classmethod
    def of(cls, model: PreTrainedModel) -> Any:
        outermost = vars(model).get(cls.name)
        return outermost if type(outermost) is cls else vars(model).get(_ATTACHED, {}).get(cls.name)

    @classmethod
    def attach(cls, model: PreTrainedModel) -> None:
        if hasattr(model, cls.name) and cls.of(model) is None:
            vars(model)[cls.name] = method = cls(model)
            vars(model)[_ATTACHED] = vars(model).get(_ATTACHED, {}) | {cls.name: method}

    @classmethod
    def detach(cls, model: PreTrainedModel) -> None:
        method: Any = cls.of(model)
        attributes = vars(model)
        if method is None:
            return
        method.is_on = False
        patches.release(method)
        if attributes.get(cls.name) is method:
            previous = attributes.pop(cls.name).previous
            if previous is not None:
                attributes[cls.name] = previous
        if others := {k: v for k, v in attributes.pop(_ATTACHED, {}).items() if v is not method}:
            attributes[_ATTACHED] = others

    def for_model(self, model: PreTrainedModel) -> Any:
        """The same method for a replica. The two share what they learn."""
        if model is self.model:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), model=model)
        return twin

    def for_twin(self, twin_of: Callable[[Any], Any]) -> Any:
        """The same method for a copy of the model, given what finds the copy of each object."""
        method = self.for_model(twin_of(self.model))
        if method is not self:
            method.previous = twin_of(self.previous)
        return method

    def warn(self, shortfall: str, cause: str) -> None:
        subject = type(self.model).__name__ + ("" if self.name == "forward" else f".{self.name}")
        message = f"adapt: {subject} {shortfall}, because {cause}"
        if message not in self.learned.warned and not current.is_trial:
            warn(message)
            self.learned.warned.add(message)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        """Calls what the model had before."""
        # After a graph break, Dynamo would look a bound method up again, and find this object.
        if self.previous is None:
            return getattr(type(self.model), self.name)(self.model, *args, **kwargs)
        return self.previous(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:  # Trainer and generate read the signature
        return self.previous or getattr(type(self.model), self.name).__get__(self.model)

    @property
    def __code__(self) -> Any:  # torch.export reads its place in the source
        return getattr(type(self.model), self.name).__code__

    @property
    def __func__(self) -> Any:  # accelerate wraps this for mixed precision
        def function(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
            return self.for_model(model)(*args, **kwargs)

        original = getattr(type(self.model), self.name)
        functools.update_wrapper(function, original, updated=())
        # accelerate undoes its wrapping by following `__wrapped__`, which should end here.
        del vars(function)["__wrapped__"]
        vars(function)["__signature__"] = inspect.signature(original)
        return function


class PaddingWarning(Method):
    """It looks for a pad token at a row's ends, and so would split a batch that has no padding."""

    name = "warn_if_padding_and_no_attention_mask"

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        return None if input_ids.is_nested else self.own(input_ids, *args, **kwargs)


class Replicate(Method):
    """DataParallel copies a module's attributes, which would still call the original."""

    name = REPLICATE

    def __call__(self) -> Any:
        replica = self.own()
        for name, value in vars(self.model).items():
            if isinstance(value, Method):
                vars(replica)[name] = value.for_model(replica)
        return replica
