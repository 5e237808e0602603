"""Moves the activation and the residual that follow a frozen layer into its product."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .._scope.modules import children_of, forward_hook_count
from .layers import FrozenForward, frozen_forward, is_taken
from .tracing import graph_of

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_SUMS = (("call_function", operator.add), ("call_function", torch.add), ("call_method", "add"))


class _Product(nn.Module):
    def __init__(self, layer: FrozenForward, activation: str) -> None:
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x: Tensor, residual: Any = None) -> Any:
        if residual is None or isinstance(residual, Tensor):
            return self.layer.fused(x, self.activation, residual)
        return self.layer.fused(x, self.activation, None) + residual


def _activation(root: nn.Module, node: fx.Node) -> str | None:
    """Known by its values, since every library has its own classes for the same few functions."""
    if len(node.all_input_nodes) != 1 or node.args[:1] != tuple(node.all_input_nodes):
        return None
    function: Any = node.target
    if node.op == "call_module":
        module = root.get_submodule(function)
        if module.state_dict() or list(module.children()):
            return None
        if not type(module).__module__.startswith("torch.") and graph_of(module) is None:
            return None  # It may do more than compute.
        function = module.forward
    elif node.op == "call_method":
        function = getattr(Tensor, function, None)
    size = torch.logspace(-3, 5, 96, dtype=torch.float64, device="cpu")
    x = torch.stack([size, -size]).view(2, 3, 32)
    try:
        with torch.random.fork_rng([]):
            y = function(x.clone(), *node.args[1:], **node.kwargs)
        matches = (
            name
            for name, known in _ACTIVATIONS.items()
            if y.shape == x.shape and torch.allclose(y, known(x), rtol=1e-8, atol=1e-8)
        )
        return next(matches, None)
    except Exception:
        return None


def _does_nothing(root: nn.Module, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(root.get_submodule(str(node.target))) in (nn.Dropout, nn.Identity)
    return node.target is F.dropout and node.kwargs.get("training") is False


def _fuse_after(root: nn.Module, first: fx.Node) -> tuple[list[fx.Node], str, Any]:
    """The nodes that one product can replace, its activation and its residual."""
    chain, activation = [first], "none"
    while list(chain[-1].users) == [node := chain[-1].next] and node.op != "output":
        is_sum = (node.op, node.target) in _SUMS and not node.kwargs
        if is_sum and len(node.all_input_nodes) == len(node.args) == 2:
            (residual,) = (other for other in node.all_input_nodes if other is not chain[-1])
            return [*chain, node], activation, residual
        if not _does_nothing(root, node):
            if activation != "none" or (found := _activation(root, node)) is None:
                break
            activation = found
        chain.append(node)
    return chain, activation, None


class _Graph:
    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        self.bypassed: list[nn.Module] = []
        self.arguments = sum(node.op == "placeholder" for node in graph.nodes)
        self.code = fx.GraphModule(module, graph)
        for first in [node for node in graph.nodes if node.op == "call_module"]:
            layer = frozen_forward(module.get_submodule(str(first.target)))
            if layer is None or len(first.args) != 1 or first.kwargs:
                continue
            chain, activation, residual = _fuse_after(module, first)
            if activation == "none" and residual is None:
                continue
            self.bypassed += [
                module.get_submodule(str(node.target)) for node in chain if node.op == "call_module"
            ]
            name = f"fused_{first.name}"
            self.code.add_submodule(name, _Product(layer, activation))
            with graph.inserting_before(first):
                chain[-1].replace_all_uses_with(graph.call_module(name, (*first.args, residual)))
            for node in reversed(chain):
                graph.erase_node(node)
        self.code.recompile()
        # The graph holds the attributes and the children that these modules have now.
        tables = [children_of(module), *(vars(each) for each in (module, *self.bypassed))]
        self._tables = [(table, list(table.values())) for table in tables]

    def is_current(self) -> bool:
        return all(
            len(table) == len(values) and all(map(operator.is_, table.values(), values))
            for table, values in self._tables
        )


class FusedForward:
    """It runs the module's own code whenever the graph may not do the same."""

    _retraces = 3  # The limit is for a module that changes in every call.

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (FusedForward,), {"module": self.module}

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:  # torch.export reads its place in the source
        return type(self.module).forward.__code__

    @functools.cached_property
    def graph(self) -> _Graph | None:
        return self._trace()

    def _trace(self) -> _Graph | None:
        traced = graph_of(self.module)
        graph = None if traced is None else _Graph(self.module, traced)
        return graph if graph and graph.bypassed else None

    def _fits(self, args: tuple[Any, ...]) -> bool:
        graph = self.graph
        if graph is not None and not graph.is_current():
            self._retraces -= 1
            graph = vars(self)["graph"] = self._trace() if self._retraces >= 0 else None
        return (
            graph is not None
            and len(args) == graph.arguments
            and all(map(is_taken, args))
            and not any(inner.training or forward_hook_count(inner) for inner in graph.bypassed)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or self.module.training or torch.compiler.is_compiling() or not self._fits(args):
            return type(self.module).forward(self.module, *args, **kwargs)
        assert self.graph is not None
        return self.graph.code.forward(*args)


def fuse(module: nn.Module) -> None:
    attributes = vars(module)
    if "forward" not in attributes and any(map(frozen_forward, module.children())):
        attributes["forward"] = forward = FusedForward(module)
        if forward.graph is None:
            del attributes["forward"]
