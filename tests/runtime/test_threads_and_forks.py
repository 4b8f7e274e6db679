import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw

from support.matmuls import (
    K,
    M,
    N,
    assert_equal,
    assert_wrote,
    each_kernel,
    options,
    ref_matmul,
    run_python,
    unseen_identity,
)


@each_kernel
def test_four_threads_make_the_first_call_at_once(kind, tmp_path):
    barrier, epilogue = threading.Barrier(4), unseen_identity()
    pairs = [(kind.integers(M + 8 * i, K), kind.integers(K, N)) for i in (0, 0, 1, 1)]

    def work(pair):
        barrier.wait()
        return [tw.matmul(*pair, epilogue=epilogue) for _ in range(20)]

    with options(cache_dir=tmp_path), ThreadPoolExecutor(4) as pool:
        for pair, results in zip(pairs, pool.map(work, pairs), strict=True):
            expected = ref_matmul(*pair)
            for result in results:
                assert_equal(result, expected)


@each_kernel
@pytest.mark.parametrize("rows", [M, M + 8], ids=["warm", "unseen shape"])
def test_a_call_is_a_new_threads_first_act(kind, rows):
    a, b, out, epilogue = kind.integers(rows, K), kind.integers(K, N), kind.out(rows, N), unseen_identity()
    tw.matmul(a[:M], b, out=kind.out(M, N), epilogue=epilogue)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tw.matmul, a, b, out=out, epilogue=epilogue).result()
    assert_wrote(out, ref_matmul(a, b))


def test_four_threads_make_the_first_call_of_a_process():
    script = """
        import threading, numpy, tilewright as tw
        from concurrent.futures import ThreadPoolExecutor

        def work(value):
            a = numpy.full((8, 8), value, "f")
            barrier.wait()
            return int(tw.matmul(a, a).mean())

        barrier = threading.Barrier(4)
        print(list(ThreadPoolExecutor(4).map(work, range(4))))
    """
    assert run_python(script) == "[0, 8, 32, 72]"


def test_the_host_works_before_and_after_a_fork():
    script = """
        import os, signal, numpy, tilewright as tw

        def right(size):
            a = numpy.ones((size, size), "f")
            return bool((tw.matmul(a, a) == size).all())

        before = right(384)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os._exit(0 if right(384) and right(392) else 1)
        print(before, right(384), os.waitpid(child, 0)[1])
    """
    assert run_python(script) == "True True 0"


@pytest.mark.gpu
def test_a_forked_child_can_start_the_gpu_after_its_parent_used_the_host():
    script = """
        import os, signal, numpy, torch, tilewright as tw

        print(tw.matmul(numpy.ones(8, "f"), numpy.ones(8, "f")), flush=True)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            a = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda")
            os._exit(0 if (tw.matmul(a, a) == 256).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(script).split() == ["8.0", "0"]
