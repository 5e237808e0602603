"""One-line programs on jagged tensors, by family.

x, y: (B, j, 6) with equal lengths.  z: the same with other lengths.  s: (B, j).
i: (B, j) integers under 6.  c: dense (B, 6).  m: dense (B, 6, 6).  w: a (9, 6) weight.
h(x): (B, 2, j, 3).  p: x @ z.mT, with two ragged dims.  j and k: the ragged sizes of x and z.
g: images, of shape (B, 2, j, k).
"""


def lines(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" ; ")]


# These hold for empty sequences too.
POINTWISE = lines("""
x + y ; x * 2 - y ; x / (y.abs() + 1) ; 1 - x ; x + w[0] ; x * s[..., None] ; x + w[None, :1]
x + c[:, None] ; c[:, None] - x ; x - c[:, None] ; c[:, None] * x ; x / (c[:, :1, None].abs() + 1)
s[..., None] * c[:, None] ; torch.add(x, c[:, None], alpha=2) ; h(x) * c.view(-1, 2, 1, 3)
x.mT + c[..., None] ; torch.addcmul(x, y, c[:, None], value=2) ; torch.lerp(c[:, None], x, y)
torch.where(x > 0, x, c[:, None]) ; torch.where(s[..., None] > 0, 1.0, y) ; x.clamp(y, y + 1)
x.masked_fill(y > 0, 2) ; c[:, None].masked_fill(x > 0, 0) ; torch.max(x, y) ; x.atan2(y)
torch.complex(x, y).abs() ; (torch.complex(x, y).conj() * c[:, None]).imag ; x.isclose(y)
torch.view_as_real(torch.complex(x, y).sum(1)) ; i.float() / 2 ; i // 2 ; (i > 2) & (s > 0) ; i << 1
F.gelu(x) ; F.hardswish(x) ; F.logsigmoid(x) ; F.softplus(x) ; F.leaky_relu(x) ; F.mish(x)
F.rrelu(x) ; F.glu(x) ; F.prelu(x.mT, w[0]) ; F.softmin(x, 1) ; F.dropout(x, 0.5, False)
F.embedding(i, w) ; w[i] ; w[i, i] ; F.one_hot(i, 6) ; torch.bucketize(s, w[0].sort().values)
x.float() ; x.to(y) ; c.type_as(x) ; torch.zeros_like(x) + x ; torch.full_like(i, 3)
x.new_ones(x.shape) + x ; x.clone() ; x.contiguous() ; x.detach() * x
torch.isin(i, torch.arange(3))
""")

SHAPES = lines("""
h(x).flatten(0, 1).sin().unflatten(0, (len(x), 2))
x.mT ; x.permute(0, 2, 1) ; h(x).movedim(2, 3) ; x[:, None] ; x[..., None].squeeze(-1)
x[:, None, :, None].squeeze((1, 3)) ; x.flatten(1) ; x.mT.flatten(1) ; h(x).flatten(1, 2)
h(x).flatten(2) ; h(x).transpose(1, 2).flatten(2) ; x.unflatten(2, (3, 2))
x.reshape(len(x), j, 2, 3) ; x.reshape(len(x), 3, j, 2) ; x.reshape(len(x), j * 2, 3)
x.flatten(1).reshape_as(x) ; x.reshape(-1, 6).reshape(len(x), j, 6) ; x.reshape(-1, 6).view_as(x)
x.reshape(len(x) * j, 6).view(x.shape)
h(x).reshape(len(x) * 2, j, 3).mul(2).reshape(len(x), 2, j, 3) ; s[..., None].expand(-1, -1, 3)
c[:, None].expand_as(x) ; w[0].expand(x.shape) ; c[:, None].expand(-1, j, -1)
c[:, None].repeat(1, j, 1) ; x.transpose(0, 1).mul(w[0]).transpose(0, 1)
x.permute(2, 0, 1).softmax(2).permute(1, 2, 0) ; F.linear(x.transpose(0, 1), w).transpose(0, 1)
x.transpose(0, 1).sum(0) ; x.tril() ; x.mT.triu(1) ; (x.transpose(0, 1) @ w[:6]).transpose(0, 1)
F.pad(x.transpose(0, 1), (1, 2)).transpose(0, 1) ; (x.transpose(0, 1) + c).transpose(0, 1)
s.t().index_select(0, torch.arange(0)).t() ; x.transpose(0, 1)[1:].transpose(0, 1)
torch.hstack([x, z]) ; torch.dstack([x, y]) ; torch.atleast_3d(s) ; torch.transpose_copy(x, 1, 2)
torch.slice_copy(x, 1, 1) ; g.contiguous(memory_format=torch.channels_last)
torch._foreach_mul([x, z], 2) ; torch._foreach_add([x, z], [y, z], alpha=2)
x.unflatten(2, (2, 3)).tril() ; x.diagonal(1, 1, 2) ; x.unflatten(2, (2, 3)).diagonal(0, 2, 3)
""")

