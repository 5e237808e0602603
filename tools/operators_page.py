"""Prints docs/operators.md from the rule tables."""

from collections import defaultdict

import torch_jagged

INTRODUCTION = """\
# Operators

This page lists the ATen ops that have a *rule*, which is an implementation for jagged tensors.
`make docs` generates it. A function of `torch` or `torch.nn.functional` is covered if the ATen ops
that it calls are. In-place and `out=` forms work wherever the plain op has a rule, apart from those
that change a shape in place, such as `transpose_`.

An op that is not listed, or that belongs to another library, **falls back**: it runs on each
sequence, with gradients, and gives one `FallbackWarning`. If it works along the batch dim, writes
to an argument or returns a view, it raises `NotImplementedError` instead.

The tables say how an op runs when its `dim` is the batch dim, the ragged dim or a regular dim. An
op that takes no dim has a single entry, in the first of those columns.

| word | how the op runs |
| --- | --- |
| kernel | a threaded jagged kernel |
| dense | a fixed number of dense ops on the values |
| view | no data moves |
| composite | through other ops on this page |
| loop | one dense call for each distinct length, with no warning; it breaks a compiled graph |
| fallback | one dense call for each sequence, with a warning |
| no | raises an error |

A reduction over the batch must also reduce the ragged dim, unless all lengths are equal. These run
as a loop, whatever their entry says:

- a matrix product whose two operands and result each have two or more ragged dims;
- transposed convolutions of images, and convolutions, pooling and interpolation of volumes;
- other convolutions and pooling of large images, for which the loop is the fastest way."""

METHODS = {
    "K": "kernel",
    "D": "dense",
    "V": "view",
    "C": "composite",
    "L": "loop",
    "F": "fallback",
    "-": "no",
}


def main() -> None:
    families: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for overload, family, method in torch_jagged._C.coverage():
        if overload.startswith("aten::"):
            families[family][method].add(overload.removeprefix("aten::").partition(".")[0])
    print(INTRODUCTION)
    for family, rows in sorted(families.items()):
        print(f"\n## {family}\n\n| ops | batch dim | ragged dim | regular dim |")
        print("| --- | --- | --- | --- |")
        for method, names in sorted(rows.items()):
            plain = sorted(name for name in names if not (name[-1] == "_" and name[:-1] in names))
            cells = [METHODS[letter] for letter in method] + [""] * (3 - len(method))
            print(f"| {', '.join(f'`{name}`' for name in plain)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
