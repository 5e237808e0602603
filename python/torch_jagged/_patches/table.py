"""Everything that `enable()` changes in torch, and why no supported hook serves.

Every function keeps its identity. A Python function gets other code, and a built-in one gets a C
function that is tried first. Only inside torch.func do private names get other functions.

Private parts of torch, and why no supported way exists:
- The owners of the built-in functions, in `torch._C`: a public name may be a wrapper.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._tensor import stock_fields
from .._tensor.size import RaggedSize
from .._tensor.tensor import JaggedTensor
from . import constructors, functional, masked, multihead, packed_sequence, transforms

# The replacements that a higher layer provides, by the name of the function that they replace.
provided: dict[str, Callable[..., Any]] = {}


class Patch(NamedTuple):
    """Calls of `path.name` for which `condition` holds go to `replacement(original, ...)`.

    With no condition, the replacement's own code runs in place of the function's, in its globals.
    """

    path: str
    name: str
    replacement: Callable[..., Any]
    condition: str | None
    reason: str

    @property
    def is_late(self) -> bool:
        """These modules take seconds to import or may be missing, so their patches wait."""
        return self.path.startswith(("torch.nn.attention.", "torchaudio."))

    def owner(self) -> Any:
        module, _, last = self.path.rpartition(".")
        if last[0].isupper():
            return getattr(importlib.import_module(module), last)
        return importlib.import_module(self.path)


class Rebinding(NamedTuple):
    """The module's global `name` becomes `replacement`, which gets the original first."""

    path: str
    name: str
    replacement: Callable[..., Any]