SLICING = lines("""
x[:, 1:] ; x[:, :-1] ; x[:, -3:] ; x[:, ::2] ; x[:, 1:-1:3] ; x[:, 5:2] ; x[:, :] ; x[:, :j]
x[:, j // 2 :] ; h(x)[:, :, 1:] ; x[..., 1::2] ; x[..., -1] ; h(x)[:, 1] ; x.split([2, 4], 2)
x.chunk(3, -1) ; x.unbind(2) ; x.tensor_split(4, 2) ; x[..., [0, 3]] ; x[..., w[0] > 0]
h(x)[:, [1, 0, 1]] ; x.index_select(2, torch.arange(2)) ; x.gather(2, i[..., None])
x.scatter(2, i[..., None], 1.5) ; x.scatter_add(2, i[..., None], y[..., :1])
x.gather(1, y.argsort(1)) ; x.take_along_dim(s.argsort(1)[..., None], 1) ; c.gather(1, i)
x.take_along_dim(-1 - s.argsort(1)[..., None], 1) ; x.narrow(2, torch.tensor(1), 2)
x.unsafe_chunk(2, 2) ; torch.linalg.diagonal(p)
x.scatter(1, y.argsort(1), y) ; c.scatter_add(1, i, s)
m.scatter_reduce(1, i[..., None].expand_as(x), x, "amax")
x.masked_select(y > 0)[None] if not x.is_nested else x.masked_select(y > 0)
x.masked_scatter(y > 0, torch.ones(999).to(x)) ; torch.cat([x, z], 1)
torch.cat([m, x, z, c[:, None]], 1) ; torch.cat([x, s[..., None]], 2) ; torch.cat([h(x), h(z)], 2)
torch.cat([i, s], 1) ; torch.stack([x, y], 1) ; torch.stack([x, y], -1) ; x.repeat(1, 2, 2)
x.tile(2) ; x.repeat_interleave(2, 1) ; x.repeat_interleave(2, 2) ; x.flip(1) ; x.flip(1, 2)
x.roll(2, 1) ; x.roll((-1, 1), (1, 2)) ; x.roll(4) ; F.pad(x, (1, 0, 2, 1), value=3)
F.pad(i, (0, 1), value=-100) ; x.diff(dim=1) ; x.diff(2, 2) ; x.diff(dim=1, prepend=c[:, None])
x.index_fill(2, torch.arange(2), 0) ; x.unfold(2, 2, 2) ; x.tensor_split(3, 1)
x.tensor_split([1, j // 2 + 1], 1)
""")

