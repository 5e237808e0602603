"""A case is a function whose parameters name the operands that it takes.

x, y: (B, j, 6) with equal lengths.  z: the same with other lengths.  s: (B, j).
i: (B, j) integers under 6.  c: dense (B, 6).  m: dense (B, 6, 6).  w: a (9, 6) weight.
j and k: the ragged sizes of x and z.  p: x @ z.mT, with two ragged dims.
g: images, of shape (B, 2, j, k).  t: a copy of x, to write to.
"""

import inspect

import torch
import torch.nn.functional as F
from oracle import LENGTHS, OTHER_LENGTHS, sequences, tokens


def sdpa(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def heads(x):
    """(B, j, 6) as (B, 2, j, 3)."""
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def may_wait(function):
    """It may wait for a device, as it makes new lengths there or computes with the ragged size."""
    function.may_wait = True
    return function


class Case:
    def __init__(self, function):
        self.function = function
        self.operands = list(inspect.signature(function).parameters)
        self.may_wait = hasattr(function, "may_wait")
        # pytest names the test after this.
        self.__name__ = " ".join(inspect.getsource(function).partition(":")[2].split()).strip(",")

    def uses(self, *words):
        return any(word in self.__name__ for word in words)

    def __call__(self, x, y, z, s, i, c, m, w):
        given = {"x": x, "y": y, "z": z, "s": s, "i": i, "c": c, "m": m, "w": w}
        derived = {
            "j": lambda: x.size(1),
            "k": lambda: z.size(1),
            "p": lambda: x @ z.mT,
            "g": lambda: heads(x) @ heads(z).mT,
            "t": lambda: x if x.is_nested else x.clone(),  # a jagged argument is no leaf
        }
        operands = {n: given[n] if n in given else derived[n]() for n in self.operands}
        result = self.function(**operands)
        return operands.get("t", result)


def cases(*functions):
    return [Case(function) for function in functions]


def program_of(case, lengths=LENGTHS, other=OTHER_LENGTHS, dtype=torch.float64):
    """The case as a function, with its arguments as lists of sequences, and its weight."""
    weight = torch.randn(9, 6).to(dtype).requires_grad_()

    def program(x, y, z, s, i, c, m, weight=weight):
        return case(x, y, z, s, i, c, m, weight)

    arguments = (
        sequences(6, lengths=lengths, dtype=dtype),
        sequences(6, lengths=lengths, dtype=dtype),
        sequences(6, lengths=other, dtype=dtype),
        sequences(lengths=lengths, dtype=dtype),
        tokens(6, lengths),
        torch.randn(len(lengths), 6).to(dtype),
        torch.randn(len(lengths), 6, 6).to(dtype),
    )
    return program, arguments, weight
