"""Runs a chain on a jagged batch, and holds the result against the per-sequence loop."""

import contextlib
import re
from dataclasses import dataclass

import torch
from oracle import jagged, loss_of
from torch.utils._python_dispatch import TorchDispatchMode

from torch_jagged import _C

MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}

DELIBERATE_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
ACCIDENTS = re.compile(
    "|".join(
        [
            # Assertions, and the C++ library.
            r"INTERNAL ASSERT|[Ii]nternal error|report a bug|to be true, but got false",
            r"std::|vector::|bad.optional|bad.variant|_Map_base|unordered_map",
            # A jagged tensor or size in code that expects a dense one.
            r"Could not run '|have storage|proper Tensor|only concrete integers|symbolic sizes",
            r"invalid gradient|unsupported operand|positional argument",
        ]
    )
)
# Dense ops' own complaints, which are accidents once the loop has shown that the operands fit.
DENSE_COMPLAINTS = re.compile(
    r"size of tensor a \(\d+\)|is invalid for input of size|shapes cannot be multiplied"
    r"|expanded size of the tensor|Dimension out of range|match the broadcast shape"
    r"|desired ordering of dimensions|not implemented for '"
)
# The loop can't work out the -1 in view(1, 0, -1), but a batch with other sequences can. Dense
# group_norm refuses an image of no pixels or of one, for which we give the plain result.
ERRORS_OF_THE_LOOP_ALONE = re.compile(
    "cannot reshape tensor of 0 elements|Expected HxW to be greater|more than 1 value per channel"
)


@dataclass(frozen=True)
class Outcome:
    """`kind` is one of:

    - right: values, shapes, dtypes and gradients are the loop's;
    - invalid: the loop raises, and so does the library;
    - unstable: they differ, but rounding alone moves the loop's own result as much;
    - open: a total over a later dim of the batch's size, which never met a batch. As the manual
      says, it stays one value for each sequence, and `item()` raises;
    - refused: a deliberate error;
    - slow: right, but a compiled graph or a scope fell back;
    - hidden error: refused on other batches, but here a dim has the batch's size by chance;
    - spreads nan: a product of a tensor from sizes and a dense batch that is not in dim 0 pairs
      every sequence with every row, so a NaN in one row reaches a weight's gradient;
    - misplaced: right, but a scope lost the batch of one and shows it in another dim of size 1;
    - coincidence: refused, yet right once the batch size and the lengths differ from all sizes;
    - wrong: another answer than the loop's;
    - broken: an error that nobody wrote for this case.
    """

    kind: str
    detail: str = ""


class Mismatch(Exception):
    pass


class StillOpen(Exception):
    pass


def make_inputs(chain, batch):
    """For each input a dense tensor, or for a jagged one the list of its sequences."""
    generator = torch.Generator().manual_seed(chain.seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=chain.dtype).requires_grad_()

    def make(kind, shape):
        match kind:
            case "shared":
                return normal(*shape)
            case "rows":
                return normal(batch.size, *shape)
            case "counts":
                return torch.randint(5, (batch.size,), generator=generator)
        return [normal(length, *shape) for length in batch.lengths_of(kind)]

    return [make(spec.kind, spec.shape) for spec in chain.inputs]


def run_loop(chain, batch, inputs):
    """The tensors to compare, by name. Each name has a list: one tensor for each sequence."""

    def operand(spec, value, i):
        return value if spec.kind == "shared" else value[i][None].clone()

    results, written = [], []
    with MODES[chain.mode]():
        for i in range(batch.size):
            operands = [operand(*pair, i) for pair in zip(chain.inputs, inputs, strict=True)]
            results.append(chain.per_sequence(*operands).select(chain.batch_dim, 0))
            written.append(operands[0][0])
        if chain.mode == "autocast":  # dense einsum is not cast where a length happens to be 1
            results = [result.to(chain.result_dtype) for result in results]
        if chain.total:
            results = [getattr(torch.cat([r.flatten() for r in results]), chain.total)()]
    return {"result": results} | ({"written input": written} if chain.writes_input else {})


def is_hidden(x):
    return x.is_nested and _C.form_of(x)[2] in (-1, 2)


def sequences_of(result, dim):
    """A result that has not met a batch may hold all its slices for each sequence."""

    def own(piece, i):
        if not piece.is_nested:
            return piece
        *dims, position = _C.form_of(piece)
        values = _C.values_view(piece)
        if position == -1:
            return values[i]
        sequence = _C.assemble(values, _C.structure_tensors(piece), (*dims, 0))[i]
        # With one sequence, any dim of size 1 may be taken for the batch.
        return sequence if is_hidden(piece) else sequence.view(list(map(int, piece.shape)))

    return [own(piece, i) for i, piece in enumerate(result.unbind(dim))]


def run_batch(chain, batch, inputs, function):
    with MODES[chain.mode]():
        operands = [jagged(v, batch.layout) if isinstance(v, list) else v for v in inputs]
        result = function(*operands)
        if chain.total and is_hidden(result):
            raise StillOpen
        may_be_dense = len(set(batch.lengths)) == 1  # as after view(-1, D).view(B, -1, D)
        if result.is_nested not in chain.may_be_nested and (result.is_nested or not may_be_dense):
            raise Mismatch(f"shape: the result is {'jagged' if result.is_nested else 'dense'}")
        if result.dim() != chain.rank:
            raise Mismatch(f"shape: the result has {result.dim()} dims, not {chain.rank}")
        tensors = {"result": [result] if chain.total else sequences_of(result, chain.batch_dim)}
        if chain.writes_input:
            tensors["written input"] = list(operands[0].unbind())
    return tensors