REDUCTIONS = lines("""
x.sum(1) ; x.sum(1, keepdim=True) ; x.sum((1, 2)) ; x.sum(2) ; h(x).sum((1, 2), keepdim=True)
h(x).sum((1, 3)) ; s.sum(1) ; i.sum(1) ; (i > 2).sum(1) ; i.sum(1, dtype=torch.int32)
x.sum(1, dtype=torch.float64) ; x.prod(1) ; x.relu().prod(1)
x.masked_fill(y > 0, torch.nan).nansum(1) ; (x > 0).any(1) ; (x > -1).all((1, 2))
i.count_nonzero(1) ; x.norm(dim=1) ; x.norm(p=1, dim=(1, 2)) ; torch.linalg.vector_norm(x, 3, 1)
torch.linalg.norm(x, dim=2) ; x.logsumexp(1) ; x.softmax(1) ; x.log_softmax(1) ; s.softmax(1)
h(x).softmax(2) ; x.mT.contiguous().softmax(2) ; x.softmax(2) ; x.softmax(1, dtype=torch.float64)
x.cumsum(1) ; i.cumsum(1) ; x.cumsum(2) ; x.cumprod(1) ; x.relu().cumprod(1) ; x.logcumsumexp(1)
x.cummax(1) ; i.cummin(1) ; x.sort(dim=1, stable=True) ; i.sort(dim=1, descending=True, stable=True)
F.normalize(x, dim=1) ; F.cosine_similarity(x, y, 2) ; F.layer_norm(x, (6,), w[0], w[1])
F.rms_norm(x, (6,), w[0])
""")

PRODUCTS = lines("""
x @ w.T ; x @ w[0] ; x @ m ; x.bmm(m) ; m @ x.mT ; w @ x.mT ; w[0] @ x.mT ; x.mT @ y
x @ c[..., None] ; h(x) @ m.view(-1, 2, 3, 6) ; h(x).mT @ h(y) ; h(x) @ m[:, None, :3]
m.view(-1, 2, 6, 3) @ h(x).mT ; h(x) @ w.view(2, 3, 9)
x.unflatten(2, (2, 3)) @ y.unflatten(2, (3, 2)) ; x.unflatten(2, (1, 6)) @ m[:, None]
F.linear(x, w, w[:, 0]) ; torch.baddbmm(y, x, m, beta=2, alpha=3) ; torch.linalg.vecdot(x, y)
torch.einsum("bnd,bd->bn", x, c) ; torch.einsum("bnd,bne->bde", x, y)
torch.einsum("bn,bnd->bd", s, x) ; torch.einsum("bnd,ed,bn->be", x, w, s)
torch.einsum("...nd,...md->...nm", h(x), h(z)) ; torch.einsum("bnd->bdn", x)
torch.einsum("bnhd,bmhd->bhnm", x.unflatten(2, (2, 3)), z.unflatten(2, (2, 3)))
""")

TWO_RAGGED = lines("""
p ; p.mT ; p * p.mT.mT + c[:, :1, None] ; p + (z @ x.mT).mT ; p * s[..., None]
p + z[..., 0][:, None] ; p.tril() ; p.mT.triu(1) ; x[:, :, None] - z[:, None]
x[:, None] * z[:, :, None] ; p.softmax(2) ; p.softmax(1) ; p.sum(1) ; p.sum(2, keepdim=True)
p.sum((1, 2)) ; p.cumsum(1) ; p @ z ; p.mT @ x ; x.mT @ p ; z.mT @ p.mT ; p @ p.mT
(h(x) @ h(z).mT).softmax(-1) @ h(z) ; (h(x) @ h(z).mT).sum(1) ; p[:, 1:] ; p[..., ::2] ; p.flip(1)
p.flatten(1) ; p.mT.flatten(1) ; torch.cat([p, p], 1) ; torch.cat([p, x], 2)
F.pad(p, (1, 0, 0, 2)) ; torch.stack([p, p], 1) ; p.diagonal(-1, 1, 2) ; p.masked_fill(p > 0, 0)
p.gather(2, p.argsort(2)) ; torch.cdist(x, z) ; torch.cdist(x, m, p=1)
torch.cdist(x, z, compute_mode="use_mm_for_euclid_dist") ; F.linear(x[:, :, None] + z[:, None], w)
s[..., None].expand(-1, -1, z.size(1)) ; p - p[:, :1] ; p[..., -1:] * p ; p[:, -1:, :1] + p
g[:, :, -1:] / (g.abs() + 1) ; p * s[:, :1, None] ; torch.where(p[:, :1] > 0, p[..., :1], p)
(h(x).reshape(len(x) * 2, j, 3) @ h(z).flatten(0, 1).mT).view(len(x), 2, j, z.size(1))
""")

