"""Code that treats each sequence alone only inside `batched`."""

import torch
import torch.nn.functional as F

from .case import cases, heads, sdpa

IN_SCOPE = cases(
    lambda x: x - x.mean(),
    lambda x: x / x.abs().max(),
    lambda x: x.view(-1, 6).cumsum(0)[None],
    lambda x: x.flatten().sort().values[None],
    lambda x, y: x[0].T.mm(y[0])[None],
    lambda x, c, m: torch.addmm(c, x[0], m[0])[None],
    lambda x, c: x[0].mv(c[0])[None],
    lambda s: s[0].dot(s[0])[None],
    lambda x, s: x[s > 0][None],
    lambda x, y: x[y > 0][None],
    lambda x, s: x[:, s[0] > 0],
    lambda s, i, w: w[i[0]][s[0] > 0][None],
    lambda p: p[p > 0][None],
    lambda x, y: x.masked_select(y > 0)[None],
    lambda x, y: x.masked_scatter(y > 0, y),
    lambda y: (y > 0).nonzero()[None],
    lambda s: torch.where(s[0] > 0)[0][None],
    lambda x, i: x.take(i),
    lambda x, s: x[0, s[0].argmax()][None],
    lambda x, i, j: x[0, i % j, i],
    lambda x, i, j: x.index_select(1, i[0] % j),
    lambda x, y, s: x.index_copy(1, s[0].argsort(), y),
    lambda x, y, i, j: x.index_add(1, i[0] % j, y),
    lambda x, i, m: m[0].index_add(0, i[0], x[0])[None],
    lambda x, s: x.index_fill(1, s.argmax()[None], 2),
    lambda x, y, i, j: x.index_put((i * 0, i % j), y, True),
    lambda x, i: x.repeat_interleave(i[0], 1),
    lambda x, y, s: x.masked_fill(y > 0, s.sum()),
    lambda i: torch.histc(i[0].double(), 6, 0, 5)[None],
    lambda i: i[0].bincount(minlength=6)[None],
    lambda i: i.unique()[None],
    lambda i: i.unique_consecutive(return_inverse=True)[1],
    lambda i: i.flatten().sort(stable=True).indices[None],
    lambda x, y: F.mse_loss(x, y)[None],
    lambda s: F.binary_cross_entropy_with_logits(s, s.sigmoid(), reduction="sum")[None],
    lambda x, i, w: F.cross_entropy(
        x[0], i[0], w[0].detach().abs(), ignore_index=9, label_smoothing=0.1
    )[None],
    lambda x, i: F.cross_entropy(x.mT, i)[None],
    lambda s, c: F.nll_loss(s, (c[:, 0] > 0).long())[None],
    lambda i, w: F.embedding_bag(i[0], w, torch.tensor([0, 1]))[None],
    lambda i, w: F.embedding_bag(i.T, w, mode="max")[None],
    lambda x, y, z, j: sdpa(
        heads(torch.cat([x, y], 2)).flatten(2).view(1, 4, j, 3), heads(z), heads(z), enable_gqa=True
    ),
    lambda x, z: sdpa(heads(x)[0], heads(z)[0], heads(z)[0], is_causal=True)[None],
    (lambda x: F.adaptive_avg_pool1d(x[0].T, 2)[None]),
    lambda x, w: F.conv1d(heads(x)[0].mT, w.view(6, 3, 3), padding=1)[None],
    (lambda g: F.adaptive_avg_pool2d(g[0], 2)[None]),
    lambda x, j: torch.zeros(1, 6, 2).to(x).copy_(F.pad(x.mT, (2 - j, 0))),
    lambda x, m: m + x[:, -1:].expand(-1, 6, -1),
    lambda x, m: x[:, -2:] + m[:, :2],
    lambda x: torch.linalg.inv(x.mT @ x + torch.eye(6)),
    lambda c, j: c.view(2, 3).T.reshape(1, 6) / j,
)
