"""The table of steps that random chains are made from.

A step takes the recorder `c` and a value `x`, and returns the next value. It need not check what
the dense op checks: if that raises on a probe, another step is drawn. It must never work along the
batch dim, since the per-sequence loop could not follow.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch as real_torch
from chain_recording import Module, Unfit, require

torch = Module("torch", real_torch)
F = Module("F", real_torch.nn.functional)

ALL = slice(None)
TABLE_ROWS = 64
MOST_DIMS = 5
MOST_ELEMENTS = 4000


@dataclass(frozen=True)
class Step:
    function: Callable
    weight: float
    smooth: bool  # rounding the input changes the result and its gradient only a little
    can_wait: bool  # it needs no decision on which dim is the batch


STEPS = []  # for any value
SOURCES = []  # make a tensor from the sizes of their argument
MEETINGS = []  # combine two values
REJOININGS = []  # bring a dense result back to the sequences


def step(*tables, weight=1, smooth=True, can_wait=False):
    def register(function):
        for table in tables or [STEPS]:
            table.append(Step(function, weight, smooth, can_wait))
        return function

    return register


def advance(c, table, *operands):
    """Records one step of `table` that fits the operands, and returns its result."""
    table = [entry for entry in table if entry.smooth or not c.autocast]
    for entry in c.random.choices(table, [entry.weight for entry in table], k=12):
        if (result := c.attempt(_take, entry, *operands)) is not None:
            return result
    raise Unfit


def _take(c, entry, *operands):
    c.can_wait, steps_before = entry.can_wait, c.steps
    x = entry.function(c, *operands)
    require(len(x.ragged) + len(x.regular) + (x.batch is not None) == x.rank <= MOST_DIMS)
    require(0 < x.probes[1].numel() <= MOST_ELEMENTS)
    if entry not in SOURCES:
        require(x.batch is not None or all(operand.batch is None for operand in operands))
    if c.steps == steps_before:  # else it was made of other steps, which have been counted
        c.steps += 1
    x = c.let(x)
    c.results.append(x)
    return x


def at(x, dim, index):
    """The index that applies `index` to one dim of `x`."""
    return (*[ALL] * (dim % x.rank), index)


def cast(x, dtype):
    return x if x.dtype == dtype else x.to(dtype)


def arranged(x, order):
    return x if order == sorted(order) else x.permute(*order)


def as_sequences(c, x):
    """`x` as (batch, ..., j, features)."""
    require(len(x.ragged) == 1 and x.regular)
    batch = [] if x.batch is None else [x.batch]
    return c.let(arranged(x, [*batch, *x.regular[:-1], *x.ragged, x.regular[-1]]))


def require_last_dims(x, count):
    require(x.rank >= count and (x.batch is None or x.batch < x.rank - count))


def still_ragged(result, x):
    """Rejects a ragged size, such as min(j, 2), that the probes would take for a regular one."""
    require(len(result.ragged) == len(x.ragged) and (0, 0, 0) not in result.dims)
    return result


def spread(x, places, rank):
    """Puts dim i of `x` at `places[i]` of `rank` dims. Broadcasting adds the leading ones."""
    x = arranged(x, sorted(range(x.rank), key=places.__getitem__))
    index = [ALL if d in places else None for d in range(min(places, default=rank), rank)]
    return x[tuple(index)] if None in index else x


def aligned(c, a, b):
    """Views of `a` and `b` that broadcast. A dim of `b` that `a` lacks becomes a new last dim."""
    places, rank = [], a.rank
    for size in b.dims:
        free = [d for d in range(a.rank) if a.dims[d] == size and d not in places]
        places.append(c.pick(free) if free else rank)
        rank += not free
    if rank > a.rank:
        a = a[(*[ALL] * a.rank, *[None] * (rank - a.rank))]
    return a, spread(b, places, rank)


def dense_operand(c, x):
    """A new input that broadcasts against `x`: shared, or with a row for each sequence."""
    dims = [d for d in x.regular if c.chance(0.6)]
    sizes = [x.size(d) for d in dims]
    if x.batch is not None and c.chance():
        return spread(c.input("rows", *sizes), [x.batch, *dims], x.rank)
    return spread(c.weight(*sizes), dims, x.rank)


def ragged_size(c, x):
    return x.size(c.pick(x.ragged))


def positions(c, x, dim):
    return spread(torch.arange(x.size(dim)), [dim % x.rank], x.rank)


def arithmetic(c, a, b):
    match c.pick(range(5)):
        case 0:
            return a + b
        case 1:
            return b - a
        case 2:
            return a * b
        case 3:
            return b * a
    return a / (b.abs() + 1)


# Pointwise ops


@step(weight=2, can_wait=True)
def unary(c, x):
    return getattr(x, c.pick(["tanh", "sin", "cos", "sigmoid", "neg", "clone", "contiguous"]))()


@step(can_wait=True)
def with_number(c, x):
    return c.pick([lambda: x * 0.5, lambda: 1 - x, lambda: x / 3, lambda: 0.9 ** x.tanh()])()


@step(smooth=False, can_wait=True)
def with_corner(c, x):
    return c.pick([lambda: x.relu(), lambda: x.abs(), lambda: x.clamp(-0.4, 0.7)])()


@step(weight=0.5, can_wait=True)
def convert(c, x):
    return x.to(c.pick([torch.float32, c.dtype])) if c.chance(0.8) else x.detach()


@step(weight=3, can_wait=True)
def with_dense(c, x):
    return arithmetic(c, x, dense_operand(c, x))


@step(weight=0.5, can_wait=True)
def three_operands(c, x):
    return torch.addcmul(dense_operand(c, x), x, x.cos(), value=0.5)


@step(smooth=False, can_wait=True)
def choose(c, x):
    mask = c.pick([x, dense_operand(c, x)]) > 0.1
    return x.masked_fill(mask, -0.5) if c.chance() else torch.where(mask, x, dense_operand(c, x))


@step()
def mask_by_position(c, x):
    mask = positions(c, x, c.pick(x.ragged)) % 2 > 0
    return x.masked_fill(mask, 0.25) if c.chance() else torch.where(mask, x, x * 2)


@step(weight=2)
def with_size(c, x):
    j = ragged_size(c, x)
    return c.pick([lambda: x / j, lambda: x * j, lambda: x - (j - 1), lambda: x / (2 * j + 1)])()


# Reductions, scans and sorts


@step(weight=4)
def reduce(c, x):
    dims = c.random.sample(x.inner, 2) if len(x.inner) > 1 and c.chance(0.25) else c.dim(x)
    name = c.pick(["sum", "sum", "mean", "mean", "logsumexp", "nansum", "nanmean"])
    return getattr(x, name)(dims, keepdim=True) if c.chance(0.3) else getattr(x, name)(dims)


@step()
def moment(c, x):
    dim = c.dim(x)
    match c.pick(range(3)):
        case 0:
            return x.var(dim, correction=c.pick([0, 0, 1]))
        case 1:
            return x.tanh().prod(dim)
    return (x + 0.1).norm(dim=dim)


@step(weight=2, smooth=False)
def extreme(c, x):
    dim = c.dim(x)
    match c.pick(range(6)):
        case 0:
            return getattr(x, c.pick(["amax", "amin"]))(dim, keepdim=c.chance(0.3))
        case 1:
            return getattr(x, c.pick(["max", "min"]))(dim)[0]
        case 2:
            return getattr(x, c.pick(["argmax", "argmin"]))(dim)
        case 3:
            return getattr(x > 0.1, c.pick(["any", "all", "sum"]))(dim)
        case 4:
            return x.contiguous().median(dim)[0]  # dense median misreads an expanded dim
    return x.topk(c.pick([1, 2]), dim)[0]


@step(weight=2)
def centre(c, x):
    return x - x.mean(c.dim(x), keepdim=True)


@step(weight=8)
def reduce_whole(c, x):
    require(x.batch is None and x.ragged)
    match c.pick(range(4)):
        case 0:
            return x / (x.abs().sum() + 1)
        case 1:
            return x - x.mean()
        case 2:
            return x * x.max()
    return x.sum()


@step(weight=2)
def scan(c, x):
    dim = c.dim(x)
    match c.pick(range(5)):
        case 0:
            return x.logcumsumexp(dim)
        case 1:
            return x.cos().cumprod(dim)
        case 2:
            return still_ragged(x.diff(dim=dim), x)
    return x.cumsum(dim)


@step(weight=2, smooth=False)
def order(c, x):
    dim = c.dim(x)
    if c.chance(0.25):
        return x.cummax(dim)[0]
    return x.sort(dim=dim, descending=c.chance(), stable=True)[c.pick([0, 0, 0, 1])]


@step(weight=3)
def softmax(c, x):
    return getattr(x, c.pick(["softmax", "log_softmax"]))(c.dim(x))


# Selecting, joining and moving elements


def some_slice(c):
    bounds = [(1, None), (None, -1), (None, None, 2), (1, None, 2), (None, 4), (-4, None), (1, 5)]
    return slice(*c.pick(bounds))


@step(weight=3)
def cut(c, x):
    dim = c.dim(x)
    if c.chance(0.2):
        return still_ragged(x.narrow(dim, 1, x.size(dim) - 1), x)
    return still_ragged(x[at(x, dim, some_slice(c))], x)


@step(weight=2)
def select(c, x):
    dim, index = c.dim(x), c.pick([0, 0, -1, -1, 1])
    return x.select(dim, index) if c.chance() else x[at(x, dim, index)]


@step(weight=0.5)
def split(c, x):
    dim = c.dim(x, x.regular)
    return c.pick([lambda: x.chunk(2, dim), lambda: x.split(1, dim), lambda: x.unbind(dim)])()[-1]


@step(weight=2)
def cat(c, x):
    dim = c.dim(x)
    if c.chance():
        return torch.cat([x, x.cos()], dim)
    return torch.cat([x.sum(dim, keepdim=True), x], dim)


@step()
def stack(c, x):
    return torch.stack([x, x.sin()], c.pick(range(x.rank + 1)))


@step(weight=1.5)
def pad(c, x):
    later_dims = x.rank - 1 - c.pick(x.inner)
    amounts = [0, 0] * later_dims + list(c.pick([(1, 0), (0, 2), (1, 1), (0, -1)]))
    return F.pad(x, amounts, value=c.pick([0, 1]))


@step(weight=2)
def flip_or_roll(c, x):
    return x.flip(c.dim(x)) if c.chance() else x.roll(c.pick([1, -1, 3]), c.dim(x))


@step(smooth=False)
def gather(c, x):
    dim = c.dim(x)
    index = (x * 3).sin().argsort(dim=dim, stable=True)
    match c.pick(range(4)):
        case 0:
            return x.take_along_dim(index, dim)
        case 1:
            return x.gather(dim, x.argmax(dim, keepdim=True))
        case 2:
            return torch.zeros_like(x).scatter_add(dim, index // 2, x)
    return x.gather(dim, index)


@step(weight=1.5)
def index(c, x):
    dim = c.dim(x)
    if dim % x.rank in x.ragged and c.chance():
        return x[at(x, dim, torch.arange(x.size(dim)) // 2)]
    return x[at(x, dim, c.pick([[0], [0, -1], [-1, 0, 0]]))]


@step(weight=0.5)
def index_by_sequence(c, x):
    require(x.batch == 0 and x.rank > 1)
    return x[torch.arange(x.size(0)), c.input("counts") % x.size(1)]


@step(weight=0.5, smooth=False)
def look_up(c, x):
    ids, table = (x > 0.1).long() + (x > 0.6).long(), c.weight(5, c.width())
    return table[ids] if c.chance() else F.embedding(ids, table)


@step(weight=1.5)
def triangle(c, x):
    require_last_dims(x, 2)
    return getattr(x, c.pick(["tril", "triu"]))(c.pick([0, 0, 1, -1]))


@step()
def unfold(c, x):
    return still_ragged(x.unfold(c.dim(x), c.pick([1, 2]), c.pick([1, 2])), x)


# Shapes


@step(weight=4, can_wait=True)
def transpose(c, x):
    require(x.rank > 1)
    first, second = c.random.sample(range(x.rank), 2)
    match c.pick(range(4)):
        case 0:
            return x.permute(*c.random.sample(range(x.rank), x.rank))
        case 1:
            return x.movedim(first, second)
        case 2:
            return x.mT
    return x.transpose(first, second)


@step(weight=2, can_wait=True)
def swap_first_dims(c, x):
    return x.transpose(0, 1)


@step(weight=1.5, can_wait=True)
def unsqueeze(c, x):
    dim = c.pick(range(x.rank + 1))
    return x.unsqueeze(dim) if c.chance() else x[(*[ALL] * dim, None)]


@step(weight=2)
def squeeze(c, x):
    return x.squeeze(c.dim(x, [d for d in x.regular if x.size(d) == 1]))


def reshaped(c, x, sizes):
    """Reshapes, with -1 now and then for one size. Strides decide whether a `view` works."""
    if c.chance():
        sizes[c.pick(range(len(sizes)))] = -1
    return x.reshape(*sizes) if c.chance() else x.contiguous().view(*sizes)


@step(weight=2)
def merge_dims(c, x):
    dim = c.pick(d for d in x.inner if d + 1 in x.inner)
    if c.chance():
        return x.flatten(dim, dim + 1)
    sizes = x.sizes()
    return reshaped(c, x, [*sizes[:dim], sizes[dim] * sizes[dim + 1], *sizes[dim + 2 :]])


def factors(c, size):
    first = c.pick(n for n in range(1, size + 1) if size % n == 0)
    return [first, size // first]


@step(weight=2)
def split_dim(c, x):
    dim = c.pick(x.regular)
    sizes, parts = x.sizes(), factors(c, x.size(dim))
    if c.chance():
        return x.unflatten(dim, parts)
    return reshaped(c, x, [*sizes[:dim], *parts, *sizes[dim + 1 :]])


@step()
def regroup(c, x):
    """Reads the elements of two neighbouring dims in the other shape."""
    dim = c.pick(d for d in x.inner if d + 1 in x.inner)
    sizes = x.sizes()
    sizes[dim], sizes[dim + 1] = sizes[dim + 1], sizes[dim]
    return reshaped(c, x, sizes)


@step()
def through_folded_heads(c, x):
    require(x.origin == "batch" and x.batch == 0 and 1 in x.regular)
    folded = x.flatten(0, 1).cumsum(c.pick(x.ragged) - 1)
    return folded.unflatten(0, [x.size(0), x.size(1)]) if c.chance() else folded.reshape(x.shape)


@step()
def through_rows(c, x):
    require(x.origin == "batch" and x.batch == 0 and x.ragged == [1] and x.rank == 3)
    rows = x.reshape(-1, x.size(2)) @ c.weight(x.size(2), c.width())
    if c.chance():
        return rows.view(x.size(0), x.size(1), rows.size(1))
    return rows.sum(1).view(x.size(0), -1) if c.chance() else rows.view(x.size(0), -1, rows.size(1))


def expanded(c, x, sizes):
    return x.expand(sizes) if c.chance(0.7) else x.expand(*sizes)


@step(weight=1.5)
def expand(c, x):
    dim = c.pick(range(x.rank + 1))
    sizes = [-1] * x.rank if c.chance() else x.sizes()
    sizes.insert(dim, ragged_size(c, x) if c.chance(0.3) else c.width())
    return expanded(c, x.unsqueeze(dim), sizes)


@step(weight=1.5)
def repeat(c, x):
    dim = c.pick(x.inner)
    if c.chance():
        return x.repeat_interleave(2, dim)
    return x.repeat(*[2 if d == dim else 1 for d in range(x.rank)])


@step(weight=3, can_wait=True)
def give_batch_dim(c, x):
    require(x.batch is None and x.ragged)
    dim = c.pick([0, 0, *range(x.rank + 1)])
    if c.chance():
        return x.unsqueeze(dim) * spread(c.input("rows"), [dim], x.rank + 1)
    sizes = [-1] * x.rank
    sizes.insert(dim, c.results[0].size(0))
    return expanded(c, x.unsqueeze(dim), sizes)


# Products and layers


@step(weight=3)
def linear(c, x):
    require(x.rank - 1 in x.regular)
    features, width = x.size(-1), c.width()
    match c.pick(range(4)):
        case 0:
            return x @ c.weight(features, width)
        case 1:
            return x @ c.weight(features)
        case 2:
            return F.linear(x, c.weight(width, features))
    return F.linear(x, c.weight(width, features), c.weight(width))


@step()
def weight_on_left(c, x):
    require(x.rank - 2 in x.regular)
    return c.weight(c.width(), x.size(-2)) @ x


@step()
def matrix_for_each_sequence(c, x):
    require(x.batch == 0 and x.rank == 3 and 2 in x.regular)
    matrices = c.input("rows", x.size(2), c.width())
    return x @ matrices if c.chance() else torch.bmm(x, matrices)


@step(weight=3)
def gram(c, x):
    require_last_dims(x, 2)
    return x @ x.cos().mT if c.chance(0.7) else x.mT @ x.cos()


@step(weight=2, can_wait=True)
def pairwise(c, x):
    dim = c.pick(x.ragged)
    return x.unsqueeze(dim + 1) - x.sin().unsqueeze(dim)


@step(weight=3)
def diagonal(c, x):
    require(len(x.ragged) == 2 and x.dims[x.ragged[0]] == x.dims[x.ragged[1]])
    return x.diagonal(0, *x.ragged)


@step(weight=1.5)
def normalise(c, x):
    count = c.pick([1, 1, 2])
    require_last_dims(x, count)
    sizes = x.sizes()[-count:]
    affine = all(isinstance(size, int) for size in sizes) and c.chance()
    function = c.pick([F.layer_norm, F.rms_norm])
    return function(x, sizes, c.weight(*sizes) if affine else None, eps=0.1)


@step(weight=2)
def attention(c, x):
    q = as_sequences(c, x)
    j = q.size(-2)
    match c.pick(range(5)):
        case 0:
            options = {"is_causal": True}
        case 1:
            options = {"attn_mask": torch.ones(j, j, dtype=torch.bool).tril()}
        case 2:
            options = {"attn_mask": (q @ q.mT).tanh()}
        case _:
            options = {}
    return F.scaled_dot_product_attention(q, q.cos(), q.sin(), **options)


@step()
def convolve(c, x):
    require(x.batch is not None and x.rank == 3)
    x = as_sequences(c, x).mT
    if c.chance(0.3):
        return still_ragged(F.avg_pool1d(x, 3, c.pick([1, 2]), 1), x)
    return F.conv1d(x, c.weight(c.width(), x.size(1), 3), padding=1)


# Images


def as_image(c, x):
    """`x` as (batch, channels, height, width), with one or two ragged sides."""
    require(x.origin == "batch" and x.ragged and x.dtype.is_floating_point)
    if len(x.ragged) == 1 and (len(x.regular) < 2 or c.chance()):
        x = c.let(pairwise(c, x))
    if len(x.regular) + len(x.ragged) < 3:
        x = c.let(x.unsqueeze(-1))
    require(x.rank == 4)
    sides = [*x.regular[1:], *x.ragged]
    c.random.shuffle(sides)
    x = arranged(x, [x.batch, x.regular[0], *sides])
    return c.let(x.contiguous() if c.chance() else x)


def image_layer(c, x):
    channels = x.size(1)
    match c.pick(range(9)):
        case 0:
            size = c.pick([1, 3])
            weight = c.weight(c.width(), channels, size, size)
            return F.conv2d(x, weight, None, c.pick([1, 1, 2]), size // 2)
        case 1:
            return F.conv_transpose2d(x, c.weight(channels, c.width(), 2, 2), stride=c.pick([1, 2]))
        case 2:
            return F.avg_pool2d(x, 3, c.pick([1, 2]), 1)
        case 3 | 4:
            mean, variance = c.weight(channels).detach(), c.weight(channels).detach().abs() + 1
            return F.batch_norm(x, mean, variance, c.weight(channels), c.weight(channels))
        case 5:
            return F.group_norm(F.pad(x, [1, 0]), 1, c.weight(channels), eps=0.1)
        case 6:
            return F.interpolate(x, scale_factor=2, mode=c.pick(["nearest", "bilinear"]))
        case 7:
            return F.pad(x, [1, 0, 0, 1], c.pick(["constant", "replicate"]))
    return F.prelu(x, c.weight(channels)) if c.chance() else F.max_pool2d(x, 3, 1, 1)


@step(weight=6, smooth=False)
def image_layers(c, x):
    """Several in a row, since each gives the one before it a gradient with other strides."""
    x = as_image(c, x)
    for _ in range(c.pick([1, 2, 3])):
        x = c.let(still_ragged(image_layer(c, x), x))
    return F.adaptive_avg_pool2d(x, c.pick([1, 2])) if c.chance(0.2) else x


# Two values meet


@step(MEETINGS, weight=4, can_wait=True)
def broadcast(c, a, b):
    return arithmetic(c, *aligned(c, a, b))


@step(MEETINGS, smooth=False, can_wait=True)
def mask(c, a, b):
    a, b = aligned(c, a, b)
    condition = b if b.dtype == torch.bool else b > 0.3
    return torch.where(condition, a, 0.5) if c.chance() else a.masked_fill(condition, 0.5)


@step(MEETINGS, weight=0.5)
def join(c, a, b):
    a, b = aligned(c, a, b)
    a = c.let(a)
    return torch.cat([a, b.expand_as(a)], c.dim(a))


@step(MEETINGS, weight=2)
def matmul(c, a, b):
    a, b = (a, cast(b, a.dtype)) if c.chance() else (cast(b, a.dtype), a)
    first, second = c.pick((i, k) for i in a.inner for k in b.inner if a.dims[i] == b.dims[k])
    inner = max(b.rank - 2, 0)
    a = a if first == a.rank - 1 else a.movedim(first, -1)
    return a @ (b if second == inner else b.movedim(second, inner))


@step(MEETINGS, weight=2)
def einsum(c, a, b):
    # Dense einsum takes a short cut over a dim of size 1, which changes the dtype in these cases.
    require(a.dtype.is_floating_point)
    require(not c.autocast or (1, 1, 1) not in a.dims + b.dims)
    left, right = "abcde"[: a.rank], ""
    for dim, size in enumerate(b.dims):
        free = [left[d] for d in range(a.rank) if a.dims[d] == size and left[d] not in right]
        right += c.pick(free) if free and (dim == b.batch or c.chance(0.7)) else "pqrst"[dim]
    batch = left[a.batch] if a.batch is not None else "" if b.batch is None else right[b.batch]
    labels = [n for n in dict.fromkeys(left + right) if n == batch or c.chance(0.6)]
    if c.chance(0.3):
        c.random.shuffle(labels)
    return torch.einsum(f"{left},{right}->{''.join(labels)}", a, cast(b, a.dtype))


@step(STEPS, REJOININGS, weight=5)
def meet_earlier(c, x):
    require(x.batch is not None)
    other = c.pick(result for result in c.results if result.batch is not None and result.ragged)
    return advance(c, MEETINGS, x, other) if c.chance() else advance(c, MEETINGS, other, x)


@step(weight=2)
def meet_input(c, x):
    require(x.batch is not None)
    features = [x.size(d) for d in x.regular[-1:]]
    return advance(c, MEETINGS, x, c.input(c.pick(["own", "other"]), *features))


@step(STEPS, REJOININGS, weight=12)
def meet_tensor_from_size(c, x):
    """Makes a tensor from the ragged size alone, and works on it before it meets `x`."""
    require(x.batch is not None)
    made = advance(c, SOURCES, x if x.ragged else c.results[0])
    for _ in range(c.pick([0, 0, 1, 1, 2, 3])):
        made = advance(c, STEPS, made)
    if made.batch is not None and c.chance():
        return made
    return advance(c, MEETINGS, x, made)


@step(REJOININGS, weight=6)
def divide_by_size(c, x):
    j = ragged_size(c, c.pick(result for result in c.results if result.ragged))
    require(x.origin == "dense")
    if x.batch == 0:  # never ambiguous: of two dims of the batch's size, dim 0 is the batch
        j.origin = "dense"
    return x / j if c.chance() else x * j


@step(REJOININGS, weight=4, can_wait=True)
def expand_to_size(c, x):
    dim = c.pick(range(x.rank + 1))
    sizes = [-1] * x.rank
    sizes.insert(dim, c.results[0].size(1))
    return expanded(c, x.unsqueeze(dim), sizes)


# Tensors made from the ragged size


@step(SOURCES, weight=3)
def arange(c, x):
    j = ragged_size(c, x)
    match c.pick(range(5)):
        case 0:
            return torch.arange(j)
        case 1:
            return torch.arange(j, dtype=c.dtype) / j
        case 2:
            return torch.arange(1, j + 1, dtype=c.dtype)
    return 0.9 ** torch.arange(j, dtype=c.dtype)


@step(SOURCES, weight=2, can_wait=True)
def rows_of_table(c, x):
    ids = torch.arange(ragged_size(c, x))
    width = x.size(c.pick(x.regular)) if x.regular else c.width()
    match c.pick(range(4)):
        case 0:
            return F.embedding(ids[None], c.weight(TABLE_ROWS, width))
        case 1:
            return (ids[:, None] * c.weight(width)).sin()
    return c.weight(TABLE_ROWS, width)[ids]


@step(SOURCES, weight=2)
def square(c, x):
    j, k = ragged_size(c, x), ragged_size(c, x)
    match c.pick(range(3)):
        case 0:
            return torch.ones(j, k, dtype=c.dtype).tril()
        case 1:
            return torch.arange(j)[:, None] >= torch.arange(k)
    return (torch.arange(j)[:, None] - torch.arange(k)).to(c.dtype)


@step(SOURCES, weight=3, can_wait=True)
def factory(c, x):
    sizes = [ragged_size(c, x), *(x.size(d) for d in x.regular if c.chance(0.7))]
    sizes += [x.size(x.batch)] * c.chance(0.3)
    c.random.shuffle(sizes)
    match c.pick(range(6)):
        case 0:
            return torch.ones(x.shape)
        case 1:
            return x.new_ones(x.shape)
        case 2:
            return x.new_ones(*sizes)
        case 3:
            return torch.full(sizes, 1.5, dtype=c.dtype)
    zeros = torch.zeros(*sizes)
    return zeros + dense_operand(c, zeros)


@step(SOURCES, weight=2, can_wait=True)
def mask_from_counts(c, x):
    ids, counts = torch.arange(ragged_size(c, x)), c.input("counts")
    return ids[:, None] < counts if c.chance(0.25) else ids[None] < counts[:, None]


@step(SOURCES)
def weight_by_size(c, x):
    return c.weight(*[x.size(d) for d in x.regular[-1:]]) / (ragged_size(c, x) + 1)


# Writes


def some_view(c, x):
    """A result that shares memory with `x` in dense code."""
    match c.pick(range(14)):
        case 10 | 11:
            return x.select(c.dim(x), c.pick([0, -1]))
        case 12:
            require(len(x.ragged) == 2 and x.dims[x.ragged[0]] == x.dims[x.ragged[1]])
            return x.diagonal(0, *x.ragged)
        case 13:
            return still_ragged(x[at(x, c.pick(x.ragged), slice(1, None))], x)
        case 0:
            return x.select(c.dim(x, x.regular), c.pick([0, -1]))
        case 1:
            return x.transpose(c.dim(x, range(x.rank)), c.dim(x))
        case 2:
            dim = c.pick(x.regular)
            sizes = x.sizes()
            return x.view(*sizes[:dim], *factors(c, sizes[dim]), *sizes[dim + 1 :])
        case 3:
            return x.unsqueeze(c.pick(range(1, x.rank + 1)))
        case 4:
            size = c.pick([1, 2])  # windows that overlap have no defined write
            return still_ragged(x.unfold(c.dim(x), size, 2), x)
        case 5:
            return x.detach() if c.chance() else x.data
        case 6:
            return x.narrow(c.dim(x, x.regular), 0, 1)
    return still_ragged(x[at(x, c.dim(x), some_slice(c))], x)


def repeating_view(c, x):
    """A view that shows an element more than once, and so takes no write."""
    match c.pick(range(4)):
        case 0:
            return still_ragged(x.unfold(c.dim(x), 2, 1), x)
        case 1:
            dim = c.pick(x.ragged)
            return x.select(dim, 0).unsqueeze(dim).expand_as(x)
        case 2:
            return some_view(c, c.let(expand(c, x)))
    return expand(c, x)


def write_through(c, view):
    number = c.pick([2, 3, -1])
    match c.pick(range(9)):
        case 0:
            c.do(view.mul_(number))
        case 1:
            c.do(view.zero_() if c.chance() else view.fill_(number))
        case 2:
            c.do(view.add_(dense_operand(c, view).detach()))
        case 3 if view.ragged:
            c.do(view.masked_fill_(positions(c, view, c.pick(view.ragged)) % 2 > 0, number))
        case 4:
            view[at(view, c.dim(view), c.pick([0, -1, [0], some_slice(c)]))] = number
        case 5:
            where = at(view, c.dim(view), c.pick([0, -1, some_slice(c)]))
            view[where] = view[where].add_(number)  # what += does
        case _:
            c.do(view.add_(number))


def writable(c, x):
    """The input itself while nothing else depends on it, and otherwise a copy of `x`."""
    require(x.ragged)
    if not c.lines and c.chance(0.7):
        c.writes_input = True
        return x
    return c.let(x.clone() if c.chance() else x * 2)


@step(weight=7)
def write(c, x):
    """Makes views and writes through them in any order. Any of them may be read next."""
    target = writable(c, x)
    views = [target]
    watching = c.let(repeating_view(c, target)) if c.chance(0.2) else None
    for _ in range(c.pick([1, 1, 2, 3])):
        for _ in range(c.pick([0, 1, 1, 2])):
            views.append(c.let(some_view(c, c.pick([target, views[-1]]))))
        write_through(c, c.pick([views[-1], *views]))
    if watching is not None:
        return watching * 1
    return target if c.chance(0.6) else c.pick(views) * 1


@step()
def write_through_rows(c, x):
    require(x.origin == "batch" and x.batch == 0 and x.ragged == [1] and x.rank == 3)
    target = c.let(x.clone(memory_format=torch.contiguous_format))
    c.do(target.view(-1, x.size(2)).mul_(2))
    return target


@step(weight=3)
def assign(c, x):
    """Writes values that have gradients."""
    require(x.dtype.is_floating_point)
    target = writable(c, x)
    where = at(x, c.dim(x), c.pick([0, -1, some_slice(c), some_slice(c)]))
    part = x[where]
    value = dense_operand(c, part) if c.chance(0.4) else (part * 2).sin()
    if part.ragged and c.chance():
        c.do(getattr(target[where], c.pick(["copy_", "add_"]))(value))
    else:
        target[where] = value
    return target


@step(smooth=False)
def assign_by_mask(c, x):
    target = writable(c, x)
    target[x > 0.1] = -2
    return target


@step()
def write_through_merged_dims(c, x):
    require(x.ragged)
    dim = c.pick(d for d in x.inner if d + 1 in x.inner)
    target, sizes = c.let(x.clone(memory_format=torch.contiguous_format)), x.sizes()
    write_through(c, c.let(target.view(*sizes[:dim], -1, *sizes[dim + 2 :])))
    return target