RAGGED_SIZE = lines("""
x + w[torch.arange(j)] ; x + w[torch.arange(j)[None]] ; s * torch.arange(j)
x * torch.arange(j)[:, None] ; s + torch.arange(j).unsqueeze(0) ; torch.arange(j).expand(len(x), -1)
torch.arange(j)[None].repeat(len(x), 1) ; x[:, 1::2] * torch.arange(1, j + 1, 2)[: j // 2, None]
p + (torch.arange(j)[:, None] - torch.arange(z.size(1))[None])
x * torch.outer(torch.arange(j).to(x), w[0]).cos()
x * torch.einsum("n,d->nd", torch.arange(j).to(x), w[0])
(x @ y.mT).masked_fill(torch.ones(j, j, dtype=torch.bool).triu(1), 0)
s * (torch.arange(j)[None] < (c[:, :1] > 0) * 3)
h(x) * (w[:2, :1, None] * torch.arange(j)[:, None]) ; x * j ; j - i ; c * (j + 1)
x[torch.arange(len(x))[:, None], torch.arange(j).flip(0)]
F.embedding(i, w.detach().clone(), max_norm=1) ; torch.zeros(x.shape) + x
torch.full((len(x), j), 2) * s ; x.new_zeros(len(x), j, 2) ; c.new_ones(len(x), j)
s + torch.ones(j) ; x + w[:j] ; x + w[9 - j :] ; p * (w @ w.T)[:j, 9 - k :] ; x + w[None][:, :j]
x[:, ::2] * w[:j:2] ; x * w.narrow(0, 0, j) ; F.pad(x, (0, 0, 0, -j % 4)) ; F.pad(p, (j, 0, 0, k))
p.tril(k - j) ; p * torch.ones(j, k).triu(j - k) ; p + torch.eye(j, k) ; x + w[:1].expand(j, 6)
s + torch.linspace(-1, 1, j) ; s * torch.arange(j - 1, -1, -1) ; s * torch.arange(0, j / 2, 0.5)
x[:, torch.arange(j).flip(0)] ; x * (j + 1) ** -0.5 ; x / (j + torch.tensor(3)) ; x.clamp(max=j / 4)
x.masked_fill(y > 0, j) ; torch.where(x > 0, x, j) ; torch.full_like(i, j)
s * torch.hann_window(j) ; x.mT.index_select(2, torch.arange(0, j, 1.5).long())
x + w.index_select(0, torch.arange(j)) ; s * c.index_select(1, torch.arange(j) % 6)
h(x).reshape(1, len(x) * 2, j, 3).reshape(1, -1, 3).cos().view(1, len(x) * 2, j, 3).view(h(x).shape)
p * torch.meshgrid(torch.arange(j), torch.arange(k), indexing="ij")[1]
""")

ATTENTION = lines("""
sdpa(h(x), h(y), h(x)) ; sdpa(h(x), h(z), h(z), scale=0.3) ; sdpa(h(x), h(z), h(z), is_causal=True)
sdpa(x, z, z[..., :2]) ; sdpa(h(x), h(y)[:, :1], h(y)[:, 1:], enable_gqa=True)
sdpa(h(m), h(x), h(y)) ; sdpa(h(x), h(m), h(m)) ; sdpa(h(m), h(x), h(y), (s > 0)[:, None, None])
sdpa(h(z), h(x), h(y), s[:, None, None]) ; sdpa(h(x), h(z), h(z), p[:, None].detach())
sdpa(h(x), h(z), h(z), h(y) @ h(z).mT) ; sdpa(h(x), h(z), h(z), p[:, None] > 0)
sdpa(m, x, y, (m @ x.mT).detach()) ; sdpa(x, y, y, torch.ones(j, j, dtype=torch.bool).tril())
""")