def gradients(chain, inputs, tensors):
    if chain.mode not in ("grad", "autocast"):
        return {}
    leaves = {
        f"gradient of {spec.name}": value if isinstance(value, list) else [value]
        for spec, value in zip(chain.inputs, inputs, strict=True)
        if spec.kind != "counts"
    }
    every = [leaf for group in leaves.values() for leaf in group]
    loss = loss_of(tensors.values())
    if getattr(loss, "requires_grad", False):
        found = iter(torch.autograd.grad(loss, every, materialize_grads=True))
    else:
        found = map(torch.zeros_like, every)
    return {name: [next(found) for _ in group] for name, group in leaves.items()}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()


def distance(a, b):
    """The largest difference. It is infinite if NaNs or infinities are in other places."""
    same = (a == b) | (a.isnan() & b.isnan())
    gaps = (a - b).abs().nan_to_num(torch.inf, torch.inf)[~same]
    return gaps.max().item() if len(gaps) else 0.0


def differences(chain, got, want):
    """By how much each named list of tensors is off, if by more than the tolerance."""
    # A float64 chain may pass through float32, as in `0.9 ** arange(j)`.
    tolerance = 2e-2 if chain.mode == "autocast" else 2e-5
    found = {}
    for name, wanted in want.items():
        for fact in ("shape", "dtype"):
            ours, theirs = ([getattr(t, fact) for t in side] for side in (got[name], wanted))
            if ours != theirs:
                raise Mismatch(f"{fact}: the {name} has {ours}, not {theirs}")
        a, b = flat(got[name]), flat(wanted)
        if not torch.allclose(a, b, tolerance, tolerance, equal_nan=True):
            found[name] = distance(a, b)
    return found


class OtherRounding(TorchDispatchMode):
    """Moves every computed number by about a unit in its last place, as another kernel might."""

    def __init__(self, seed, least_error):
        super().__init__()
        self.least_error = least_error
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            for tensor in result if isinstance(result, tuple) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    noise = torch.randn(tensor.shape, generator=self.generator, dtype=torch.double)
                    error = max(torch.finfo(tensor.dtype).eps, self.least_error)
                    with contextlib.suppress(RuntimeError):  # an expanded tensor can't be written
                        tensor.mul_(1 + error * noise)
        return result


def rounding_explains(chain, batch, inputs, want, found):
    """Whether the loop itself is that unsure, from cancellation or from a tie in a sort."""
    unexplained = dict(found)
    least_error = torch.finfo(torch.bfloat16).eps / 2 if chain.mode == "autocast" else 0
    for seed in range(12):
        with OtherRounding(seed, least_error):
            again = run_loop(chain, batch, inputs)
            if not unexplained.keys() <= again.keys():
                again |= gradients(chain, inputs, again)
        unexplained = {
            name: gap
            for name, gap in unexplained.items()
            if gap > 3 * distance(flat(again[name]), flat(want[name]))
        }
        if not unexplained:
            return True
    return False


def spreads_nan(chain, batch, got, want):
    """Whether the gradients differ only where ours are NaN, in a chain of that outcome's kind."""
    products = any("einsum" in line or " @ " in line for line in chain.lines)
    return (
        products
        and chain.has_sized_values
        and min(batch.lengths) <= 1
        and not differences(
            chain,
            {
                name: [torch.where(a.isnan(), b, a) for a, b in zip(got[name], own, strict=True)]
                for name, own in want.items()
            },
            want,
        )
    )


def summary(error):
    error = getattr(error, "inner_exception", error)  # what the compiler met
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def is_accident(error):
    return not isinstance(error, DELIBERATE_ERRORS) or ACCIDENTS.search(str(error))


def judge_invalid(chain, batch, inputs, function, loop_error):
    try:
        run_batch(chain, batch, inputs, function)
    except (Mismatch, StillOpen):
        pass
    except Exception as error:
        return Outcome("broken" if is_accident(error) else "invalid", summary(error))
    if ERRORS_OF_THE_LOOP_ALONE.search(str(loop_error)):
        return Outcome("invalid")
    return Outcome("wrong", f"no error: the loop raises {summary(loop_error)}")


def judge(chain, batch, function=None):
    """The outcome of one batch. `function` replaces the chain's own, say with a compiled one."""
    function = function or chain.function
    inputs = make_inputs(chain, batch)
    try:
        want = run_loop(chain, batch, inputs)
    except (RuntimeError, IndexError, ValueError) as error:
        return judge_invalid(chain, batch, inputs, function, error)
    try:
        wanted_gradients = gradients(chain, inputs, want)
    except RuntimeError:  # a write spoilt a saved tensor, which leaves only values to compare
        wanted_gradients = {}

    try:
        got = run_batch(chain, batch, inputs, function)
        found = differences(chain, got, want)
        if wanted_gradients and not found:
            ours = gradients(chain, inputs, got)
            found = differences(chain, ours, wanted_gradients)
            if found and spreads_nan(chain, batch, ours, wanted_gradients):
                return Outcome("spreads nan")
    except StillOpen:
        return Outcome("open")
    except Mismatch as mismatch:
        return Outcome("wrong", str(mismatch))
    except Exception as error:
        broken = is_accident(error) or DENSE_COMPLAINTS.search(str(error))
        return Outcome("broken" if broken else "refused", summary(error))

    if not found:
        return Outcome("right")
    if rounding_explains(chain, batch, inputs, want | wanted_gradients, found):
        return Outcome("unstable")
    gaps = ", ".join(f"the {name} is off by {gap:.3g}" for name, gap in found.items())
    return Outcome("wrong", f"{'values' if found.keys() & want.keys() else 'gradient'}: {gaps}")
