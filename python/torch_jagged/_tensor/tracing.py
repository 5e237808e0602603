"""How torch.compile and torch.export take a jagged tensor apart and put it together.

A jagged tensor with fake values runs the same C++ rules as a real one, so a traced graph holds
only dense ops and primitives.

Private parts of torch, and why no supported way exists:
- `FakeTensor`, its `nested_int_memo` and `NestedIntNode`: tracers keep ragged sizes nowhere else.
- `TracingContext`: `torch.compiler.is_compiling()` is not true in every stage that reads sizes.
- `mb_unwrap_functional_tensor`, `_detect_infra_mode`: functionalization has no public interface.
- `SymInt.node` and its `ShapeEnv`: nothing public states a fact about a symbol without a guard.
- `_dynamo_*_dynamic_indices`: `mark_dynamic` is private too, and fails on a fixed size.
- `_are_functorch_transforms_active`, `unimplemented`: neither has a public form.
- `extract_tensor_metadata_for_cache_key`: the hash must hold what the cache's own keys hold.
"""

import contextvars
import itertools
import sys
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.nested._internal.nested_int import NestedIntNode
from torch.utils._python_dispatch import _detect_infra_mode

from .. import _C

Layout = tuple["_C.Form", tuple[str, ...]]  # with the names of the parts
# The attributes that hold the offsets of each ragged dim.
OFFSETS = tuple(f"_offsets_{i}" for i in range(_C.most_ragged_dims))

_recordings = itertools.count(1)
# The attribute that lists the dims whose size may change, and that Dynamo does not guard.
_CHANGING_DIMS = (
    "_dynamo_propagated_dynamic_indices"
    if torch.__version__ >= "2.13"
    else "_dynamo_weak_dynamic_indices"
)


def current_translator() -> Any:
    """Dynamo's translator while it reads the user's code. None once a backend has the graph."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(module and module.tls, "current_tx", None)
    return None if translator is None or translator.output.should_exit else translator


# While a backend has a graph with dense inputs and outputs, no tracer sees a jagged tensor. Its
# sizes then need no symbols.
lowered = contextvars.ContextVar("lowered", default=False)
is_lowered = lowered.get
# The recorder that is capturing a plan on this thread.
recording: contextvars.ContextVar[Any] = contextvars.ContextVar("recording", default=None)


def is_traced() -> bool:
    """Whether the code runs to make a graph, and so cannot read a tensor's data."""
    return torch.compiler.is_compiling() or recording.get() is not None


def is_tracing() -> bool:
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or TracingContext.try_get() is not None


def needs_one_graph() -> bool:
    """Whether the code that calls this is being traced, and may not break its graph."""
    translator = current_translator()
    return bool(translator.one_graph) if translator else torch.compiler.is_exporting()


# What torch.compiler.assume_constant_result sets, without its slow import.
needs_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def prepare_graph(output: Any) -> None:
    """Gets each of Dynamo's graphs that meets a jagged or marked tensor. `_compile` replaces it."""


def meet_marked_input() -> None:
    """Dynamo asks each input for its storage. A graph must not take a marked one as it is."""
    if (translator := current_translator()) is not None:
        prepare_graph(translator.output)


def flatten(x: Any) -> tuple[list[str], Layout]:
    if torch._C._are_functorch_transforms_active() and current_translator() is not None:
        from torch._dynamo.exc import unimplemented

        reason = "a transform of jagged tensors runs eagerly"
        unimplemented(gb_type="torch.func", context="", explanation=reason, hints=[])
    form, vectors = _C.form_of(x), _C.structure_tensors(x)
    dims, depth, _ = form
    names = ["_values", *OFFSETS[: len(dims)], "_shown_lengths", "_slice_offsets"]
    del names[len(vectors) + 1 :]
    # The number of rows changes with every batch, so no graph should be specialised to it.
    setattr(x._values, _CHANGING_DIMS, {dims[depth] - 1})
    for vector in vectors[1:] if depth else ():
        setattr(vector, _CHANGING_DIMS, {0})
    return names, (form, tuple(names))


def unflatten(parts: dict[str, Tensor], layout: Layout, sizes: Any, strides: Any) -> Tensor:
    if is_lowered():  # The backend has taken the base of some results for a result too.
        raise NotImplementedError("several results that need a gradient share their memory")
    form, names = layout
    dims, _, batch = form
    values, *vectors = (parts[name] for name in names)
    if sizes is not None and isinstance(vectors[0], FakeTensor):
        stored = dict(zip(_C.stored_dims(batch, len(sizes)), sizes, strict=True))
        _tie_batch(stored.get(0), vectors[0].size(0) - 1)
        # With holes, the lengths stand for the last ragged dim.
        sources = [*vectors[: len(dims) - 1], vectors[: len(dims) + 1][-1]]
        for d, source in zip(dims, sources, strict=True):
            if isinstance(stored.get(d), SymInt):
                source.nested_int_memo = stored[d]  # type: ignore[attr-defined]
    return _C.rebuild(values, vectors, form)


