"""Gives a compiler backend a graph whose inputs and outputs are all dense.

A jagged input becomes its values and offsets, from which the graph's first nodes rebuild it, and a
jagged output is taken apart in the same way. So gradients, writes to inputs and aliases are those
of dense tensors, which every backend handles. A graph that this cannot serve runs eagerly, and
warns.

Private parts of torch, and why no supported way exists:
- `OutputGraph.compiler_fn`: a tensor subclass has no hook between Dynamo and the user's backend.
- `TracingContext`: the public `capture_scalar_outputs` is read only when Dynamo begins.
- `skip_code`: the public `torch.compiler.disable` would slow every eager call.
- Sources, `_dynamo_source` and `tensor_to_context`: by these a backend knows an input's symbols.
"""

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, cast

import torch
from torch import SymInt, Tensor, fx
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _C
from .._patches import packed_sequence
from .._tensor import (
    each_sequence,
    size,
    size_calls,
    stock,
    subscripts,
    tensor,
    traced_size,
    tracing,
)
from .._tensor.tensor import JaggedTensor
from .._tensor.traced_size import keep
from .._tensor.tracing import flatten, lowered
from .._tensor.warnings import FallbackWarning
from .generators import default_generators
from .inductor import with_passes
from .outputs import Output, find_originals, fix_copies

_SIZE_VALUES = torch.ops.jagged._size_values.default
_REGROUPING = ("view", "reshape", "unflatten", "rearrange")
Function = Callable[..., Sequence[Any]]


def _keep_dynamo_out() -> None:
    """Where a graph breaks, Dynamo would otherwise try to compile the tensor's own methods."""
    modules = (each_sequence, size, size_calls, stock, subscripts, tensor, traced_size, tracing)
    for module in (packed_sequence, *modules):
        for member in vars(module).values():
            for function in vars(member).values() if isinstance(member, type) else [member]:
                function = getattr(function, "fget", getattr(function, "__func__", function))
                if isinstance(function, FunctionType) and function.__module__ == module.__name__:
                    skip_code(function.__code__)


_keep_dynamo_out()


class _Unserved(Exception):
    """The graph must run eagerly, for the reason given."""


def lower_when_complete(output: Any) -> None:
    """Puts the lowering between one of Dynamo's graphs and its backend."""
    if output.export or isinstance(output.compiler_fn, _Backend):
        return
    output.compiler_fn = _Backend(output.compiler_fn, output)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_ragged(value: object) -> bool:
    return isinstance(value, SymInt) and value.node.is_nested_int()


def _warn(reason: str) -> None:
    warnings.warn(f"torch.compile: a graph runs eagerly, because {reason}", FallbackWarning, 2)


def assemble(values: Tensor, vectors: list[Tensor], form: "_C.Form") -> Tensor:
    return _C.assemble(values, vectors, form)


def take_apart(x: Tensor, form: "_C.Form", vector_count: int) -> list[Tensor]:
    vectors = _C.structure_tensors(x) if x.is_nested else []
    if len(vectors) != vector_count or _C.form_of(x) != form:
        raise RuntimeError("the layout of a jagged result depends on the lengths")
    return [_C.values_view(x), *vectors]


def flattened_offsets(x: Tensor) -> Tensor:
    return _C.flattened_offsets(x).clone()