def _provided(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: provided[name](*args, **kwargs)


def _any_native(*required: str, optional: tuple[str, ...] = ()) -> str:
    """A condition on these parameters. torch's globals lack our class, so its module stands in."""
    tests = {name: f"type({name}).__module__ == {JaggedTensor.__module__!r}" for name in required}
    tests |= {name: f"{name} is not None and {_any_native(name)}" for name in optional}
    return " or ".join(tests.values())


def _any_ragged(*values: str) -> str:
    """A tracer's class for the ragged size is in the same package."""
    package = RaggedSize.__module__.rpartition(".")[0]
    return " or ".join(f"type({value}).__module__.startswith({package!r})" for value in values)


_STOCK = "torch.nested._internal.nested_tensor"
_F = "torch.nn.functional"
# The ops of torch.nested's own class call its constructors too, and must get that class back.
_NOT_FOR_STOCK_OP = (
    "__import__('sys')._getframe(1).f_globals.get('__package__') != 'torch.nested._internal'"
)
# It lets the commonest calls by, such as x.sin(), x + y and x.size(1).
_MAY_HOLD_NATIVE = (
    "kwargs or not 0 < len(args) < 3 or type(args[0]) is not cls "
    "or (type(args[-1]) is not int and type(args[-1]) is not cls)"
)
_IS_STRIDED = (
    "layout is torch.jagged and hasattr(ts, 'is_nested') and ts.is_nested "
    "and ts.layout is torch.strided"
)
_HOLDS_LISTS = (
    "layout is torch.jagged and type(tensor_list) in (list, tuple) "
    "and (list in map(type, tensor_list) or tuple in map(type, tensor_list))"
)
_ATTENDS = _any_native("query", "key", "value", optional=("key_padding_mask", "attn_mask"))
_RAGGED_PAIR = f"len(size) == 2 and ({_any_ragged('size[0]', 'size[1]')})"

_ONE_CLASS = "torch.nested builds only its own class, and has no way to register another"
_NO_HOOK = "its Python rejects or misreads a jagged tensor before any op, and calls no hook"
_SLOW_HOOK = (
    "its Python rejects or misreads a jagged tensor before any op. Its hook, __torch_function__, "
    "cannot be on for one function alone, and would cost every op a Python call"
)
_NO_TENSOR = "it gets ragged sizes and no tensor, and calls no hook for those"
_ANY_RESULT = "it indexes tensors by their sizes, calls no hook, and any result may be jagged"
_NO_KERNEL = "torch has no CPU kernel for it, and checks the device before it calls the op"

_constructor = functools.partial(Patch, reason=_ONE_CLASS)

# fmt: off
PATCHES = [
    _constructor(_STOCK, "jagged_from_list", constructors.from_list, _NOT_FOR_STOCK_OP),
    _constructor(_STOCK, "jagged_from_tensor_and_lengths", constructors.from_windows,
                 _NOT_FOR_STOCK_OP),
    _constructor(_STOCK, "nested_view_from_values_offsets", constructors.from_offsets,
                 _NOT_FOR_STOCK_OP),
    _constructor(_STOCK, "_rebuild_njt", constructors.load_stock, None),
    _constructor("torch.nested", "narrow", constructors.narrow, "layout is torch.jagged"),
    _constructor("torch.nested", "nested_tensor", constructors.from_lists, _HOLDS_LISTS),
    _constructor("torch.nested", "as_nested_tensor", constructors.from_strided, _IS_STRIDED),
    _constructor("torch.nested", "nested_tensor_from_jagged", constructors.from_jagged, None),
    _constructor(f"{_STOCK}.NestedTensor", "__new__", stock_fields.from_fields,
                 _NOT_FOR_STOCK_OP),
    Patch(f"{_STOCK}.NestedTensor", "__torch_function__", constructors.torch_function,
          _MAY_HOLD_NATIVE, "that class takes every call, also one with a native operand"),
    Patch("torch.nn.MultiheadAttention", "forward", multihead.forward, _ATTENDS, _NO_HOOK),
    Patch(_F, "multi_head_attention_forward", multihead.functional, _ATTENDS, _SLOW_HOOK),
    Patch(_F, "embedding_bag", functional.embedding_bag, _any_native("input"), _SLOW_HOOK),
    Patch(_F, "binary_cross_entropy", functional.binary_cross_entropy,
          f"weight is not None and ({_any_native('input', 'weight')})", _SLOW_HOOK),
    Patch(_F, "batch_norm", functional.batch_norm, f"training and {_any_native('input')}",
          _SLOW_HOOK),
    Patch("torch.nn.utils.rnn", "pack_padded_sequence", packed_sequence.pack,
          _any_native("input"), _NO_HOOK),
    Patch("torch.nn.utils.rnn", "pad_packed_sequence", packed_sequence.pad,
          f"hasattr(sequence.batch_sizes, {packed_sequence.MARK!r})", _NO_HOOK),
    Patch("torch.testing._comparison.TensorLikePair", "_compare_values", functional.compare_values,
          _any_native("actual", "expected"), _NO_HOOK),
    Patch("torch.autograd", "_calculate_shape", transforms.shapes_of_batched_gradient,
          f"is_grads_batched and {_any_native('output')}", _NO_HOOK),
    *(Patch("torch.autograd.gradcheck", name, transforms.check_on_values, "True", _ANY_RESULT)
      for name in ("gradcheck", "gradgradcheck")),
    *(Patch(f"torch._functorch.pyfunctorch.{name}Interpreter", "lift", transforms.lift, "True",
            _NO_HOOK) for name in ("Grad", "Jvp")),
    *(Patch("torch.masked", name, masked.call, _any_native("input", optional=("mask",)), _NO_HOOK)
      for name in masked.NAMES),
    Patch("torch.nn.attention.bias", "causal_lower_right", functional.causal_lower_right,
          _RAGGED_PAIR, _NO_TENSOR),
    Patch("torch.nn.attention.bias", "causal_upper_left", functional.causal_upper_left,
          _RAGGED_PAIR, _NO_TENSOR),
    Patch("torch.nn.attention.flex_attention", "create_block_mask", _provided("create_block_mask"),
          _any_ragged("Q_LEN", "KV_LEN"), _NO_TENSOR),
    Patch("torch.nn.attention.flex_attention", "flex_attention", _provided("flex_attention"),
          _any_native("query", "key", "value"), _NO_HOOK),
    Patch("torch.nn.attention.varlen", "varlen_attn", _provided("varlen_attn"), "query.is_cpu",
          _NO_KERNEL),
    Patch("torch.nn.attention.varlen", "varlen_attn_out", _provided("varlen_attn_out"),
          "query.is_cpu", _NO_KERNEL),
    Patch("torchaudio.functional._alignment", "forced_align", _provided("on_each_sequence"),
          _any_native("log_probs", "targets"),
          "its Python would score every sequence along the first one's path, and calls no hook"),
]
# fmt: on

# torch.func wraps its tensors in built-in functions that call no hook, and has no way to learn of
# another kind of tensor.
_REVERSE, _MAPPING = "torch._functorch.eager_transforms", "torch._functorch.vmap"
_FUNCTIONS = "torch._functorch.autograd_function"
REBINDINGS = [
    *(
        Rebinding(path, name, transforms.change_level)
        for path in (_REVERSE, _FUNCTIONS)
        for name in ("_wrap_for_grad", "_unwrap_for_grad")
    ),
    Rebinding(_REVERSE, "grad_and_value_impl", transforms.grad),
    Rebinding(_REVERSE, "_vjp_with_argnums", transforms.vjp),
    Rebinding(_REVERSE, "_chunked_standard_basis_for_", transforms.standard_basis),
    Rebinding(_REVERSE, "safe_unflatten", transforms.unflatten_last),
    Rebinding(_MAPPING, "_flat_vmap", _provided("vmap")),
    Rebinding(_MAPPING, "_add_batch_dim", transforms.add_batch_dim),
    Rebinding(_MAPPING, "_remove_batch_dim", transforms.remove_batch_dim),
    Rebinding(_FUNCTIONS, "_add_batch_dim", transforms.add_batch_dim),
    Rebinding(_FUNCTIONS, "unwrap_batched", transforms.unwrap_batched),
]


def _built_in(owner: Any, names: str) -> list[object]:
    members = vars(owner) if isinstance(owner, type) else {}
    return [members.get(name) or getattr(owner, name) for name in names.split()]


# Built-in functions that take a ragged size; see csrc/python/size_arguments.h. Its class has
# __torch_function__, which serves every other function. But torch's parser takes the first of
# several sizes for the whole list if it has that hook, and then rejects the rest.
TAKE_SEVERAL_SIZES = [
    *_built_in(torch._C._VariableFunctions, "empty ones rand randn zeros"),
    *_built_in(torch._C.TensorBase, "new_empty new_ones new_zeros expand repeat reshape view"),
]
# For these arguments, the parser takes a ragged size for a plain number and looks for no hook.
TAKE_A_NUMBER = [
    *_built_in(
        torch._C._VariableFunctions,
        "adaptive_avg_pool1d arange as_tensor bartlett_window blackman_window clamp clip eye full "
        "full_like hamming_window hann_window kaiser_window linspace logspace narrow randint "
        "randperm scalar_tensor tensor tril_indices triu_indices avg_pool1d max_pool1d "
        "adaptive_max_pool1d istft roll select",
    ),
    *_built_in(torch._C.TensorBase, "clamp clamp_ clip clip_ narrow new_full roll select"),
    *_built_in(vars(torch._C)["_fft"], "fft_fftfreq fft_rfftfreq"),
]
# One more is Tensor.__getitem__, for table[:j]; see csrc/python/subscripts.h. torch looks for no
# hook inside a slice.
#
# Apart from `enable()`, four built-in methods are wrapped once a dense tensor first gets marks;
# see csrc/python/legacy_methods.h.
