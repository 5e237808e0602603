"""Prints docs/operators.md from the rule tables."""

from collections import defaultdict

import torch_jagged

INTRODUCTION = """\
# Operators

Every ATen op that works on jagged tensors. `make docs` writes this page from the rule tables, and
any op that is missing raises `NotImplementedError`. A function of `torch` or `torch.nn.functional`
works if the ops that it calls do. In-place and `out=` forms work wherever the plain op does, apart
from those that change a shape in place, such as `transpose_`.

| word | how the op runs |
| --- | --- |
| kernel | a threaded jagged kernel |
| dense | a fixed number of dense ops on the values |
| view | no data moves |
| composite | through other ops on this page |
| loop | one dense call for each sequence: slow on large batches, and not traceable |
| no | raises an error |

A row with one entry is for ops that take no dim. A reduction over the batch must also reduce the
ragged dim, unless all lengths are equal. A matrix product whose two operands and result each have
two ragged dims runs as a loop."""

METHODS = {"K": "kernel", "D": "dense", "V": "view", "C": "composite", "L": "loop", "-": "no"}


def main() -> None:
    families: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for overload, family, method in torch_jagged._C.coverage():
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
