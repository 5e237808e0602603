"""The calls that a GPU hands to ATen's kernels. The emulated device has stand-ins for those."""

import aten_stand_ins
import pytest
import torch
import torch.nn.functional as F
from aten_stand_ins import calls_of
from oracle import check, offsets_of, sequences
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_jagged

pytestmark = pytest.mark.devices(cpu=False)
ops = torch.ops.jagged

# Long enough for flash to be chosen.
LONG, OTHER = (270, 0, 250, 1), (9, 3, 140, 0)
FORWARD, BACKWARD = "_flash_attention_forward", "_flash_attention_backward"


@pytest.fixture(autouse=True)
def h100(device):
    if device.type == "cuda" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("ATen's kernels need sm_80")
    with aten_stand_ins.standing_in(device):
        yield


@pytest.mark.parametrize(
    ("dtype", "options", "keys", "flash"),
    [
        (torch.bfloat16, {}, OTHER, True),
        (torch.float16, {"is_causal": True}, LONG, True),
        (torch.float16, {"is_causal": True}, OTHER, False),
        (torch.float16, {"scale": -0.2}, OTHER, False),
        (torch.float32, {}, OTHER, False),
    ],
    ids=str,
)
def test_attention_reaches_flash(dtype, options, keys, flash):
    def attend(*operands):
        # The slices do not begin at a multiple of 16 bytes.
        q, k, v = (t[..., 1:].unflatten(2, (2, 8)).transpose(1, 2) for t in operands)
        if not q.is_nested:
            scores = q.float() @ k.float().mT * options.get("scale", 8**-0.5)
            future = torch.ones_like(scores).triu(1).bool() & options.get("is_causal", False)
            return (scores.masked_fill(future, -torch.inf).softmax(3) @ v.float()).to(dtype)
        return F.scaled_dot_product_attention(q, k, v, **options)

    parts = [sequences(17, lengths=n, dtype=dtype) for n in (LONG, keys, keys)]
    _, names = calls_of(lambda: check(attend, *parts))
    assert names == [FORWARD, BACKWARD] * flash


def on_both_devices(attend, *arguments):
    """Holds values and gradients against the CPU's, and says which of ATen's kernels ran."""

    def step(move):
        moved = [move(a).requires_grad_(a.is_floating_point()) for a in arguments]
        output = attend(*moved)
        return output, *torch.autograd.grad(output.sin().sum(), moved[:2])

    got, names = calls_of(lambda: step(torch.Tensor.clone))
    torch.testing.assert_close(
        got, step(torch.Tensor.cpu), atol=3e-2, rtol=1e-2, check_device=False
    )
    return names


def operands():
    queries, keys = torch.randn(sum(LONG), 4, 8).half(), torch.randn(sum(OTHER), 2, 8).half()
    return queries, keys, offsets_of(LONG), offsets_of(OTHER)


@pytest.mark.parametrize(("left", "right"), [(2, None), (None, 3), (1, 0), (None, 0), (200, 5)])
def test_flash_gets_the_windows(left, right):
    def attend(q, k, *offsets):
        options = {"window_left": left, "window_right": right, "align_end": True}
        return ops.attention(q, k, k, *offsets, **options)

    assert on_both_devices(attend, *operands()) == [FORWARD, BACKWARD]


@pytest.mark.parametrize("flash", [True, False])
def test_backward_follows_the_route_of_forward(flash):
    def allowing(allowed):
        return sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * allowed])

    def step():
        q, k, *offsets = operands()
        with allowing(flash):
            output = ops.attention(q.requires_grad_(), k, k, *offsets)
        with allowing(not flash):
            output.sum().backward()

    assert calls_of(step)[1] == [FORWARD, BACKWARD] * flash


def test_our_backward_pass_can_follow_flash():
    def attend(q, k, *offsets):
        output, logsumexp = ops.attention_with_logsumexp(q, k, k, *offsets)
        return output + logsumexp.clamp_min(-9)[..., None] / 8

    assert on_both_devices(attend, *operands()) == [FORWARD]


@pytest.mark.parametrize("bound", [None, 128])
def test_flash_needs_a_bound_on_plain_offsets(bound):
    """Without one, each of many sequences would get enough blocks for all the rows."""
    rows, offsets = torch.randn(70 * 128, 1, 8).half(), offsets_of([128] * 70)
    options = {"window_left": 0, "causal": True, "max_seqlen": bound}
    got, names = calls_of(lambda: ops.attention(rows, rows, rows, offsets, offsets, **options))
    assert names == [FORWARD] * (bound is not None)
    torch.testing.assert_close(got, rows)


def test_a_compiled_graph_gives_flash_the_longest_length():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch_jagged.from_lengths(torch.randn(70 * 128, 8).half(), [128] * 70)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    compiled(x)
    got, names = calls_of(lambda: compiled(x))
    assert names == [FORWARD]
    torch.testing.assert_close(got.values(), attend(x).values())


@pytest.mark.parametrize("width", [8, 12])
def test_matmul_reaches_aten(width, device):
    parts = sequences(width, lengths=(3, 0, 9), dtype=torch.bfloat16)
    matrices = torch.randn(3, width, 16).bfloat16()
    _, names = calls_of(lambda: check(lambda x, m: x @ m, parts, matrices))
    able = device.type == "emulated" or torch.cuda.get_device_capability()[0] in (9, 10)
    assert names == ["_grouped_mm"] * 3 * (able and width == 8)


@pytest.mark.parametrize("heads", [(), (3,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("lengths", "width", "fits"),
    [
        ((300, 1, 90), 8, True),
        ((300, 0, 190), 8, False),
        ((30, 9, 4), 8, False),
        (LONG[::2], 7, False),
    ],
)
def test_matmul_reaches_cublas(lengths, width, fits, dtype, heads):
    def product(x, matrices):
        return (x.transpose(1, 2) if heads else x) @ matrices

    parts = [part / 8 for part in sequences(*heads, width, lengths=lengths, dtype=dtype)]
    matrices = torch.randn(len(lengths), *heads, width, 16).to(dtype)
    _, names = calls_of(lambda: check(product, parts, matrices))
    assert names == [aten_stand_ins.CUBLAS] * 3 * fits
