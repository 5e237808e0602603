"""The CUDA library, as far as it can be checked without a GPU."""

import os
from pathlib import Path

import pytest
import torch

import torch_jagged

PACKAGE = Path(torch_jagged.__file__).parent

pytestmark = pytest.mark.skipif(
    os.environ.get("FORCE_CUDA") != "1" and not torch.cuda.is_available(), reason="a CPU build"
)


def test_each_primitive_is_registered():
    assert str(PACKAGE / "libtorch_jagged_cuda.so") in torch.ops.loaded_libraries
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("jagged::")]
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    primitives = [name for name in names if not has(name, "CompositeImplicitAutograd")]
    assert len(primitives) > 30
    assert [name for name in primitives if not has(name, "CUDA")] == []
