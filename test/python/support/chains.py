"""Random chains of ops, each held against the per-sequence loop.

    python test/python/support/chains.py --count 20000 --start 0

A seed gives one chain: a plain function of its inputs, and a batch to run it on. The steps are in
chain_steps.py, and the outcomes in chain_judging.py.
"""

import argparse
import collections
import dataclasses
import faulthandler
import functools
import random
import re
import sys
import time
import types
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from chain_judging import MODES, Outcome, judge
from chain_recording import Input, Recorder, require
from chain_steps import REJOININGS, STEPS, advance
from oracle import LAYOUTS

import torch_jagged
from torch_jagged import _C

MOST_STEPS = 8
FAILURES = ("wrong", "broken")


def batch_norm(x, mean, variance, weight, bias):
    """The dense op's gradient is wrong for some strides of an image with a side of 1."""
    if x.is_nested:
        return F.batch_norm(x, mean, variance, weight, bias)
    mean, variance, weight, bias = (t[:, None, None] for t in (mean, variance, weight, bias))
    dtype = F.batch_norm(
        x, mean.flatten(), variance.flatten(), weight.flatten(), bias.flatten()
    ).dtype
    return ((x - mean) * (variance + 1e-5).rsqrt() * weight + bias).to(dtype)


FUNCTIONAL = types.SimpleNamespace(**vars(F) | {"batch_norm": batch_norm})


@dataclass(frozen=True)
class Batch:
    lengths: tuple[int, ...]
    other_lengths: tuple[int, ...]  # of the inputs that are ragged in another way
    layout: str

    @property
    def size(self):
        return len(self.lengths)

    def lengths_of(self, kind):
        return self.lengths if kind == "own" else self.other_lengths


@dataclass(frozen=True)
class Chain:
    seed: int
    mode: str
    dtype: torch.dtype
    batch: Batch
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    result: str  # the variable that holds it
    batch_dim: int  # of that variable
    result_dtype: torch.dtype
    total: str | None  # a last reduction across the whole batch
    rank: int
    may_be_nested: tuple[bool, ...]
    writes_input: bool
    has_sized_values: bool
    regular_sizes: frozenset[int]
    ambiguous_batch_sizes: frozenset[int]

    def source(self, total):
        header = f"def chain({', '.join(spec.name for spec in self.inputs)}):"
        result = f"{self.result}.{total}()" if total else self.result
        return "\n    ".join([header, *self.lines, f"return {result}"])

    def _define(self, total):
        scope = {"torch": torch, "F": FUNCTIONAL, "__name__": __name__}
        exec(compile(self.source(total), f"<chain {self.seed}>", "exec"), scope)
        return scope["chain"]

    @functools.cached_property
    def function(self):
        return self._define(self.total)

    @functools.cached_property
    def per_sequence(self):
        """The chain without its total, which the loop takes after joining the sequences."""
        return self._define(None) if self.total else self.function

    def another_batch(self, number=0):
        """A batch of another size and other lengths, on which the chain means the same."""
        choices = random.Random(f"{self.seed} {number}")
        taken = self.ambiguous_batch_sizes | {self.batch.size}
        size = choices.choice([n for n in range(2, 20) if n not in taken][:3])
        return Batch(draw_lengths(choices, size), draw_lengths(choices, size), self.batch.layout)

    def distinct_batch(self):
        """A batch whose size and lengths differ from each other and from every regular size."""
        size, *free = [n for n in range(2, 60) if n not in self.regular_sizes]
        lengths = tuple(free[i % 3] for i in range(size))
        return Batch(lengths, tuple(free[3 + i % 2] for i in range(size)), self.batch.layout)

    def sizes_coincide(self):
        size, lengths = self.batch.size, self.batch.lengths
        return size == 1 or size in self.regular_sizes or size in lengths or len(set(lengths)) == 1

    def script(self, batch=None):
        """Code that runs the chain on inputs of the same shapes, given oracle.py's names."""
        batch = batch or self.batch

        def make(spec):
            if spec.kind == "counts":
                return f"torch.randint(5, ({batch.size},))"
            if spec.kind in ("shared", "rows"):
                shape = spec.shape if spec.kind == "shared" else (batch.size, *spec.shape)
                return f"torch.randn({shape}, dtype={self.dtype})"
            arguments = [*map(str, spec.shape), f"lengths={batch.lengths_of(spec.kind)}"]
            return (
                f"jagged(sequences({', '.join(arguments)}, dtype={self.dtype}), {batch.layout!r})"
            )

        context = {
            "grad": "torch.enable_grad()",
            "no_grad": "torch.no_grad()",
            "inference": "torch.inference_mode()",
            "autocast": "torch.autocast('cpu', torch.bfloat16)",
        }[self.mode]
        lines = [f"{spec.name} = {make(spec)}" for spec in self.inputs]
        call = f"chain({', '.join(spec.name for spec in self.inputs)})"
        return self.source(self.total) + "\n" + "\n    ".join([f"with {context}:", *lines, call])