# These need two rows or more in every sequence.
NEED_ROWS = lines("""
x[:, j - 1] ; h(x)[..., j // 2, 1:] ; x[:, None, -j, [0, 2]] ; p[:, j - 1, k // 2] ; x + w[j - 1]
x[..., j % 6] ; x * w.view(3, 3, 6)[0, j % 3] ; x + w.view(3, 3, 6)[:1, -1 - j % 3]
x[:, j - 1, j % 6] ; x.permute(1, 2, 0)[j - 1, j % 6] ; x.permute(1, 2, 0)[j - 1, : j % 6].T
x.select(2, j % 6) ; x + torch.select(input=w, dim=-2, index=j) ; g[:, j % 2, j - 1, k - 1]
x * w[j - 1, k % 6] ; x * w[None][:, :4, j % 6].sum()
x + w.T[None].select(2, j - 1) ; x * w[None, j - 2, :1] ; p[:, :1] * p[..., :1]
x[:, 0] ; x[:, -1] ; x.select(1, j - 1) ; h(x)[:, :, 1] ; x[:, [1, -1]]
h(x)[:, :, torch.tensor([[0], [1]])] ; x.narrow(1, -2, 2) ; x - x[:, :1] ; x[:, :1].squeeze(1)
torch.masked.median(x, 1, mask=x > x[:, :1] - 1)
x[:, :1].expand(-1, 3, -1) ; x.split([1, j - 1], 1) ; x.chunk(2, 1)
x.gather(1, (c[:, None] > 0).long()) ; x.index_select(1, torch.tensor([1, 1]))
F.pad(x.mT, (1, 1), "reflect") ; F.pad(x.mT, (3, 1), "replicate") ; F.pad(x.mT, (2, 1), "circular")
F.pad(x.mT, (-1, 1), "circular") ; F.pad(x.mT, (-(j // 2), 1), "circular")
F.pad(x, (0, 0, -1, 2)) ; x.mean(1) ; h(x).mean((2, 3)) ; x.masked_fill(y > 0, torch.nan).nanmean(1)
x.amax(1) ; x.amin((1, 2)) ; x.relu().amax(1) ; i.amax(1) ; x.aminmax(dim=1)[0].detach() ; x.max(1)
x.min(1, keepdim=True) ; x.argmax(1) ; i.argmin(1) ; x.var(1) ; x.std(1, unbiased=False)
torch.var_mean(x, (1, 2)) ; x.norm(p=torch.inf, dim=1) ; x.median(1)
x.masked_fill(y > 1, torch.nan).median(1).values.nan_to_num() ; x.nanmedian(1) ; x.kthvalue(2, 1)
x.double().quantile(0.3, 1) ; x.double().nanquantile(0.5, 1, interpolation="lower")
i.mode(1).values ; x.topk(2, 1) ; s.topk(1, 1, largest=False) ; x.topk(2, 2) ; x.sum(1) / j ; x / j
s * (torch.arange(j) / j) ; p.amax(1).mean(1) ; p.min(2) ; p.topk(1, 2) ; p[:, 0]
F.layer_norm(x, x.shape[1:]) ; F.rms_norm(x, x.shape[1:]) ; F.layer_norm(h(x), h(x).shape[2:])
F.layer_norm(x.mT, (j,)) ; F.layer_norm(p, p.shape[1:]) ; F.group_norm(x.mT, 2, w[0], w[1])
F.instance_norm(x.mT) ; F.batch_norm(x.mT, w[0].detach(), w[1].detach().abs())
F.cosine_similarity(x, y, 1) ; F.conv1d(x.mT, w.view(3, 6, 3), w[0, :3], padding=1)
F.conv1d(x.mT, w.view(6, 3, 3), stride=2, padding=2, dilation=2, groups=2)
F.conv1d(x.mT, w[:8].view(2, 6, 4), padding="same") ; F.conv1d(x.mT, w[:2].view(1, 6, 2), stride=3)
F.conv2d(x[:, None], w.view(6, 1, 3, 3), stride=2, padding=1)
F.conv_transpose1d(x.mT, w.view(6, 3, 3), stride=2) ; F.max_pool1d(x.mT, 2)
F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True) ; F.max_pool1d(x.mT, 2, return_indices=True)
F.avg_pool1d(x.mT, 2, 1) ; F.avg_pool1d(x.mT, 3, 2, 1, True)
F.avg_pool1d(x.mT, 3, 2, 1, True, False) ; F.avg_pool1d(x.mT, 2, ceil_mode=True)
F.adaptive_avg_pool1d(x.mT, 3) ; F.adaptive_max_pool1d(x.mT, 2, True)
F.interpolate(x.mT, scale_factor=1.5) ; F.interpolate(x.mT, 4, mode="linear")
F.interpolate(z.mT, j, mode="linear", align_corners=True) ; F.embedding_bag(i, w, mode="max")
F.embedding_bag(i, w, mode="sum", per_sample_weights=s)
F.cross_entropy(x.mT, i, w[0].detach().abs(), reduction="none")
F.cross_entropy(s, (c[:, 0] > 0).long(), reduction="none", label_smoothing=0.1)
F.cross_entropy(s, y[..., 0].softmax(1), reduction="none")
F.triplet_margin_loss(x, y, c[:, None].expand_as(x), reduction="none")
sdpa(x[:, None], h(torch.cat([z, z], 2)), z[:, None]) ; torch.searchsorted(s.sort(1).values, c)
torch.masked.mean(x, 1, mask=y > y.amin(1, True)) ; torch.masked.sum(x, 1, mask=y > 0)
torch.masked.softmax(x, 1, mask=(s > s.amin(1, True))[..., None])
x.masked_fill(y == y.amax(1, True), torch.nan).nanmean(1) ; x.unfold(1, 2, 2) ; g.mean((2, 3))
F.conv2d(g, w.view(3, 2, 3, 3), w[0, :3], padding=1) ; F.conv2d(g, w[:2].view(6, 2, 1, 1))
F.conv2d(g, w[:2].view(2, 1, 3, 2), None, (2, 1), 2, (1, 2), 2) ; F.max_pool2d(g, 3, 2, 1)
F.conv2d(g, w[:4].view(3, 2, 2, 2), padding="same") ; F.conv2d(g, w[:1].view(3, 2, 1, 1), stride=2)
F.conv_transpose2d(g, w.view(2, 3, 3, 3), stride=2) ; F.adaptive_avg_pool2d(g, (2, 3))
F.conv3d(h(x)[..., None], w.view(9, 2, 3, 1, 1), padding=1) ; F.adaptive_max_pool2d(g, 2)
F.interpolate(g, scale_factor=2) ; F.interpolate(g, (k, j), mode="bilinear") ; F.group_norm(g, 1)
g + F.interpolate(w[None, None], (j, k), mode="bicubic") ; F.pad(g, (1, 2, 0, 1), "replicate")
F.batch_norm(g, w[0, :2].detach(), w[1, :2].detach().abs()) ; g.flatten(2).mT.mT.reshape(g.shape)
F.unfold(g, 2, padding=1) ; sdpa(h(x), h(y), h(y), scale=j**-0.5)
""")

