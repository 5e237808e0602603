"""What is promised on a device other than the CPU: few waits, and checks there."""

import subprocess
import sys
from pathlib import Path

import devices
import pytest
import torch
import torch.nn.functional as F
from cases import EVERY, program_of
from oracle import (
    LAYOUTS,
    LENGTHS,
    OTHER_LENGTHS,
    as_tuple,
    check,
    jagged,
    offsets_of,
    sequences,
)
from test_primitives import ARGUMENTS
from torch.nested import nested_tensor, nested_tensor_from_jagged

import torch_jagged

pytestmark = pytest.mark.devices(cpu=False)
ops = torch.ops.jagged


def test_a_raggedness_waits_once_at_most(device):
    values, padded = torch.randn(17, 4), torch.randn(4, 7, 4)
    offsets, lengths = offsets_of(LENGTHS), torch.tensor(LENGTHS)
    on_cpu, host_lengths = jagged(sequences(4), "holes").cpu(), lengths.cpu()
    pinned = on_cpu.pin_memory()
    makers = [
        (1, lambda: nested_tensor_from_jagged(values, offsets)),
        (1, lambda: nested_tensor_from_jagged(values, offsets, lengths, max_seqlen=7)),
        (1, lambda: torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)),
        (1, lambda: torch_jagged.from_lengths(values, lengths)),
        (0, lambda: torch.nested.narrow(padded, 1, 0, host_lengths, layout=torch.jagged)),
        (0, lambda: torch_jagged.from_lengths(values, LENGTHS)),
        (0, lambda: nested_tensor(list(values.split(LENGTHS)), layout=torch.jagged)),
        (0, lambda: pinned.to(device, non_blocking=True)),
    ]
    for i, (allowed, make) in enumerate(makers):
        with devices.counting_waits(device) as waits:
            x = make()
            x.softmax(1).amax(1), x.to_padded_tensor(0.0), x.unbind(), x[:, 0], x.shape
            assert waits() == allowed, i


@pytest.mark.parametrize("case", [c for c in EVERY if not c.may_wait])
def test_an_op_waits_no_more_than_the_dense_one(case, device):
    """Forward and backward, once the operands exist."""
    program, arguments, weight = program_of(case)

    def waits_of(operands):
        operands = [t.detach().requires_grad_(t.is_floating_point()) for t in operands]
        leaves = [t for t in (*operands, weight) if t.requires_grad]
        with devices.counting_waits(device) as waits:
            results = as_tuple(program(*operands))
            if losses := [result.sum().real for result in results if result.requires_grad]:
                torch.autograd.grad(sum(losses), leaves, allow_unused=True)
            return waits()

    dense = waits_of(a[0][None] for a in arguments)
    assert waits_of(jagged(a) if isinstance(a, list) else a for a in arguments) <= dense


def test_primitives_do_not_wait(device):
    for name in ARGUMENTS.keys() - {"to_padded", "from_padded", "select"}:  # they report lengths
        arguments = ARGUMENTS[name](offsets_of([3, 1, 4]))
        with devices.counting_waits(device) as waits:
            result = getattr(ops, name)(*arguments)
            if result.requires_grad:
                result.sum().backward()
            assert waits() == 0, name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "softmax(x, torch.tensor([0, 6, 3, 9]))",
            "jagged::softmax: offsets must not decrease, but offsets[2] = 3 follows 6",
        ),
        (
            "attention(x, x, x, *[torch.tensor([0, 2, 9])] * 2, max_seqlen=5)",
            "max_seqlen must bound all lengths, but it is 5 and sequence 1 has length 7",
        ),
    ],
    ids=["offsets", "max_seqlen"],
)
def test_a_primitive_checks_on_the_device(call, message, device):
    script = f"""
import devices, torch
if "{device.type}" == "emulated":
    devices.register_emulated()
with torch.device("{device.type}"):
    x = torch.ones(9, 1, 8)
    print(torch.ops.jagged.{call}.cpu())
"""
    command = [sys.executable, "-u", "-c", script]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(devices.__file__).parent
    )
    assert done.returncode != 0
    assert message in done.stdout


def test_constructors_raise_on_the_host():
    with pytest.raises(RuntimeError, match=r"offsets\[2\] = 3 follows offsets\[1\] = 6"):
        nested_tensor_from_jagged(torch.ones(9), torch.tensor([0, 6, 3, 9]))
    with pytest.raises(RuntimeError, match="sequence 0 has 3 rows in one and 4 in the other"):
        jagged(sequences(2)) + jagged(sequences(2, lengths=OTHER_LENGTHS))
    with pytest.raises(RuntimeError, match="jagged::sum: offsets must end at the 9 rows"):
        ops.sum(torch.ones(9), torch.tensor([0]))
    with pytest.raises(IndexError, match="sequence 1 has length 0"):
        jagged(sequences(2, lengths=(2, 0))).amax(1)


def test_offsets_given_to_a_primitive_may_change():
    values, offsets = torch.ones(6, requires_grad=True), torch.tensor([0, 2, 6])
    ops.cumprod(values, offsets).sum().backward()
    ops.to_padded(values, offsets)
    offsets[1] = 5
    assert ops.to_padded(values, offsets).sum(1).tolist() == [5, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_there_and_back(layout, device):
    check(lambda x: (x.cpu() * 2).to(device).softmax(1), sequences(3), layout=layout)


def test_compiled_code():
    def block(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 1:].softmax(1)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    check(lambda x: compiled(x * 1) if x.is_nested else block(x), sequences(4))