def draw_lengths(choices, size):
    lengths = [choices.randint(1, 7) for _ in range(size)]
    if choices.random() < 0.12:
        lengths[choices.randrange(size)] = 0
    return tuple(lengths)


def draw_sizes(choices):
    """The lengths, and the sizes that heads and features take. Half the time some coincide."""
    size = choices.choice([2, 3, 3, 4])
    lengths = draw_lengths(choices, size)
    widths = [n for n in (1, 2, 3, 4, 5, 6) if n != size]
    match choices.randrange(10):
        case 0:
            lengths = lengths[:1]
        case 1:
            lengths = (choices.choice([1, 2, 3, 4]),) * size
        case 2:
            lengths, widths = (size,) * size, [size]
        case 3:
            lengths, widths = (*lengths[1:], size), [size]
        case 4:
            widths = [size, size, choices.choice(widths)]
    return lengths, widths


def record_steps(c, count):
    """Records `count` steps at most, and returns the last result whose batch dim is certain."""
    features = [c.width() for _ in range(c.pick([0, 1, 1, 1, 2, 2]))]
    x = readable = c.input("own", *features)
    c.results.append(x)

    def take(c, table):
        result = advance(c, table, x)
        require(c.steps <= count)
        if c.steps == count:
            c.read(result)
        return result

    def settle(c):
        c.read(x)
        return x

    for _ in range(3 * MOST_STEPS):
        if c.steps >= count:
            break
        x = c.attempt(take, STEPS if x.ragged else REJOININGS) or x
        readable = c.attempt(settle) or readable
    return readable


def draw(seed):
    choices = random.Random(seed)
    mode = choices.choices(list(MODES), [4, 2, 2, 2])[0]
    dtype = torch.float32 if mode == "autocast" or choices.random() < 0.2 else torch.float64
    lengths, widths = draw_sizes(choices)
    other_lengths = lengths if choices.random() < 0.15 else draw_lengths(choices, len(lengths))
    batch = Batch(lengths, other_lengths, choices.choice(LAYOUTS))
    count = choices.randint(2, MOST_STEPS)
    total = choices.choice([None] * 8 + ["sum", "mean"])

    c = Recorder(choices, batch.size, widths, dtype, autocast=mode == "autocast")
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        x = record_steps(c, count)
    if total == "mean" and not x.dtype.is_floating_point:
        total = "sum"
    # A dense batch that has met only a ragged size may still be waiting to know its batch dim.
    nested = (True,) if x.ragged else (False, True) if x.origin == "size" else (False,)
    sizes = {value.size(d) for value in c.results for d in value.regular}
    return Chain(
        seed=seed,
        mode=mode,
        dtype=dtype,
        batch=batch,
        inputs=tuple(c.inputs),
        lines=tuple(c.lines),
        result=x.text,
        batch_dim=x.batch,
        result_dtype=x.dtype,
        total=total,
        rank=0 if total else x.rank,
        may_be_nested=(False,) if total else nested,
        writes_input=c.writes_input,
        has_sized_values=any(value.origin == "size" for value in c.results),
        regular_sizes=frozenset(sizes.union(c.ambiguous_batch_sizes, *(s.shape for s in c.inputs))),
        ambiguous_batch_sizes=frozenset(c.ambiguous_batch_sizes),
    )


def check(chain):
    outcome = judge(chain, chain.batch)
    if outcome.kind in (*FAILURES, "open") and chain.batch.size in chain.regular_sizes:
        other = judge(chain, chain.distinct_batch())
        if other.kind == "refused" and "must have that size or 1" in other.detail:
            return Outcome("hidden error")
    suspect = outcome.kind == "refused" and chain.sizes_coincide() and min(chain.batch.lengths) > 0
    if suspect and judge(chain, chain.distinct_batch()).kind == "right":
        return Outcome("coincidence", outcome.detail)
    return outcome


def stored_dims(x):
    return _C.stored_dims(_C.form_of(x)[2], x.dim())