class _Lowering:
    """Rewrites a graph in place, and converts its arguments and results."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], output: Any) -> None:
        self.graph, self.contexts = module.graph, output.tracing_context.tensor_to_context
        self.at_break = output.compile_subgraph_reason.graph_break
        # For each dense input: the argument, which part of it if it is jagged, and which size.
        self.inputs: list[tuple[int, int | None, int | None]] = []
        self._symbols = {
            _example(node).node.expr
            for node in self.graph.find_nodes(op="placeholder")
            if isinstance(_example(node), SymInt)
        }
        self.examples: list[Any] = []
        self.jagged: list[int] = []
        self.marked: list[int] = []
        self.written: list[int] = []
        self._vector_places: dict[Any, int] = {}
        self._placeholders: list[fx.Node] = []

        names = {getattr(node.target, "__name__", node.target) for node in self.graph.nodes}
        self.regroups = not names.isdisjoint(_REGROUPING)
        self._drop_unused()
        self._lower_inputs(examples)
        self.outputs = self._lower_outputs()
        module.recompile()

    def _drop_unused(self) -> None:
        """Guards stand for unused comparisons, at whose answers the backend would have to guess."""
        for node in self.graph.find_nodes(op="call_function", target=keep):
            self.graph.erase_node(node)
        for node in list(self.graph.nodes):
            of_sizes = any(_is_ragged(_example(operand)) for operand in node.all_input_nodes)
            is_operator = getattr(node.target, "__module__", None) == "_operator"
            if (
                of_sizes
                and is_operator
                and node.target is not operator.setitem
                and not node.users
                and isinstance(_example(node), bool | None)
            ):
                self.graph.erase_node(node)

    def _lower_inputs(self, examples: Sequence[Any]) -> None:
        nodes = list(self.graph.find_nodes(op="placeholder"))
        body = nodes[-1].next if nodes else None
        sizes: dict[Any, tuple[fx.Node, int]] = {}
        for i, (node, real) in enumerate(zip(nodes, examples, strict=True)):
            fake = _example(node)
            if isinstance(fake, Tensor) and (fake.is_inference() or fake._version > 0):
                self.written.append(i)
            if isinstance(fake, JaggedTensor):
                self.jagged.append(i)
                parts = self._add_parts(i, node, real)
                with self.graph.inserting_before(body):
                    arguments = (parts[0], parts[1:], _C.form_of(fake))
                    whole = self.graph.call_function(assemble, arguments)
                whole.meta["example_value"] = fake
                node.replace_all_uses_with(whole)
                self.graph.erase_node(node)
                for dim, length in enumerate(Tensor.size(fake)):
                    if _is_ragged(length):
                        sizes[cast("SymInt", length).node.expr] = whole, dim
            elif isinstance(real, Tensor):
                self._add_dense(i, node, real)
            elif not _is_ragged(fake):
                self._add_input(node, real, i, None)
        for node in nodes:
            if _is_ragged(length := _example(node)):
                if node.users:
                    if length.node.expr not in sizes:
                        raise _Unserved("it uses a ragged size without its tensor")
                    with self.graph.inserting_before(body):
                        read = self.graph.call_method("size", sizes[length.node.expr])
                    read.meta["example_value"] = length
                    node.replace_all_uses_with(read)
                self.graph.erase_node(node)

    def _add_input(
        self, node: fx.Node, example: Any, argument: int, part: int | None, dim: int | None = None
    ) -> None:
        self._placeholders.append(node)
        self.inputs.append((argument, part, dim))
        self.examples.append(example)

    def _add_dense(self, argument: int, node: fx.Node, real: Tensor) -> None:
        if _C.is_copy(real) or _C.needs_marks(real):  # Dynamo guards that it has some mark
            self.marked.append(argument)
        example = real
        if isinstance(real._base, JaggedTensor):  # as for x.values(); no backend may see that base
            example = self._with_history(real.detach(), real, argument in self.written)
            if real in self.contexts:
                self.contexts[example] = self.contexts[real]
        self._add_input(node, example, argument, None)

    def _add_sizes(self, node: Any, argument: int, part: int, name: str) -> None:
        """A backward graph gets a symbol only if it is an input, and is not cached without it."""
        for dim, length in enumerate(getattr(_example(node), name).shape):
            symbol = length.node.expr if isinstance(length, SymInt) else None
            if symbol is not None and symbol.is_Symbol and symbol not in self._symbols:
                self._symbols.add(symbol)
                with self.graph.inserting_before(node):
                    placeholder: Any = self.graph.placeholder(str(symbol))
                owner = AttrSource(node._dynamo_source, name)
                placeholder._dynamo_source = TensorPropertySource(owner, TensorProperty.SIZE, dim)
                placeholder.meta["example_value"] = length
                self._add_input(placeholder, length, argument, part, dim)

    def _add_parts(self, argument: int, node: Any, real: Any) -> list[fx.Node]:
        fake, parts = _example(node), []
        for part, name in enumerate(flatten(fake)[0]):
            inner, example = getattr(fake, name), getattr(real, name)
            if part > 0 and id(inner) in self._vector_places:  # Dynamo guards that it is shared
                parts.append(self._placeholders[self._vector_places[id(inner)]])
                continue
            self._add_sizes(node, argument, part, name)
            if part > 0:
                self._vector_places[id(inner)] = len(self.inputs)
                _keep_symbol(self.contexts.get(example), inner.shape[0])
            else:
                example = self._with_history(example, real, argument in self.written)
                self.contexts[example] = self.contexts[real].inner_contexts[name]
            with self.graph.inserting_before(node):
                placeholder: Any = self.graph.placeholder(node.name + name)
            placeholder._dynamo_source = AttrSource(node._dynamo_source, name)
            placeholder.meta["example_value"] = inner
            self._add_input(placeholder, example, argument, part)
            parts.append(placeholder)
        return parts

    @staticmethod
    def _with_history(values: Tensor, x: Tensor, is_written: bool) -> Tensor:
        """The values, which need a gradient if x does and can be written to if x can."""
        if not x.requires_grad:
            return values
        leaf = values.detach().requires_grad_()
        if x.is_leaf or not is_written:
            return leaf
        with torch.enable_grad():
            return values.new_empty_strided(values.shape, values.stride()).copy_(leaf)

    def _lower_outputs(self) -> list[Output]:
        end = self.graph.output_node()
        dense: list[Any] = []
        given = (*self.graph.find_nodes(op="call_function", target=assemble), *end.args[0])  # type: ignore[misc]
        seen = [x for x in map(_example, given) if isinstance(x, JaggedTensor)]

        def add(node: Any) -> int:
            dense.append(node)
            return len(dense) - 1

        def lower(node: Any) -> Output:
            fake = _example(node)
            if _is_ragged(fake):
                return Output([add(self.graph.call_function(_SIZE_VALUES, (node,)))], is_size=True)
            if self.at_break and isinstance(fake, Tensor) and _C.needs_marks(fake):
                raise _Unserved("a flattened batch crosses a graph break")
            if not isinstance(fake, Tensor):
                return Output([add(node)])
            if not isinstance(fake, JaggedTensor):
                if self.at_break and any(_C.is_copy_of(fake, x) for x in seen):
                    raise _Unserved("a position of the ragged dim crosses a graph break")
                marks, places = _C.describe_marks(fake), [add(node)]
                if marks[0] is not None:
                    places.append(add(self.graph.call_function(flattened_offsets, (node,))))
                return Output(places, marks=marks)
            if _C.is_of_a_scope(fake):
                raise _Unserved("a model keeps a tensor from its scope, as for a hook")
            if self.at_break and (_C.is_undecided(fake) or _C.is_copy(fake)):
                raise _Unserved(
                    "a copy for a view, or a tensor made from sizes, crosses a graph break"
                )
            form, vectors = _C.form_of(fake), _C.structure_tensors(fake)
            parts = self.graph.call_function(take_apart, (node, form, len(vectors)))
            places = [
                self._vector_places[id(vector)] - len(self.inputs)
                if id(vector) in self._vector_places
                else add(self.graph.call_function(operator.getitem, (parts, i)))
                for i, vector in enumerate([None, *vectors])
            ]
            return Output(places, form)

        with self.graph.inserting_before(end):
            outputs = [lower(node) for node in end.args[0]]  # type: ignore[union-attr]
        traced = map(_example, end.args[0])  # type: ignore[arg-type]
        find_originals(
            list(zip(traced, outputs, strict=True)), list(map(_example, self._placeholders))
        )
        end.args = (tuple(dense),)
        return outputs

    def forget_the_graph(self) -> None:
        """Drops the examples, which are the user's first batch."""
        del self.graph, self.contexts, self.examples, self._placeholders

    def objection_to(self, arguments: Sequence[Any]) -> str | None:
        """Why the compiled graph cannot take these arguments. No guard tells these cases."""
        if any(_C.is_undecided(arguments[i]) for i in self.jagged):
            return "an input was made from sizes, and which dim is its batch is still open"
        for i in self.marked:
            *_, is_scaled = _C.describe_marks(arguments[i])
            if is_scaled:
                return "an input holds integers that were multiplied by a ragged size"
            if self.regroups and _C.needs_marks(arguments[i]):
                return "it may regroup an input that is a flattened batch"
        for i in self.written:
            if _C.is_copy(arguments[i]):
                return "it writes to a copy that stands for a view"
            if any(_C.is_copy_of(arguments[k], arguments[i]) for k in (*self.jagged, *self.marked)):
                return "it writes to an input that another input is a view of"
            others = range(len(arguments)) if i in self.jagged else self.jagged
            if any(k != i and _share_memory(arguments[i], arguments[k]) for k in others):
                return "it writes to an input that shares memory with a jagged one"
        return None

    def run(self, compiled: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
        for i in self.marked:
            _C.current(arguments[i])  # a copy for a view takes what was written to its original
        parts = {
            i: (_C.values_view(arguments[i]), *_C.structure_tensors(arguments[i]))
            for i in self.jagged
        }
        inputs = [
            arguments[i]
            if part is None
            else parts[i][part]
            if dim is None
            else parts[i][part].size(dim)
            for i, part, dim in self.inputs
        ]
        dense = (*compiled(*inputs), *inputs)
        results = tuple(output.make(dense) for output in self.outputs)
        fix_copies(self.outputs, results, dense)
        return results


def _keep_symbol(context: Any, length: Any) -> None:
    """Offsets that inputs share have the last one's context, but the first one's symbol."""
    if context is not None and isinstance(length, SymInt):
        name: Any = TensorPropertySource(context.tensor_source, TensorProperty.SIZE, 0).name
        known = context.shape_env_to_source_to_symbol_cache.setdefault(
            id(length.node.shape_env), {}
        )
        known.setdefault(name if isinstance(name, str) else name(), length.node.expr)


def _share_memory(a: Tensor, b: object) -> bool:
    return isinstance(b, Tensor) and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo goes on reading its own graph, to pass the arguments."""
    other = fx.GraphModule(module, copy.deepcopy(module.graph))
    vars(other).update({k: v for k, v in vars(module).items() if k not in vars(other)})
    other.meta.update(module.meta)
    for node, twin in zip(module.graph.nodes, other.graph.nodes, strict=True):
        if node.op == "placeholder":
            twin._dynamo_source = node._dynamo_source
    return other


def _without_row_checks(module: fx.GraphModule) -> Function:
    """The graph for eager use, less what Dynamo asserts of the rows that tracing made equal."""
    about_rows: list[fx.Node] = []
    for node in module.graph.nodes:
        is_number = not isinstance(_example(node), Tensor)
        if (node.target is getattr and node.args[1] == "_values") or (
            is_number and node.op != "output" and set(node.all_input_nodes) & set(about_rows)
        ):
            about_rows.append(node)
    for node in reversed(about_rows):
        if not node.users and node.target is not operator.setitem:
            module.graph.erase_node(node)
    for node in module.graph.nodes:
        node.meta = {}  # real and fake examples, which must not outlive the compiler
    module.recompile()

    def run(*arguments: Any) -> Sequence[Any]:
        try:
            results: Sequence[Any] = module.forward(*arguments)
            return results
        finally:
            _C.end_traced_run()

    return run


class _Backend:
    def __init__(self, backend: Callable[..., Function], output: Any) -> None:
        functools.update_wrapper(self, backend, updated=())
        self.backend, self.output = backend, output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Function:
        eager, dense = _without_row_checks(_copy_of(module)), _copy_of(module)
        token = lowered.set(True)
        try:
            lowering = _Lowering(dense, examples, self.output)
            # The graph may read a size from a tensor, as padding does.
            if mode := TracingContext.get().fake_mode:
                mode.allow_scalar_outputs = True
            with with_passes():
                compiled = self.backend(dense, lowering.examples)
        except (_Unserved, NotImplementedError, GuardOnDataDependentSymNode) as reason:
            _warn(str(reason).partition("\n")[0])
            return eager
        finally:
            lowered.reset(token)
            _C.end_traced_run()
        lowering.forget_the_graph()

        def run(*arguments: Any) -> Sequence[Any]:
            reason = lowering.objection_to(arguments)
            if reason is None:
                states = [(generator, generator.get_state()) for generator in default_generators()]
                try:
                    return lowering.run(compiled, arguments)
                except RuntimeError as error:
                    _C.end_traced_run()
                    # A graph checks what it assumed of the lengths. Eager code may need less.
                    if lowering.written:
                        raise
                    for generator, state in states:
                        generator.set_state(state)
                    reason = f"the compiled one failed: {str(error).splitlines()[0]}"
            results: Sequence[Any] = eager(*arguments)
            _warn(reason)
            return results

        return run
