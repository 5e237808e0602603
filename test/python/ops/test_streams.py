"""CUDA streams and graphs."""

import pytest
import torch
import torch.nn.functional as F
from oracle import LENGTHS, jagged, offsets_of, sequences

import torch_jagged

pytestmark = pytest.mark.devices(cpu=False)
ops = torch.ops.jagged


@pytest.fixture
def side(device):
    if device.type != "cuda":
        pytest.skip("the emulated device has one stream")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def keep_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("layout", ["packed", "holes"])
def test_a_prefetched_batch_keeps_its_offsets(layout, side):
    batch = jagged(sequences(4), layout).cpu().pin_memory()
    batch.cuda().mean(1)  # the first launch of a kernel waits for the device
    with torch.cuda.stream(side):
        x = batch.to("cuda", non_blocking=True)
        x.mean(1)
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    keep_busy()
    got = x.mean(1)
    del x
    with torch.cuda.stream(side):  # these would take over the memory of the offsets
        zeros = [torch.zeros(8, dtype=torch.long) for _ in range(50)]
    torch.testing.assert_close(got.cpu(), batch.mean(1))
    assert not any(t.any() for t in zeros)


def test_two_streams_read_one_tensor(side):
    """What the first derives from the offsets is not ready when the second wants it."""
    parts = sequences(4)
    x, want = jagged(parts, "holes"), jagged(parts, "holes").mean(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        keep_busy()
        late = x.mean(1)
    early = x.mean(1)
    torch.cuda.synchronize()
    torch.testing.assert_close([early, late], [want, want])


def test_backward_across_streams(side):
    def gradient(stream):
        x = source.detach().requires_grad_()
        y = x.sin()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            keep_busy()
            z = (x * y).softmax(1)
        torch.cuda.current_stream().wait_stream(stream)
        (z * y + z * z).sum().backward()
        return x.grad.values()

    source = jagged(sequences(4))
    torch.testing.assert_close(gradient(side), gradient(torch.cuda.current_stream()))


def test_a_graph_of_primitives_serves_other_lengths(side):
    def run():
        mixed = ops.attention(values, values, values, offsets, offsets, causal=True)
        products = ops.contract(ops.softmax(mixed, offsets), values, offsets)
        return ops.matmul(values, offsets, products), ops.argsort(values, offsets)

    values, offsets = torch.randn(900, 2, 8), offsets_of([300, 300, 300])
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    offsets.copy_(offsets_of([3, 890, 7]))
    graph.replay()
    torch.testing.assert_close(results, run())


def test_a_graph_of_jagged_tensors(side):
    def run():
        return F.scaled_dot_product_attention(x, x, x)[:, 1:].mean(1)

    x = torch_jagged.from_lengths(torch.randn(17, 8), LENGTHS)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    x.normal_()
    torch_jagged.from_lengths(torch.randn(8, 8), [1, 1, 1, 5])[:, 1:]  # reuses pinned memory
    graph.replay()
    torch.testing.assert_close(result, run())


@pytest.mark.parametrize("warm", [True, False])
def test_two_graphs_read_one_tensor(warm, side):
    """The second cannot rely on what the first derives from the offsets, as that may never run."""
    parts = sequences(4)
    x, want = jagged(parts, "holes"), jagged(parts, "holes").mean(1)
    if warm:
        x.mean(1)
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for graph in graphs:
        with torch.cuda.graph(graph):
            result = x.mean(1)
    graphs[1].replay()
    torch.testing.assert_close(result, want)


def test_ops_that_wait_are_kept_out_of_graphs():
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("jagged::"))
    tags = {name[8:]: getattr(ops, name[8:]).default.tags for name in names}
    unsafe = {name for name in tags if torch.Tag.cudagraph_unsafe in tags[name]}
    searches = {"nearest", "farthest", "maxsim", "_maxsim_matches", "_maxsim_backward", "_chosen"}
    assert unsafe == {"_check", "_checked_offsets", "_window_offsets", *searches}
