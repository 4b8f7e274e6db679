"""Streams, graphs and launches that are still in flight."""

import pytest
import torch

import tilewright as tw

from support.matmuls import K, Kind, M, N, assert_equal, assert_wrote, exact, options, ref_matmul, unseen_identity

pytestmark = pytest.mark.gpu

LONG = 100_000_000  # cycles


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def kind(request):
    return Kind("cuda", request.param)


def test_work_goes_to_the_current_stream(kind):
    """The first shape loads the kernel, which may wait for the GPU. The second is cold and then warm without that."""
    b, epilogue, streams = kind.ones(K, N), unseen_identity(), [torch.cuda.Stream(), torch.cuda.Stream()]
    for value, rows in enumerate((M, M + 8, M + 8, M + 8), 2):
        a = kind.ones(rows, K)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[value % 2]):
            torch.cuda._sleep(LONG)
            a.fill_(value)
            assert_equal(tw.matmul(a, b, epilogue=epilogue), torch.full((rows, N), value * K))


def test_the_default_stream_is_used_again_after_a_side_stream(kind):
    a, b = kind.ones(M, K), kind.ones(K, N)
    for value in (2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            tw.matmul(a, b)
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG)
        a.fill_(value)
        assert_equal(tw.matmul(a, b), torch.full((M, N), value * K))


def test_a_chain_of_matmuls_each_reads_what_the_last_wrote(kind):
    start, shift = kind.integers(1024, 1024), torch.eye(1024, dtype=kind.dtype, device="cuda").roll(1, 1)
    x, y = start.clone(), torch.empty_like(start)
    tw.matmul(x, shift, out=y)
    torch.cuda._sleep(LONG)
    for _ in range(100):
        x, y = tw.matmul(x, shift, out=y), x
    assert_equal(x, start.roll(100, 1))


def test_unsynchronized_matmuls_of_two_shapes_over_reused_memory(kind):
    pairs = [(kind.integers(m, k), kind.integers(k, n)) for m, n, k in ((M, N, K), (N, K, 256)) * 2]
    expected = [ref_matmul(a, b).to("cuda", kind.dtype) for a, b in pairs]
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for step in range(504):
        if step == 4:
            torch.cuda._sleep(3 * LONG)
        a, b = pairs[step % 4]
        wrong += (tw.matmul(a.clone(), b.clone()) != expected[step % 4]).sum()
    assert wrong.item() == 0


@pytest.mark.parametrize("compiled", [True, False], ids=["unseen shape", "uncompiled"])
def test_graph_capture(kind, compiled, tmp_path):
    shift = 5 if compiled else 7  # so that no other test has loaded the kernel

    def layer(x, out=None):
        return tw.linear(x, w, bias, epilogue=lambda acc, scale: acc * scale + shift, epilogue_args=(2,), out=out)

    x, w, bias, out = kind.integers(M + 8, K), kind.integers(N, K), kind.integers(N), kind.out(M + 8, N)
    graph = torch.cuda.CUDAGraph()
    with options(cache_dir=tmp_path):
        if compiled:
            layer(x[:M])
        with torch.cuda.graph(graph):
            result = layer(x)
            layer(x, out)
    for _ in range(3):
        x.copy_(kind.integers(M + 8, K))
        layer(kind.integers(M + 8, K))
        graph.replay()
        expected = (ref_matmul(x, w.T) + exact(bias)) * 2 + shift
        assert_equal(result, expected)
        assert_wrote(out, expected)


def test_no_memory_is_taken_beyond_the_result_and_the_workspace(kind):
    a, b = kind.ones(512, 512), kind.ones(512, 512).T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = tw.matmul(a, b)
    taken, args = torch.cuda.max_memory_allocated() - before, tw.GemmArguments(a, b, result)
    assert taken <= result.nbytes + tw.find_kernels(args)[0].workspace_bytes(args)


@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "m", "n"), [(1, 1, 8), (1, 3 * 128, 256), (3, 5 * 128 - 1, 776), (137, 8, 8)])
def test_a_cluster_finishes_an_odd_number_of_tiles(batch, m, n):
    kind = Kind("cuda", torch.bfloat16)
    a, b = kind.integers(batch, m, K), kind.integers(batch, K, n)
    clustered = tw.find_kernels(tw.GemmArguments(a, b, kind.out(batch, m, n)), filter=lambda x: x.design.cluster > 1)
    assert clustered
    expected = ref_matmul(a, b)
    for kernel in clustered:
        assert_wrote(tw.matmul(a, b, out=kind.out(batch, m, n), kernel=kernel.metadata.name), expected)
