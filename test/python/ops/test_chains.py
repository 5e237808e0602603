"""A seeded share of the random chains in support/chains.py, and checks of that tester itself."""

import dataclasses

import chains
import pytest
import torch
from chain_judging import MODES, judge, make_inputs, run_loop
from chain_recording import Input

SEEDS = range(4000)
LEAST_SHARE_RIGHT = 0.85


@pytest.fixture(autouse=True)
def _one_thread(threads):
    threads(1)  # the tensors are tiny


def test_chains_match_the_loop():
    report = chains.Report(SEEDS)
    for kind in chains.FAILURES:
        if report.counts[kind]:
            pytest.fail(f"{dict(report.counts)}\n\n{report.shortest(kind)}", pytrace=False)
    assert report.share("right") >= LEAST_SHARE_RIGHT, report.refusals.most_common(10)
    assert report.share("unstable") + report.share("open") < 0.01
    assert report.share("spreads nan") < 0.001


def test_chains_in_a_scope_match_the_loop():
    report = chains.Report(SEEDS, chains.check_in_scope)
    for kind in chains.FAILURES:
        if report.counts[kind]:
            pytest.fail(f"{dict(report.counts)}\n\n{report.shortest(kind)}", pytrace=False)
    assert report.share("right") >= LEAST_SHARE_RIGHT, report.refusals.most_common(10)
    assert report.share("unstable") + report.share("misplaced") < 0.01


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_compiled_chains_match_the_loop(first):
    report = chains.Report(range(first, first + 6), chains.check_compiled)
    for kind in chains.FAILURES:
        if report.counts[kind]:
            pytest.fail(report.shortest(kind), pytrace=False)
    assert report.counts["right"] >= 3, report.refusals


def test_a_seed_gives_one_chain():
    assert [chains.draw(seed) for seed in range(20)] == [chains.draw(seed) for seed in range(20)]


def test_chains_treat_each_sequence_alone():
    """On equal lengths, plain torch can run a whole batch. It must agree with the loop."""
    compared = 0
    for chain in map(chains.draw, range(300)):
        if chain.mode == "autocast" or chain.dtype != torch.float64:
            continue
        size = chain.another_batch().size
        batch = chains.Batch((5,) * size, (6,) * size, "packed")
        inputs = make_inputs(chain, batch)
        want = run_loop(chain, batch, inputs)["result"]
        with MODES[chain.mode]():
            got = chain.function(*(torch.stack(v) if isinstance(v, list) else v for v in inputs))
            got = [got] if chain.total else list(got.unbind(chain.batch_dim))
        torch.testing.assert_close(
            got, want, rtol=1e-4, atol=1e-4, equal_nan=True, msg=chain.script(batch)
        )
        compared += 1
    assert compared > 150


def raising(error):
    def function(x):
        raise error

    return function


@pytest.mark.parametrize("mode", ["grad", "autocast"])
@pytest.mark.parametrize(
    ("function", "kind", "detail"),
    [
        (lambda x: x.sum(1), "right", ""),
        (lambda x: x.mean(1), "wrong", "values"),
        (lambda x: x.sum(1).mT, "wrong", "shape"),
        (lambda x: x.sum(1).double(), "wrong", "dtype"),
        (lambda x: x.sum(1).detach(), "wrong", "gradient"),
        (raising(NotImplementedError("sum: not supported")), "refused", "NotImplementedError"),
        (raising(RuntimeError("INTERNAL ASSERT FAILED")), "broken", "RuntimeError"),
        (raising(KeyError("sum")), "broken", "KeyError"),
    ],
)
def test_planted_faults_are_found(mode, function, kind, detail):
    chain = dataclasses.replace(
        chains.draw(0),
        mode=mode,
        dtype=torch.float32,
        inputs=(Input("x", "own", (4,)),),
        lines=("v1 = x.sum(1)",),
        result="v1",
        result_dtype=torch.float32,
        batch_dim=0,
        rank=2,
        total=None,
        may_be_nested=(False,),
        writes_input=False,
    )
    outcome = judge(chain, chains.Batch((3, 1, 2), (), "holes"), function)
    assert (outcome.kind, outcome.detail.partition(":")[0]) == (kind, detail)
