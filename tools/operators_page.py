"""Prints docs/operators.md from the rule tables."""

from collections import defaultdict

import torch_jagged

INTRODUCTION = """\
# Operators

This page lists the ATen ops that have a *rule*, which is an implementation for jagged tensors.
`make docs` generates it. A function of `torch` or `torch.nn.functional` is covered if the ATen ops
that it calls are. In-place and `out=` forms work wherever the plain op has a rule, apart from those
that change a shape in place, such as `transpose_`. So do the `_copy` forms of views and the
`_foreach_` forms. Internal ops, and queries such as `size`, are not shown. Any other op
[runs once for each sequence](batched.md#an-op-without-a-rule).

The last column says how an op runs. Where it has three words, they are for a `dim` that is the
batch dim, the ragged dim and a regular dim, in that order.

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


# Public functions reach these, and have no op of their own name.
SHOWN_PRIVATE = ("_unique", "_upsample")


def is_shown(name: str, names: set[str], family: str, method: str) -> bool:
    """Whether a user calls this op, and the introduction does not already cover it."""
    is_private = name.startswith("_") and not name.startswith(SHOWN_PRIVATE)
    is_in_place = name.endswith("_") and name[:-1] in names
    is_view_copy = name.endswith("_copy") and (family, method) == ("Copies and factories", "C")
    return not (
        is_private or is_in_place or is_view_copy or "_backward" in name or family == "Facts"
    )


def listed(names: set[str], family: str, method: str) -> list[str]:
    shown = {name for name in names if is_shown(name, names, family, method)}
    if family == "Pointwise":
        shown = {"special_*" if name.startswith("special_") else name for name in shown}
    return [f"`{name}`" for name in sorted(shown)]


def main() -> None:
    families: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for overload, family, method in torch_jagged._C.coverage():
        if overload.startswith("aten::"):
            families[family][method].add(overload.removeprefix("aten::").partition(".")[0])
    print(INTRODUCTION)
    print("\n## The ops\n\n| family | ops | how they run |\n| --- | --- | --- |")
    for family, rows in sorted(families.items()):
        label = family
        for method, names in sorted(rows.items()):
            if shown := listed(names, family, method):
                words = ", ".join(METHODS[letter] for letter in method)
                print(f"| {label} | {', '.join(shown)} | {words} |")
                label = ""


if __name__ == "__main__":
    main()