def _tie_batch(stated: Any, from_offsets: Any) -> None:
    """Dynamo guards only the parts' sizes, so the batch size is put in terms of theirs."""
    if isinstance(stated, SymInt) and isinstance(from_offsets, SymInt):
        symbol, known = stated.node.expr, from_offsets.node.expr
        if symbol.is_Symbol and symbol not in known.free_symbols:
            shape_env: Any = stated.node.shape_env
            shape_env._set_replacement(symbol, known, "jagged batch")


def as_tangent(x: Tensor) -> Tensor:
    return x.contiguous()


def as_expected_tangent(x: Tensor, layout: Layout, expected_type: type | None = None) -> Any:
    """A gradient laid out as the backward graph was traced: packed, its cells in that order."""
    (dims, depth, _), (own, own_depth, _) = layout[0], _C.form_of(x)
    x = x.contiguous()
    if (depth, dims[:depth], sorted(dims)) == (own_depth, own[:depth], sorted(own)) and own != dims:
        x = _C.in_order(x, dims).contiguous()
    return x if flatten(x)[1] == layout else None


def set_storage(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Older tracers give a fake tensor the storage of its values, which it has already."""
    is_storage = len(args) == 4 and isinstance(args[0], torch.UntypedStorage)
    if is_storage and isinstance(x._values, FakeTensor):
        return x
    return Tensor.set_(x, *args, **kwargs)


def stable_hash(x: Any) -> str:
    from torch._inductor.codecache import extract_tensor_metadata_for_cache_key

    names, dims = flatten(x)
    parts = [extract_tensor_metadata_for_cache_key(getattr(x, name)) for name in names]
    return repr((dims, x.requires_grad, parts))


def as_hint(size: Any) -> Any:
    """A real tensor's ragged size, while a tracer reads it, in the form that tracers know.

    It must not equal a number, or a graph would be specialised to a batch of equal lengths.
    """
    if type(size) is int or not is_tracing() or size.node.is_symbolic():
        return size
    return SymInt(NestedIntNode(size.node.nested_int(), size.node.nested_int_coeff()))


def _untraced() -> Any:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing  # slow to import

    return disable_proxy_modes_tracing()


# The three functions below are described in csrc/core/tracing/front_end.h.


def traced_size(source: Tensor) -> tuple[SymInt, int] | None:
    fake: Any = mb_unwrap_functional_tensor(source)
    if is_lowered() or not isinstance(fake, FakeTensor) or fake.fake_mode.shape_env is None:
        return None
    if (translator := current_translator()) is not None:
        prepare_graph(translator.output)
    size: Any = fake.nested_int_memo
    if size is None and fake is not source:
        return None  # made inside a functional graph, whose tracer never sees it
    if size is None:
        with fake.fake_mode:
            size = fake.nested_int_memo = fake.fake_mode.create_symbolic_nested_int()
        # Contiguity tests ask this, and a size made inside a graph has no input to guard on.
        with _untraced():
            shape_env = size.node.shape_env
            shape_env.axioms.update(shape_env.get_implications((size != 1).node.expr))
    mode = _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    if mode is None:
        return size, 0
    recording = vars(mode).setdefault("_jagged_id", next(_recordings))
    return size, -1 if fake is source else recording


def traced_count(count: Tensor) -> Any:
    fake = mb_unwrap_functional_tensor(count)
    if not isinstance(fake, FakeTensor) or fake.fake_mode.shape_env is None:
        return None
    mode: Any = fake.fake_mode
    # The compiler would merge two equal reads, and then miss the symbol of the second.
    serial = len(mode.shape_env.var_to_range)
    unique = count.expand(serial + 1)[serial]
    allowed, mode.allow_scalar_outputs = mode.allow_scalar_outputs, True  # so that no graph breaks
    try:
        number = torch.ops.aten._local_scalar_dense.default(unique)
    finally:
        mode.allow_scalar_outputs = allowed
    if isinstance(number, SymInt | torch.SymBool):  # it need not appear in any result
        expression: Any = number.node._expr
        fresh = expression.free_symbols & set(mode.shape_env.pending_fresh_unbacked_symbols)
        mode.shape_env.ignorable_fresh_unbacked_symbols += fresh
        if torch.compiler.is_exporting() and fake is count and isinstance(number, SymInt):
            # An exported graph has no way to read it from a jagged result.
            pending = mode.shape_env.pending_fresh_unbacked_symbols
            pending[:] = [symbol for symbol in pending if symbol not in fresh]
    if isinstance(number, SymInt):
        # If it is found equal to another count, sizes may name it though no op uses it.
        torch.ops.aten._assert_scalar.default(number >= 0, "a count of rows is negative")
    return number


def traced_stride(size: SymInt, stride: int | SymInt) -> int | SymInt:
    with _untraced():
        return size * stride
