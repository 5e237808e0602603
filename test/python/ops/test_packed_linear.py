"""The primitives behind freeze, against ATen's ops."""

import pytest
import torch
import torch.nn.functional as F

ops = torch.ops.jagged
ERROR = {torch.float32: 1e-6, torch.bfloat16: 1e-2, torch.int8: 2e-2}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def assert_near(got, want, dtype):
    assert got.shape == want.shape
    assert (got - want).norm() <= ERROR[dtype] * want.norm()


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [1, 7, 210])
def test_a_product_with_its_epilogue(dtype, activation, rows):
    x, weight, bias, residual = map(torch.randn, [(rows, 70), (33, 70), (33,), (rows, 33)])
    (got,) = ops._packed_linear(x, [weight], [bias], dtype, activation, residual)
    assert_near(got, ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual, dtype)


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("rows", [1, 210])
def test_a_gate_after_a_norm(dtype, is_centred, rows):
    x, first, second, scale = map(torch.randn, [(rows, 70), (90, 70), (90, 70), (70,)])
    norm = (F.layer_norm if is_centred else F.rms_norm)(x, (70,), scale, eps=0.1)
    settings = {"norm_weight": scale, "norm_eps": 0.1, "is_centred": is_centred, "keeps_norm": True}
    got, kept = ops._packed_linear(
        x, [first, second], [None, None], dtype, "silu", is_gated=True, **settings
    )
    want = F.silu(norm @ first.T) * (norm @ second.T)
    assert (got - want).norm() <= 2 * ERROR[dtype] * want.norm()
    torch.testing.assert_close(kept, norm)
    assert torch.equal(kept, ops._row_norm(x, scale, None, 0.1, is_centred))


@pytest.mark.parametrize("dtype", ERROR)
def test_a_row_gets_one_result_in_any_batch(dtype):
    x, weight = torch.randn(200, 300), torch.randn(70, 300)
    x[::3, 5] *= 50
    (whole,) = ops._packed_linear(x, [weight], [None], dtype)
    for count in (1, 2, 5, 13):
        (part,) = ops._packed_linear(x[:count], [weight], [None], dtype)
        assert torch.equal(part, whole[:count])


@pytest.mark.parametrize("rows", [1, 11, 100])
def test_weights_that_came_from_bfloat16_keep_float32s_result(rows):
    x, short, other = torch.randn(rows, 80), torch.randn(70, 80).bfloat16(), torch.randn(70, 80)
    full = torch.cat([short.float(), other[:1]])
    got = ops._packed_linear(x, [short.float(), other], [None, None], torch.float32)
    assert torch.equal(got[0], ops._packed_linear(x, [full], [None], torch.float32)[0][:, :-1])
    assert_near(got[1], x @ other.T, torch.float32)


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_of_one_sign_do_not_overflow(sign):
    x, weight = 1 + torch.rand(7, 200) / 100, sign * (1 + torch.rand(40, 200))
    assert_near(ops._packed_linear(x, [weight], [None], torch.int8)[0], x @ weight.T, torch.int8)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_product_gives_its_activations_slopes(activation):
    x, weight, bias, factor = map(torch.randn, [(50, 20), (37, 20), (37,), (50, 37)])
    got, slopes = ops._fused_linear(x, weight, bias, activation, factor, True)
    before = F.linear(x, weight, bias).double().requires_grad_()
    want = ACTIVATIONS[activation](before)
    torch.testing.assert_close(got, (want * factor).float())
    torch.testing.assert_close(slopes, torch.autograd.grad(want.sum(), before)[0].float())


def test_large_features_cost_int8_no_precision():
    x, weight = torch.randn(9, 256), torch.randn(40, 256)
    x[:, 3], x[:4, 200], weight[:, 3], weight[:, 200] = 1e4, -300, 0, 1e-3
    assert_near(ops._packed_linear(x, [weight], [None], torch.int8)[0], x @ weight.T, torch.int8)


@pytest.mark.parametrize("shape", [(5, 22), (2, 1, 3, 4, 64)])
def test_rotation(shape):
    x = torch.randn(*shape[:-1], 2 * shape[-1])[..., : shape[-1]]
    cos, sin = torch.randn(2, *shape[-2:])
    a, b = x.chunk(2, -1)
    torch.testing.assert_close(ops._rotary(x, cos, sin), x * cos + torch.cat([-b, a], -1) * sin)


def test_refusals():
    x, weight = torch.ones(2, 4), torch.ones(3, 4)
    with pytest.raises(RuntimeError, match=r"a bias must be .* shape \[3\].* got shape \[4\]"):
        ops._packed_linear(x, [weight], [torch.ones(4)], torch.float32)
    with pytest.raises(TypeError, match="but got Half"):
        ops._packed_linear(x, [weight], [None], torch.float16)
    with pytest.raises(RuntimeError, match=r"even number.*\[2, 3\]"):
        ops._rotary(*[torch.ones(2, 3)] * 3)