# The dense ops take no half types.
FULL_PRECISION = lines("""
torch.fft.rfft(x, dim=1).abs() ; torch.fft.fft(x).real
torch.fft.irfft(torch.fft.rfft(s, 2 * j), 2 * j)
torch.fft.fft2(p).imag ; torch.fft.rfft(s, 4).abs() ; torch.fft.fftshift(x, 1)
torch.stft(F.pad(s, (2, 2)), 4, 2, window=w[0, :4], return_complex=True).real
F.avg_pool2d(g, 3, 2, 1, True, False) ; F.avg_pool3d(h(x)[..., None], (2, 2, 1))
torch.linalg.det(x[..., :4].unflatten(2, (2, 2))) ; torch.linalg.cross(x[..., :3], y[..., 3:])
""")

# Statements, after which `t` is the result. It starts as a copy of x in the same layout.
WRITES = lines("""
t.mul_(y) ; t.add_(c[:, None]) ; t.sin_().mul_(t.detach().clone()) ; t[..., :2].mul_(y[..., 2:4])
t.mT[:, 1].zero_() ; h(t)[:, 0].exp_() ; t.masked_fill_(y > 0, 1) ; F.relu(t, inplace=True)
t.copy_(c[:, None]) ; t.cumsum_(1) ; t.tril_() ; t.scatter_add_(2, i[..., None], y[..., :1])
t.fill_(2).mul_(y) ; t[:, 0] = c ; t[:, -1, 2] = 5 ; t[:, 1:] = y[:, :-1] ; t[:, ::2] = w[0]
t[..., 1] = s ; t[:, [0, 1]] = m[:, :2] ; t[..., [1, 4]] = y[..., :2] ; t[y > 0] = 0
t[s > 0] = w[0] ; t[...] = y ; t[:, 1:] += y[:, 1:] ; t[:, 0] *= c ; t[:, 1:, :2] *= 2
t[:, :-1][:, 1:].neg_() ; t[:, None, 0] = c[:, None] ; t.narrow(1, 0, 1).add_(1)
t[y > 0] = j ; t[:, torch.arange(j).flip(0)] = y ; torch._foreach_mul_([t], [y])
t.split([1, j - 1], 1)[1].detach().mul_(2) ; t[:, j // 2] = c ; t[:, -j, :2] = j ; t[:, j - 1] *= 2
t.sub_(y[:, :1]) ; t[..., j % 6].zero_() ; t[..., j % 6] = s
t.permute(1, 2, 0)[j - 1, j % 6] = 1 ; t[:, j - 1, j % 6] += 1
""")

