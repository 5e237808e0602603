"""Batches of images that differ in height and in width."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_jagged

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
SIZES = {
    "both differ": [(9, 14), (16, 8), (11, 11)],
    "large": [(70, 64), (41, 90)],
    "widths differ": [(8, 9), (8, 13)],
    "all agree": [(8, 9), (8, 9)],
    "one image": [(10, 9)],
}


def images(sizes=SIZES["both differ"]):
    return [torch.randn(3, *size, dtype=torch.float64) for size in sizes]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 3, padding=1), nn.ConvTranspose2d(4, 2, 2, 2)
        self.out = nn.Conv2d(6, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        skip = F.instance_norm(self.down(x))
        x = self.up(F.max_pool2d(skip, 2))
        x = F.pad(x, (0, skip.size(3) - x.size(3), 0, skip.size(2) - x.size(2)))
        return self.out(torch.cat([skip, x], 1))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 8, 3, 3))
        self.first = nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, x):
        x = self.patches(x)
        x = (x + F.interpolate(self.places, x.shape[2:], mode="bicubic")).flatten(2).mT
        return self.layer(torch.cat([self.first.expand(len(x), -1, -1), x], 1))[:, 0]


def resnet():
    block = Residual(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    stem = nn.Conv2d(3, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def convnext():
    mixer = ChannelsLast(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU())
    return nn.Sequential(
        nn.Conv2d(3, 4, 2, 2), Residual(nn.Conv2d(4, 4, 7, padding=3, groups=4), mixer)
    )


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("make", [resnet, convnext, UNet, ViT])
def test_models_match_the_loop(make, sizes):
    model, batch = make().double().eval(), images(SIZES[sizes])
    results = model(torch_jagged.collate(batch)).unbind(), [model(x[None])[0] for x in batch]
    got, want = (
        (list(own), torch.autograd.grad(sum(y.sin().sum() for y in own), list(model.parameters())))
        for own in results
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("channels", [4, 96], ids=["one product", "one convolution"])
@pytest.mark.parametrize("sizes", ["both differ", "widths differ"])
@pytest.mark.parametrize("options", [(3, 1, 1), (1, 1, 0), ((2, 3), (2, 1), (0, 2))], ids=str)
def test_float32_convolution(options, sizes, channels):
    layer = nn.Conv2d(channels, channels, *options)
    batch = [torch.randn(channels, *size, requires_grad=True) for size in SIZES[sizes] * 8]
    results = layer(torch_jagged.collate(batch)).unbind(), [layer(x) for x in batch]
    got, want = (
        (list(own), torch.autograd.grad(sum(y.sin().mean() for y in own), [*batch, layer.weight]))
        for own in results
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("size", "stride", "dilation"), [(1, 2, 1), (1, 1, 1), (3, 2, 2)])
@pytest.mark.parametrize("heights", [(), (1,), (7,), (5, 6)], ids=str)
def test_float32_convolution_along_one_ragged_dim(heights, size, stride, dilation):
    kind = [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(heights)]
    layer = kind(8, 5, size, stride, size - 1, dilation)
    batch = [torch.randn(8, *heights, n) for n in (5, 12, 9)]
    results = layer(torch_jagged.collate(batch)).unbind(), [layer(x) for x in batch]
    got, want = (
        (list(own), torch.autograd.grad(sum(y.sin().mean() for y in own), list(layer.parameters())))
        for own in results
    )
    torch.testing.assert_close(got, want)


def test_autocast_treats_a_small_convolution_as_it_does_a_dense_one():
    batch, weight = [torch.randn(3, 5), torch.randn(3, 8)], torch.randn(4, 3, 2)
    options = (None, [1], [0], [1], False, [0], 1)
    with torch.autocast("cpu"):
        got = torch.convolution(torch_jagged.collate(batch), weight, *options)
        torch.testing.assert_close(got[1], torch.convolution(batch[1][None], weight, *options)[0])


def test_batch_norm_counts_real_pixels_only():
    norm, batch = nn.BatchNorm2d(3).double(), images()
    twin = copy.deepcopy(norm)
    got = norm(torch.nested.nested_tensor(batch, layout=torch.jagged))
    want = twin(torch.cat([x.flatten(1) for x in batch], 1)[None, :, None])
    torch.testing.assert_close(torch.cat([y.flatten(1) for y in got.unbind()], 1), want[0, :, 0])
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sizes", SIZES)
def test_padding_there_and_back(sizes, side):
    batch = [x.requires_grad_() for x in images(SIZES[sizes])]
    padded, mask = torch_jagged.to_padded(torch_jagged.collate(batch), -1, side=side, dims=(2, 3))
    assert padded.shape[2:] == tuple(map(max, zip(*SIZES[sizes], strict=True)))
    assert torch.equal(padded != -1, mask[:, None].expand_as(padded))
    assert mask[:, -(side == "left"), -(side == "left")].all()
    back = torch_jagged.from_padded(padded, mask)
    torch.testing.assert_close(list(back.unbind()), batch)
    assert all(g.eq(1).all() for g in torch.autograd.grad(back.sum(), batch))


def test_padding_with_the_channels_last():
    x = torch_jagged.collate([image.permute(1, 2, 0) for image in images()])
    padded, mask = torch_jagged.to_padded(x, width=20, dims=(1, 2))
    assert (padded.shape, mask.shape) == ((3, 20, 20, 3), (3, 20, 20))
    assert torch.equal(torch_jagged.from_padded(padded, mask), x)


def test_masks_that_cannot_be_read():
    padded, mask = torch.zeros(2, 3, 3, 3), torch.ones(2, 3, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match="Choose with `dims`"):
        torch_jagged.from_padded(padded, mask)
    mask[1, 1, 1] = False
    with pytest.raises(ValueError, match="mask 1 is not"):
        torch_jagged.from_padded(padded, mask, dims=(2, 3))
    with pytest.raises(ValueError, match="must name each ragged dim"):
        torch_jagged.to_padded(torch_jagged.collate(images()), dims=(2,))


def test_storage(tmp_path):
    x, file = torch_jagged.collate(images()), io.BytesIO()
    torch.save(x, file)
    torch_jagged.save_safetensors({"x": x}, tmp_path / "x")
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x)
    assert torch.equal(torch_jagged.load_safetensors(tmp_path / "x")["x"], x)


@pytest.mark.parametrize("sizes", SIZES)
def test_images_meet_their_masks(sizes):
    batch = images(SIZES[sizes])
    masks = [image.argmax(0) for image in batch]
    x, mask = torch_jagged.collate(list(zip(batch, masks, strict=True)))

    def results(x, mask):
        logits = F.conv2d(x, torch.eye(3).double()[..., None, None])
        joined = torch.cat([x * mask[:, None], mask[:, None].double()], 1)
        return F.cross_entropy(logits, mask, reduction="none"), joined

    for i, pair in enumerate(zip(batch, masks, strict=True)):
        want = results(*(t[None] for t in pair))
        torch.testing.assert_close([y[i] for y in results(x, mask)], [y[0] for y in want])


def test_patches_and_global_pooling():
    def results(x):
        batch, _, height, width = x.shape
        grid = x.reshape(batch, 3, height // 2, 2, width // 4, 4).permute(0, 2, 4, 3, 5, 1)
        return grid.reshape(batch, -1, 24), F.avg_pool2d(x, x.shape[2:])

    batch = images([(4, 8), (6, 4), (2, 12)])
    got = results(torch_jagged.collate(batch))
    for i, image in enumerate(batch):
        torch.testing.assert_close([y[i] for y in got], [y[0] for y in results(image[None])])


def test_padding_one_later_dim_needs_its_name():
    x = torch_jagged.collate([torch.ones(2, 2), torch.ones(2, 1)])
    with pytest.raises(ValueError, match="name the dims"):
        torch_jagged.to_padded(x)
    padded, mask = torch_jagged.to_padded(x, dims=[2])
    assert torch.equal(torch_jagged.from_padded(padded, mask, dims=[2]), x)


def layers():
    weight, each = torch.randn(3, 3, 3, 3).double(), torch.rand(3).double() + 0.5
    return {
        "batch norm": lambda x: F.batch_norm(x, each, each, each, each),
        "batch norm in training": lambda x: F.batch_norm(x, None, None, each, each, True),
        "group norm": lambda x: F.group_norm(x, 1, each, each),
        "instance norm": F.instance_norm,
        "convolution": lambda x: F.conv2d(x, weight, padding=1),
        "1x1 convolution": lambda x: F.conv2d(x, weight[..., :1, :1]),
        "transposed convolution": lambda x: F.conv_transpose2d(x, weight),
        "max pool": lambda x: F.max_pool2d(x, 2, 1, 1),
        "average pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
        "interpolation": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        "prelu": lambda x: F.prelu(x, each),
        "softmax": lambda x: x.softmax(1),
    }


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("sides", [((4, 5), (2, 6)), ((1, 5), (1, 6)), ((5, 1), (6, 1))], ids=str)
@pytest.mark.parametrize("name", layers())
def test_a_gradient_means_the_same_with_any_strides(name, sides, memory):
    x = torch_jagged.collate([torch.randn(3, *own).double() for own in sides])
    x = x.contiguous(memory_format=memory).detach().requires_grad_()
    values = torch_jagged._C.values_view(layers()[name](x))
    grad = torch.randn(values.shape).double()
    want = torch.autograd.grad(values, x, grad, retain_graph=True)
    for order in itertools.permutations(range(grad.dim())):
        strided = torch.empty_permuted(grad.shape, order, dtype=grad.dtype).copy_(grad)
        torch.testing.assert_close(torch.autograd.grad(values, x, strided, retain_graph=True), want)


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2}, {"dilation": 2, "groups": 2}])
def test_a_long_tape_runs_in_pieces(options):
    layer = nn.Conv2d(2, 4, 3, **options).double()
    samples = [torch.randn(2, 5 + i % 5, 5 + i % 7).double().requires_grad_() for i in range(400)]
    leaves = [*layer.parameters(), *samples]
    with torch.profiler.profile(record_shapes=True) as profile:
        got = layer(torch_jagged.collate(samples))
    calls = [
        event.input_shapes[0] for event in profile.events() if event.name == "aten::convolution"
    ]
    assert max(shape[-1] for shape in calls if shape) < 600
    want = [layer(x) for x in samples]
    torch.testing.assert_close(list(got.unbind()), want)
    losses = got.sin().sum(), sum(y.sin().sum() for y in want)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_to_padded_needs_the_dims_of_images_whatever_their_sizes():
    x = torch_jagged.collate(images())
    with pytest.raises(ValueError, match="name the dims that the mask should cover"):
        torch_jagged.to_padded(x)
