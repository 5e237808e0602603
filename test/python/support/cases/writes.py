"""Writes to `t`, which starts as a copy of `x` in the same layout and is the result."""

import torch
import torch.nn.functional as F

from .case import cases, heads


def first_row(t, c):
    t[:, 0] = c


def one_element(t):
    t[:, -1, 2] = 5


def shifted_rows(t, y):
    t[:, 1:] = y[:, :-1]


def every_other_row(t, w):
    t[:, ::2] = w[0]


def one_feature(t, s):
    t[..., 1] = s


def listed_rows(t, m):
    t[:, [0, 1]] = m[:, :2]


def listed_features(t, y):
    t[..., [1, 4]] = y[..., :2]


def masked_elements(t, y):
    t[y > 0] = 0


def masked_rows(t, s, w):
    t[s > 0] = w[0]


def everything(t, y):
    t[...] = y


def add_to_a_slice(t, y):
    t[:, 1:] += y[:, 1:]


def scale_a_row(t, c):
    t[:, 0] *= c


def scale_a_corner(t):
    t[:, 1:, :2] *= 2


def row_with_a_new_dim(t, c):
    t[:, None, 0] = c[:, None]


def size_where_masked(t, y, j):
    t[y > 0] = j


def reversed_rows(t, y, j):
    t[:, torch.arange(j).flip(0)] = y


def middle_row(t, c, j):
    t[:, j // 2] = c


def size_in_a_row(t, j):
    t[:, -j, :2] = j


def scale_the_last_row(t, j):
    t[:, j - 1] *= 2


def feature_chosen_by_size(t, s, j):
    t[..., j % 6] = s


def element_with_the_batch_last(t, j):
    t.permute(1, 2, 0)[j - 1, j % 6] = 1


def add_to_an_element(t, j):
    t[:, j - 1, j % 6] += 1


WRITES = cases(
    lambda t, y: t.mul_(y),
    lambda t, c: t.add_(c[:, None]),
    lambda t: t.sin_().mul_(t.detach().clone()),
    lambda t, y: t[..., :2].mul_(y[..., 2:4]),
    lambda t: t.mT[:, 1].zero_(),
    lambda t: heads(t)[:, 0].exp_(),
    lambda t, y: t.masked_fill_(y > 0, 1),
    lambda t: F.relu(t, inplace=True),
    lambda t, c: t.copy_(c[:, None]),
    lambda t: t.cumsum_(1),
    lambda t: t.tril_(),
    lambda t, y, i: t.scatter_add_(2, i[..., None], y[..., :1]),
    lambda t, y: t.fill_(2).mul_(y),
    first_row,
    one_element,
    shifted_rows,
    every_other_row,
    one_feature,
    listed_rows,
    listed_features,
    masked_elements,
    masked_rows,
    everything,
    add_to_a_slice,
    scale_a_row,
    scale_a_corner,
    lambda t: t[:, :-1][:, 1:].neg_(),
    row_with_a_new_dim,
    lambda t: t.narrow(1, 0, 1).add_(1),
    size_where_masked,
    reversed_rows,
    lambda t, y: torch._foreach_mul_([t], [y]),
    lambda t, j: t.split([1, j - 1], 1)[1].detach().mul_(2),
    middle_row,
    size_in_a_row,
    scale_the_last_row,
    lambda t, y: t.sub_(y[:, :1]),
    lambda t, j: t[..., j % 6].zero_(),
    feature_chosen_by_size,
    element_with_the_batch_last,
    add_to_an_element,
)