# These treat each sequence alone only inside `batched`.
IN_SCOPE = lines("""
x - x.mean() ; x / x.abs().max() ; x.view(-1, 6).cumsum(0)[None] ; x.flatten().sort().values[None]
x[0].T.mm(y[0])[None] ; torch.addmm(c, x[0], m[0])[None] ; x[0].mv(c[0])[None]
s[0].dot(s[0])[None]
x[s > 0][None] ; x[y > 0][None] ; x[:, s[0] > 0] ; w[i[0]][s[0] > 0][None] ; p[p > 0][None]
x.masked_select(y > 0)[None] ; x.masked_scatter(y > 0, y) ; (y > 0).nonzero()[None]
torch.where(s[0] > 0)[0][None] ; x.take(i) ; x[0, s[0].argmax()][None] ; x[0, i % j, i]
x.index_select(1, i[0] % j) ; x.index_copy(1, s[0].argsort(), y) ; x.index_add(1, i[0] % j, y)
m[0].index_add(0, i[0], x[0])[None] ; x.index_fill(1, s.argmax()[None], 2)
x.index_put((i * 0, i % j), y, True) ; x.repeat_interleave(i[0], 1) ; x.masked_fill(y > 0, s.sum())
torch.histc(i[0].double(), 6, 0, 5)[None] ; i[0].bincount(minlength=6)[None] ; i.unique()[None]
i.unique_consecutive(return_inverse=True)[1] ; i.flatten().sort(stable=True).indices[None]
F.mse_loss(x, y)[None] ; F.binary_cross_entropy_with_logits(s, s.sigmoid(), reduction="sum")[None]
F.cross_entropy(x[0], i[0], w[0].detach().abs(), ignore_index=9, label_smoothing=0.1)[None]
F.cross_entropy(x.mT, i)[None] ; F.nll_loss(s, (c[:, 0] > 0).long())[None]
F.embedding_bag(i[0], w, torch.tensor([0, 1]))[None] ; F.embedding_bag(i.T, w, mode="max")[None]
sdpa(h(torch.cat([x, y], 2)).flatten(2).view(1, 4, j, 3), h(z), h(z), enable_gqa=True)
sdpa(h(x)[0], h(z)[0], h(z)[0], is_causal=True)[None] ; F.adaptive_avg_pool1d(x[0].T, 2)[None]
F.conv1d(h(x)[0].mT, w.view(6, 3, 3), padding=1)[None] ; F.adaptive_avg_pool2d(g[0], 2)[None]
torch.zeros(1, 6, 2).to(x).copy_(F.pad(x.mT, (2 - j, 0))) ; m + x[:, -1:].expand(-1, 6, -1)
x[:, -2:] + m[:, :2] ; torch.linalg.inv(x.mT @ x + torch.eye(6)) ; c.view(2, 3).T.reshape(1, 6) / j
""")

FAMILIES = {
    "pointwise": POINTWISE,
    "shapes": SHAPES,
    "slicing": SLICING,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "two_ragged": TWO_RAGGED,
    "ragged_size": RAGGED_SIZE,
    "attention": ATTENTION,
}
