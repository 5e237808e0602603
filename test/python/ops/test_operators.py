"""Each case of the package `cases` against the per-sequence loop, over layouts and dtypes."""

import pytest
import torch
from cases import ANY_LENGTHS, EVERY, FULL_PRECISION, IN_SCOPE, WRITES, program_of
from oracle import LAYOUTS, LENGTHS, OTHER_LENGTHS, TOLERANCE, check

from torch_jagged import batched

pytestmark = [
    pytest.mark.devices,
    pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning"),
]


def run(case, lengths=LENGTHS, other=OTHER_LENGTHS, dtype=torch.float64, **options):
    program, arguments, weight = program_of(case, lengths, other, dtype)
    if options.pop("scoped", False):
        if case.uses("max_norm"):
            pytest.skip("it writes to the table, which the scope leaves to the loop")
        program = batched(program, per_sequence=("c", "m"))
    check(program, *arguments, parameters=[weight], **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", EVERY)
def test_layouts(case, layout):
    run(case, layout=layout, tol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", EVERY)
def test_dtypes(case, dtype):
    if case.uses("complex") and dtype != torch.float32:
        pytest.skip("no complex type of this width")
    if (case.uses("cdist") or case in FULL_PRECISION) and dtype != torch.float32:
        pytest.skip("the dense op lacks this dtype")
    # Half types have ties, among which the dense op may choose another index.
    order = 1 if dtype == torch.float32 else 0
    run(case, dtype=dtype, order=order, tol=TOLERANCE[dtype])


@pytest.mark.parametrize("case", ANY_LENGTHS)
def test_empty_sequences(case):
    run(case, lengths=(0, 3, 0, 1, 4), other=(2, 0, 0, 3, 1), tol=1e-7)


@pytest.mark.parametrize("case", EVERY)
def test_batch_of_one(case):
    run(case, lengths=(4,), other=(3,), tol=1e-7)


@pytest.mark.parametrize("case", EVERY)
def test_without_kernels(case, route):
    if route == "composites":
        run(case, tol=1e-7)
    else:
        with torch.inference_mode():
            run(case, layout="holes", order=0, tol=1e-7)


@pytest.mark.parametrize("case", EVERY)
def test_second_derivatives(case):
    if case.uses("cdist", "embedding_bag"):
        pytest.skip("the dense op has none")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        run(case, order=2, tol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", WRITES)
def test_writes(case, layout):
    run(case, layout=layout, order=2)
    with torch.inference_mode():
        run(case, layout=layout, order=0)


@pytest.mark.parametrize("layout", ["packed", "holes"])
@pytest.mark.parametrize("case", EVERY + IN_SCOPE)
def test_in_a_scope(case, layout):
    run(case, layout=layout, scoped=True, tol=1e-7)


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("case", ANY_LENGTHS)
def test_empty_sequences_in_a_scope(case):
    run(case, lengths=(0, 3, 0, 1, 4), other=(2, 0, 0, 3, 1), scoped=True, tol=1e-7)


@pytest.mark.parametrize("case", EVERY + IN_SCOPE)
def test_a_scope_whose_sizes_all_coincide(case):
    run(case, lengths=(6,) * 6, other=(6,) * 6, scoped=True, tol=1e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", WRITES)
def test_writes_in_a_scope(case, layout):
    run(case, layout=layout, scoped=True, order=2)
    with torch.inference_mode():
        run(case, layout=layout, scoped=True, order=0)
