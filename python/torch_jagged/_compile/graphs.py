"""Reading and rewriting an fx graph of dense ops, each node of which has a fake value.

Private parts of torch, and why no supported way exists:
- `OpOverload._schema`: nothing public says what an op's arguments are, or which it writes to.
- `SymInt.node`, a storage's `_cdata`: only they tell two symbols, or two fake storages, apart.
- `_disable_current_modes`: nothing public runs a real op while tensors are faked.
"""

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

outside_modes = _disable_current_modes
_KNOWN_LIBRARIES = ("aten", "jagged", "prims")


def value_of(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, fx.Node) else x


def is_op(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.target, OpOverload)


def calls(node: Any, *names: str) -> bool:
    """Whether it is a node of one of these ops, in any overload."""
    return is_op(node) and name_of(node.target) in names and is_known(node)


def name_of(op: Any) -> str:
    """Our own ops have their namespace in front, since some share a name with ATen's."""
    return str(op._schema.name if op.namespace == "jagged" else op.overloadpacket.__name__)


def full_name_of(op: Any) -> tuple[str, str]:
    return op._schema.name, op._schema.overload_name


def is_known(node: Any) -> bool:
    """Another library's op may do more than its schema says."""
    return node.target.namespace in _KNOWN_LIBRARIES


def named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument, in the schema's order."""
    return {
        declared.name: args[i]
        if i < len(args)
        else kwargs.get(declared.name, declared.default_value)
        for i, declared in enumerate(op._schema.arguments)
    }


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return named(node.target, node.args, node.kwargs)


def _operands(node: Any, only_written: bool) -> list[fx.Node]:
    found: list[fx.Node] = []
    for declared, given in zip(
        node.target._schema.arguments, arguments_of(node).values(), strict=True
    ):
        if declared.alias_info and (declared.alias_info.is_write or not only_written):
            fx.map_arg(given, found.append)
    return found


def written_by(node: fx.Node) -> list[fx.Node]:
    return _operands(node, True) if is_op(node) else []


def has_effect(node: Any) -> bool:
    """Whether it must run even if nothing reads its result."""
    if not is_op(node):
        return node.op in ("placeholder", "output")
    return bool(
        not is_known(node)
        or not node.target._schema.returns
        or node.meta.get("binds")
        or written_by(node)
    )


def is_view(node: Any) -> bool:
    """Whether its result always shows its first argument's memory, whatever the strides."""
    return is_op(node) and bool(
        node.meta.get("is_view")
        or (
            node.target.is_view
            and isinstance(value_of(node), Tensor)
            and storage_of(value_of(node)) == storage_of(value_of(node.args[0]))
            and not calls(node, "as_strided")
        )
    )


def storage_of(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, SymInt) else size


def shape_of(x: Any) -> tuple[Any, ...]:
    return tuple(map(expression_of, value_of(x).shape))


def form_of(x: Any) -> Hashable:
    """Its dtype, its shape, and the strides that matter."""
    value, shape = value_of(x), shape_of(x)
    strides = (expression_of(step) for step, n in zip(value.stride(), shape, strict=True) if n != 1)
    return value.dtype, shape, tuple(strides), value.is_conj(), value.is_neg()


def key_of(value: Any) -> Hashable:
    """Equal for arguments that mean the same. A fake tensor counts by its form."""
    if isinstance(value, list | tuple):
        return tuple(map(key_of, value))
    if isinstance(value, Tensor):
        return Tensor, form_of(value)
    return repr(value) if isinstance(value, bool | float) else expression_of(value)


def emit(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    values, options = fx.map_arg((args, kwargs), value_of)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op)
    node.args, node.kwargs = args, kwargs
    node.meta["val"] = op(*values, **options)
    return node


def result_of(node: fx.Node, index: int) -> fx.Node:
    for user in node.users:
        if user.target is operator.getitem and user.args[1] == index:
            return user
    return emit(node.next, operator.getitem, node, index)


def replace(old: fx.Node, new: fx.Node) -> None:
    """Unless its users could tell them apart. What only `old` needed is erased."""
    is_same = form_of(old) == form_of(new)
    if is_same:
        for user in old.users:  # Their fake values go on showing the old memory.
            user.meta["is_view"] = is_view(user)
        old.replace_all_uses_with(new)
    erase_unused(old if is_same else new)


def erase_unused(node: fx.Node) -> None:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if not node.users and not node._erased and not has_effect(node):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def nodes_of(graph: fx.Graph, *names: str) -> Iterator[fx.Node]:
    return (node for node in list(graph.nodes) if not node._erased and calls(node, *names))


class Memory:
    """Which nodes may share their memory, and which of that memory is written to."""

    def __init__(self, graph: fx.Graph) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for node in graph.nodes:
            if isinstance(value := value_of(node), Tensor):
                self._join(node, storage_of(value))
            for source in self._sources(node):
                self._join(node, source)
        self.written = {self.group(x) for node in graph.nodes for x in written_by(node)}
        self.returned = set(map(self.group, graph.output_node().all_input_nodes))
        self.given = {self.group(n) for n in graph.nodes if n.op in ("placeholder", "get_attr")}

    @staticmethod
    def _sources(node: Any) -> list[fx.Node]:
        if node.target is operator.getitem:
            return node.all_input_nodes if Memory._sources(node.args[0]) else []
        if not is_op(node):
            return []
        # Other ops of these two kinds may return an argument, and not say so.
        if torch.Tag.maybe_aliasing_or_mutating in node.target.tags or not is_known(node):
            return list(node.all_input_nodes)
        return _operands(node, False)

    def group(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def _join(self, a: Hashable, b: Hashable) -> None:
        self._parents[self.group(a)] = self.group(b)

    def is_steady_from(self, leaves: Any, node: fx.Node) -> bool:
        """The same for all the nodes by which `node` is computed from `leaves`."""
        inner = (x for x in node.all_input_nodes if x not in leaves)
        return self.is_steady(node) and all(self.is_steady_from(leaves, x) for x in inner)

    def is_steady(self, *nodes: fx.Node) -> bool:
        """Whether nothing writes to what they read or give, so that they may be moved."""
        return all(
            self.group(x) not in self.written
            for node in nodes
            for x in (node, *node.all_input_nodes)
        )
