"""The oracle for lists of lists and for boxes, and random chains of ops on them.

A *tree* is nested Python lists with a dense tensor for each innermost list.

    python test/python/support/nesting.py 20000
"""

import collections
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from oracle import jagged, loss_of

import torch_jagged


def tree(lengths, *features):
    """`lengths` has the shape of the tree, with a length in place of each tensor."""
    if isinstance(lengths, int):
        return torch.randn(lengths, *features, dtype=torch.float64, requires_grad=True)
    return [tree(part, *features) for part in lengths]


def leaves(value):
    return [x for part in value for x in leaves(part)] if isinstance(value, list) else [value]


def depth_of(value):
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def nested(value, layout="packed"):
    """A tree as a list of lists. Differentiable."""
    if depth_of(value) == 1:
        return jagged(value, layout)
    inner = nested([part for group in value for part in group], layout)
    return torch_jagged.from_lengths(inner, list(map(len, value)))


def as_tree(x, like):
    """Takes `x` apart as deep as the tree goes."""
    if not isinstance(like, list):
        return x
    return [as_tree(part, own) for part, own in zip(x, like, strict=True)]


def on_leaves(function, depth, *trees):
    """The loop: `function` gets each innermost list, with size 1 in every outer dim."""
    if isinstance(trees[0], list):
        return [on_leaves(function, depth, *parts) for parts in zip(*trees, strict=True)]
    return function(*(x[(None,) * depth] for x in trees))[(0,) * depth]


def assert_same(got, want, inputs):
    """The values, and the gradients of the trees `inputs`."""
    got, want, inputs = leaves(as_tree(got, want)), leaves(want), leaves(inputs)
    torch.testing.assert_close(got, want, equal_nan=True)
    losses = loss_of([got]), loss_of([want])
    if getattr(losses[1], "requires_grad", False):
        gradients = (torch.autograd.grad(x, inputs, materialize_grads=True) for x in losses)
        torch.testing.assert_close(*gradients, equal_nan=True)


def check_inner(function, *trees, layout="packed"):
    got = function(*(nested(value, layout) for value in trees))
    assert_same(got, on_leaves(function, depth_of(trees[0]), *trees), list(trees))


def as_lists(boxes, depth):
    """Dense tensors as a list of lists, with this many outer levels."""
    return nested([as_tree_of(box, depth) for box in boxes])


def as_tree_of(box, depth):
    return [as_tree_of(row, depth - 1) for row in box] if depth else box


# Each step takes a tensor, one of its dims and a number from 0 to 2.
STEPS = [
    lambda x, d, n: x.sin() * 2,
    lambda x, d, n: x - x.mean(d, keepdim=True),
    lambda x, d, n: x.sum(d, keepdim=n == 0),
    lambda x, d, n: x.amax(d, keepdim=n == 0),
    lambda x, d, n: x * x.sum(tuple(range(d, x.dim())), keepdim=True),
    lambda x, d, n: x.mean((d, -1) if d < x.dim() - 1 else d, keepdim=True) + x,
    lambda x, d, n: x.logsumexp(d),
    lambda x, d, n: x.softmax(d),
    lambda x, d, n: x.cumsum(d),
    lambda x, d, n: x.sort(d, descending=n == 0).values,
    lambda x, d, n: x.take_along_dim(x.argsort(d), d),
    lambda x, d, n: x.topk(1, d).values,
    lambda x, d, n: x.flip(d),
    lambda x, d, n: x.roll(n, d),
    lambda x, d, n: x[(slice(None),) * d + (slice(None, n + 1),)],
    lambda x, d, n: x[(slice(None),) * d + (slice(None, None, 2),)],
    lambda x, d, n: x[(slice(None),) * d + (slice(-n - 1, None),)].clone().mul_(2),
    lambda x, d, n: x.select(d, -(n % 2)),
    lambda x, d, n: x.index_select(d, torch.tensor([0, 0])),
    lambda x, d, n: x.repeat_interleave(2, d),
    lambda x, d, n: torch.cat([x, x.cos()], d),
    lambda x, d, n: torch.stack([x, -x], d + 1),
    lambda x, d, n: x.unsqueeze(d),
    lambda x, d, n: x.transpose(d, -1),
    lambda x, d, n: x.flatten(d, min(d + 1, x.dim() - 1)),
    lambda x, d, n: x.contiguous().view(x.shape),
    lambda x, d, n: x.sum(d, keepdim=True).expand_as(x),
    lambda x, d, n: x + x.new_ones(x.shape),
    lambda x, d, n: x / x.size(d),
    lambda x, d, n: x + torch.arange(x.size(d)).view(-1, *[1] * (x.dim() - 1 - d)),
    lambda x, d, n: F.pad(x, (0, 0) * (x.dim() - 1 - d) + (n, 1), value=0.5),
    lambda x, d, n: x.masked_fill(x > x.mean(d, keepdim=True) + 0.01, 0.3),
    lambda x, d, n: x @ x.mT,
    lambda x, d, n: x.mT @ x,
    lambda x, d, n: x.unsqueeze(d) * x.unsqueeze(d + 1).cos(),
    lambda x, d, n: F.scaled_dot_product_attention(x, x, x, is_causal=n == 0),
    lambda x, d, n: x.diagonal(0, d, -1),
    lambda x, d, n: x.tril(),
]
_MOST_DIMS, _MOST_ELEMENTS = 6, 3000


