"""Large pointwise results, which reuse freed memory when no gradient is recorded."""

import pytest
import torch
import torch.nn.functional as F
from oracle import jagged

from torch_jagged import batched

FUNCTIONS = {
    "number": lambda x: x * 0.5 + 1,
    "two tensors": lambda x: torch.maximum(x, -x),
    "a row": lambda x: x - torch.arange(x.size(2)),
    "power": lambda x: x**3,
    "comparison": lambda x: x > 0,
    "promotion": lambda x: x.long().sin() + x.int() / 2,
    "a wider row": lambda x: x * torch.ones(x.size(2), dtype=torch.float64),
    "a wider number": lambda x: x * torch.tensor(2, dtype=torch.float64),
    "where": lambda x: torch.where(x > 0, x, 0.25),
    "gelu": F.gelu,
    "clamp": lambda x: x.clamp(min=0),
    "complex": lambda x: (x * 1j).conj().abs(),
    "transposed": lambda x: x.mT.tanh(),
    "two results": lambda x: x.frexp()[0],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [lambda f: f, batched], ids=["plain", "batched"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_large_result_is_the_dense_one(name, wrap, mode):
    function, parts = FUNCTIONS[name], [torch.randn(n, 256) * 3 for n in (700, 500)]
    with mode():
        first = wrap(function)(jagged(parts))
        wrap(function)(jagged(parts).zero_())  # which must not take the memory of the first
        torch.testing.assert_close(first.unbind(), tuple(function(x[None])[0] for x in parts))


def test_a_freed_result_is_used_again():
    x = jagged([torch.randn(n, 256) for n in (700, 500)])
    with torch.no_grad():
        address = x.sin().values().data_ptr()
        other = torch.empty(1200, 256)
        assert x.cos().values().data_ptr() == address != other.data_ptr()


def test_a_tangent_survives_no_grad():
    x = jagged([torch.randn(n, 256) for n in (700, 500)])
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        y = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)).sin()
        tangent = torch.autograd.forward_ad.unpack_dual(y).tangent
        torch.testing.assert_close(tangent.values(), x.values().cos())