def check_in_scope(chain):
    """Runs the chain inside `batched`, where no coincidence of sizes may matter."""
    own = [spec.name for spec in chain.inputs if spec.kind in ("rows", "counts")]
    scoped = torch_jagged.batched(chain.per_sequence, per_sequence=own)
    chain = dataclasses.replace(chain, may_be_nested=(False, True))
    places = []

    def function(*inputs):
        result = scoped(*inputs)
        if chain.total:
            return getattr(result, chain.total)()
        # Where the batch of one was lost, the result may show it in another dim of size 1.
        fits = [d for d, n in enumerate(result.shape) if type(n) is int and n == chain.batch.size]
        if result.is_nested:
            fits = [stored_dims(result).index(0)]
        places.append(chain.batch_dim if chain.batch_dim in fits else fits[0])
        if places[0] != chain.batch_dim and result.size(chain.batch_dim) == 1:
            return result.transpose(places[0], chain.batch_dim)
        return result

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = judge(chain, chain.batch, function)
    fallbacks = [str(w.message) for w in caught if w.category is torch_jagged.FallbackWarning]
    if outcome.kind == "refused":
        return Outcome("broken", outcome.detail)
    if outcome.kind == "right" and places not in ([], [chain.batch_dim]):
        return Outcome("misplaced")
    return Outcome("slow", fallbacks[0]) if fallbacks and outcome.kind == "right" else outcome


def check_compiled(chain):
    """Runs one compiled function on two batches. A batch that eager code refuses is skipped."""
    torch.compiler.reset()
    compiled = torch.compile(chain.function, backend="aot_eager")
    for batch in (chain.batch, chain.another_batch()):
        eager = judge(chain, batch)
        if eager.kind != "right":
            return eager
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcome = judge(chain, batch, compiled)
        if outcome.kind != "right":
            kind = "broken" if outcome.kind == "refused" else outcome.kind
            return Outcome(kind, f"on {batch.lengths}: {outcome.detail}")
    fallbacks = [str(w.message) for w in caught if w.category is torch_jagged.FallbackWarning]
    return Outcome("slow", fallbacks[0]) if fallbacks else outcome


class Report:
    """The outcomes of some seeds. `check` takes a chain and returns its outcome."""

    def __init__(self, seeds, check=check):
        self.counts = collections.Counter()
        self.refusals = collections.Counter()
        self.failures = collections.defaultdict(list)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for seed in seeds:
                chain = draw(seed)
                self._add(chain, check(chain))

    def _add(self, chain, outcome):
        self.counts[outcome.kind] += 1
        if outcome.kind in ("refused", "slow"):
            self.refusals[re.sub(r"[\[(][^a-ik-z]*[\])]|\b\d+\b", "_", outcome.detail)] += 1
        elif outcome.kind in (*FAILURES, "coincidence", "misplaced"):
            self.failures[outcome.kind].append((chain, outcome))

    def share(self, kind):
        return self.counts[kind] / self.counts.total()

    def shortest(self, kind, count=5):
        failures = sorted(self.failures[kind], key=lambda failure: len(failure[0].source(None)))
        return "\n".join(
            f"# seed {chain.seed}, {kind}. {outcome.detail}\n{chain.script()}\n"
            for chain, outcome in failures[:count]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000, help="how many chains to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, default=5, help="how many failures of each kind")
    parser.add_argument("--verbose", action="store_true", help="print each chain before it runs")
    parser.add_argument("--compiled", action="store_true", help="under torch.compile")
    parser.add_argument("--scope", action="store_true", help="inside batched")
    options = parser.parse_args()
    check_one = check_compiled if options.compiled else check_in_scope if options.scope else check

    def check_aloud(chain):
        print(f"# seed {chain.seed}\n{chain.script()}\n", flush=True)
        return check_one(chain)

    faulthandler.enable()  # the traceback of a crash names the seed, as "<chain 123>"
    torch.set_num_threads(1)
    torch_jagged.enable()
    began = time.perf_counter()
    seeds = range(options.start, options.start + options.count)
    report = Report(seeds, check_aloud if options.verbose else check_one)

    print(f"{options.count} chains in {time.perf_counter() - began:.0f} s")
    for kind, count in report.counts.most_common():
        print(f"{count:7} {kind} ({report.share(kind):.1%})")
    print("\nThe commonest refusals:")
    for message, count in report.refusals.most_common(3 * options.show):
        print(f"{count:7} {message[:160]}")
    for kind in (*FAILURES, "coincidence", "misplaced"):
        if report.counts[kind]:
            print(f"\n{report.shortest(kind, options.show)}")
    return any(report.counts[kind] for kind in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