def _draw_chain(choices, example, first_dim):
    """Steps along the dims from `first_dim` on. They leave the dims before it alone."""
    chain = []
    for _ in range(choices.randint(1, 4)):
        if example.dim() <= first_dim + 1:
            break
        step, dim = choices.randrange(len(STEPS)), choices.randrange(first_dim, example.dim())
        number = choices.randrange(3)
        try:
            result = STEPS[step](example, dim, number)
        except (RuntimeError, IndexError):
            continue
        if result.dim() <= _MOST_DIMS and result.numel() <= _MOST_ELEMENTS:
            example = result
            chain.append((step, dim, number))
    return chain


def _draw_lengths(choices, depth):
    if depth == 0:
        return choices.randint(1, 4)
    return [_draw_lengths(choices, depth - 1) for _ in range(choices.randint(1, 3))]


def run_chain(seed):
    """A chain on the inner lists of a tree, or on any dim of boxes, stored as such or as lists."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    kind, depth = ("tree", "box", "box as lists")[seed % 3], choices.randint(1, 2)
    first_dim = depth + 1 if kind == "tree" else 1
    sizes = [1] * first_dim + [3] * (depth + 2 - first_dim)
    chain = _draw_chain(choices, torch.randn(*sizes, 2), first_dim)

    def function(x):
        for step, dim, number in chain:
            x = STEPS[step](x, dim, number)
        return x

    try:
        if kind == "tree":
            value = tree(_draw_lengths(choices, depth + 1), 2)
            check_inner(function, value, layout=choices.choice(("packed", "holes", "strided")))
        else:
            shapes = [[choices.randint(1, 4) for _ in range(depth + 1)] for _ in range(3)]
            boxes = [tree(first, *rest, 2) for first, *rest in shapes]
            dims = list(range(depth + 1))
            x = (
                torch_jagged._C.join("join", boxes, dims)
                if kind == "box"
                else as_lists(boxes, depth)
            )
            got = [y.to_padded_tensor(torch.nan) if y.is_nested else y for y in function(x)]
            assert_same(got, on_leaves(function, 1, boxes), boxes)
    except AssertionError as error:
        return kind, "wrong", f"seed {seed}, {chain}: {error}"
    except (RuntimeError, IndexError) as error:
        outcome = "broken" if "INTERNAL" in str(error) else "refused"
        return kind, outcome, f"seed {seed}, {chain}: {str(error).splitlines()[0]}"
    return kind, "right", ""


if __name__ == "__main__":
    torch_jagged.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = list(map(run_chain, range(int(sys.argv[1]))))
    print(*sorted(f"{o} {k} {text[:200]}" for k, o, text in outcomes if text), sep="\n")
    print(collections.Counter(outcome[:2] for outcome in outcomes))
