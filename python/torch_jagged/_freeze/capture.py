"""Captures the plan for one kind of call. Importing this file imports torch's symbolic shapes."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import SymInt, fx, nn

from .. import _C
from .._compile import passes
from .._compile.assembly import assemble
from .._compile.graphs import Memory, is_view
from .._compile.recording import Recorder, Unrecordable, for_all_sizes
from .arguments import Arguments, build
from .results import Results
from .state import Twin


def _tables_in(value: Any) -> Iterator[Any]:
    """The dicts and lists among the arguments, which the code could change."""
    if isinstance(value, dict | list):
        yield value
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tables_in(part)


def _check_memory(graph: fx.Graph, may_write: bool) -> None:
    memory = Memory(graph)
    inputs, constants = (
        set(map(memory.group, graph.find_nodes(op=kind))) for kind in ("placeholder", "get_attr")
    )
    if memory.written & (constants if may_write else constants | inputs):
        raise Unrecordable("it writes to an argument or to the model")
    # The plan may have been given a contiguous copy.
    if any(is_view(x) and memory.group(x) in inputs for x in graph.output_node().all_input_nodes):
        raise Unrecordable("it returns a view of an argument")


def record(
    model: nn.Module, function: Callable[..., Any], arguments: Arguments, watch: _C.Watch
) -> tuple[Recorder, Results]:
    recorder = Recorder()
    twin = Twin(recorder, watch)
    try:
        stand_in = twin.of_model(model)
        inputs = list(map(recorder.new_input, arguments.tensors))
        with recorder.recording():
            given = build(arguments.kind, iter(inputs))
            for table in _tables_in(given):
                twin.own.add_table(table)
            results = Results(function(stand_in, *given), inputs, twin.originals)
        if not twin.own.holds() or not watch.holds():
            raise Unrecordable("it changes an argument or the model")
    finally:
        twin.dissolve()
    recorder.graph.output(
        [x if isinstance(x, SymInt) else recorder.node_of(x) for x in results.dense]
    )
    results.dense.clear()
    return recorder, results


def capture(
    model: nn.Module,
    function: Callable[..., Any],
    arguments: Arguments,
    watch: _C.Watch,
    may_write: bool,
) -> tuple[_C.Plan, Results]:
    """`watch` gets all that the plan assumes, or else what stands in its way."""
    recorder, results = record(model, function, arguments, watch)
    _check_memory(recorder.graph, may_write)
    with recorder.faking(), for_all_sizes():
        assumed = passes.optimise(recorder.graph)
    for constant in {id(x): x for x in assumed}.values():
        watch.add_tensor(constant, True)
    return assemble(recorder.graph, recorder.assumptions()), results
