"""Kernels in Triton: compiled with no GPU, interpreted, and run. See also `recorded_launches.py`."""

import functools
import operator

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.catalog import Launch, TritonKernel

from support.matmuls import options, refused, run_python
from support.providers import INTERPRETING, in_interpreter, kernel_class, only_kernel, registered, where_triton_runs

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr = 1024):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


@triton.jit
def matmul(a, b, out, m, n, k, a_strides, b_strides, out_strides, ACCUMULATOR: tl.constexpr):
    rows, columns = (
        tl.program_id(0) * 128 + tl.arange(0, 128)[:, None],
        tl.program_id(1) * 128 + tl.arange(0, 128)[None],
    )
    total, start = tl.zeros((128, 128), ACCUMULATOR), 0
    while start < k:
        down, across = start + tl.arange(0, 128)[:, None], start + tl.arange(0, 128)[None]
        x = tl.load(a + rows * a_strides[0] + across * a_strides[1], mask=(rows < m) & (across < k), other=0.0)
        y = tl.load(b + down * b_strides[0] + columns * b_strides[1], mask=(down < k) & (columns < n), other=0.0)
        total = tl.dot(x, y, total)
        start += 128
    tl.store(out + rows * out_strides[0] + columns * out_strides[1], total, mask=(rows < m) & (columns < n))


@triton.jit
def described_fill(out, value, n):
    descriptor = tl.make_tensor_descriptor(out, [n], [1], [128])
    descriptor.store([tl.program_id(0) * 128], tl.full([128], value, tl.float32))


@triton.jit
def annotated(out: "*fp16", n: tl.int16):  # noqa: F722
    tl.store(out, n)


def adder(arguments=lambda x: (x.a, x.b, x.out, *x.out.shape), function=add, alignment=None, **keywords):
    return kernel_class(
        TritonKernel,
        tw.ElementwiseArguments,
        lambda kernel, args: kernel.build(args, function, **keywords),
        lambda args, _: Launch(*arguments(args), grid=-(-args.out.shape[0] // 1024)),
        attributes={"alignment": alignment},
        members={"implements": operator.add},
    )


def multiplier(**keywords):
    def launch(x, _):
        arrays, grid = (x.a, x.b, x.out), (-(-x.m // 128), -(-x.n // 128))
        return Launch(*arrays, x.m, x.n, x.k, *(view.strides for view in arrays), tw.lang.float32, grid=grid)

    build = functools.partial(TritonKernel.build, function=matmul, **keywords)
    return kernel_class(TritonKernel, tw.GemmArguments, build, launch)


def compiled(cls, n=4096, dtype="float32"):
    args = tw.ElementwiseArguments(*[tw.ArraySpec((n,), dtype)] * 3)
    return only_kernel(cls, args).compile(args)


def parameters(artifact):
    return {name: (type, divisor) for name, _, type, divisor in artifact.details["interface"]["parameters"]}


def test_importing_and_searching_load_neither_triton_nor_torch():
    script = """
        import sys, tilewright as tw
        print(tw.find_kernels(tw.FillArguments(tw.ArraySpec((9,), "int8")))[0], {"triton", "torch"} & set(sys.modules))
    """
    assert run_python(script, TILEWRIGHT_VENDOR="kunlunxin") == "<kernel kunlunxin_zero> set()"


def test_only_what_is_promised_is_assumed():
    plain, promised = compiled(adder()), compiled(adder(alignment=64, divisibility={"n": 16}))
    assert (parameters(plain)["out"], parameters(plain)["n"]) == (("float32", 4), ("int32", 1))
    assert (parameters(promised)["out"], parameters(promised)["n"]) == (("float32", 16), ("int32", 16))
    assert promised.payload != plain.payload
    assert compiled(adder(), n=1).payload == compiled(adder(), n=4099).payload == plain.payload


def test_a_large_array_makes_every_integer_wide():
    assert parameters(compiled(adder(lambda x: (x.a, x.b, x.out, 5)), n=2**31))["n"] == ("int64", 1)


def test_the_cache_and_on_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    first = compiled(adder(num_warps=2))
    with options(on_compile="error"):
        assert compiled(adder(num_warps=2)).payload == first.payload
        with refused(RuntimeError, "the kernel add for sm_.* is not in the cache"):
            compiled(adder(num_warps=16))
    with options(on_compile="warn"), pytest.warns(UserWarning, match="not in the cache"):
        assert compiled(adder(num_warps=16)).details["interface"]["block"] == (512, 1, 1)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"arguments": lambda x: (x.a, x.b)}, ValueError, r"add takes 5 arguments \(a, b, out, n, BLOCK\).* gives 2"),
        ({"arguments": lambda x: (x.a, x.b, x.out, 1, 2, 3)}, ValueError, "the launch gives 6"),
        ({"arguments": lambda x: (x.a, x.b, x.out, 1, x.a)}, TypeError, "BLOCK is an array of the call"),
        ({"arguments": lambda x: (x.a, x.b, x.out, [1])}, TypeError, r"n is \[1\], which Triton cannot compile in"),
        ({"arguments": lambda x: (x.a, x.b, x.out, 2**64)}, ValueError, "n does not fit in int64"),
        ({"arguments": lambda x: (x.a, x.b, x.out, 1, 1000)}, RuntimeError, "(?s)cannot compile add.*power of 2"),
        ({"arguments": lambda x: (tw.tensor_map(x.a, (32,)), x.b, x.out, 1)}, TypeError, "a is a tensor map"),
        ({"arguments": lambda x: (x.out, 1), "function": annotated}, TypeError, "out is annotated as .fp16"),
        ({"function": add.fn}, TypeError, "must be made by @triton.jit"),
        ({"function": triton.heuristics({})(add)}, TypeError, "and by nothing more"),
        ({"divisibility": {"n": 3}}, ValueError, "n is not divisible by 3"),
        ({"divisibility": {"m": 4}}, ValueError, "divisibility names m"),
        ({"divisibility": {"a": 4}}, ValueError, "not an integer"),
        ({"divisibility": 16}, TypeError, "must be a dictionary"),
        ({"num_warps": 3}, ValueError, "power of 2"),
        ({"num_wraps": 4}, ValueError, "no option num_wraps"),
        ({"launch_cooperative_grid": True}, ValueError, "not supported"),
    ],
)
def test_a_bad_build_names_its_cause(keywords, error, words):
    with refused(error, words):
        compiled(adder(**keywords))


def test_an_annotation_decides_the_width():
    assert parameters(compiled(adder(lambda x: (x.out, 7), annotated), dtype="float16"))["n"] == ("int16", 1)
    with refused(ValueError, "n does not fit in int16"):
        compiled(adder(lambda x: (x.out, 70_000), annotated), dtype="float16")


def test_host_arrays_pass_it_by_outside_the_interpreter():
    x = torch.ones(5)
    with registered(adder()):
        assert "only with TRITON_INTERPRET=1" in tw.explain(tw.ElementwiseArguments(x, x, x)).reasons["mine"]
        with tw.simulate():
            assert "simulator does not run" in tw.explain(tw.ElementwiseArguments(x, x, x)).reasons["mine"]


def test_the_interpreter():
    in_interpreter(__file__)


@where_triton_runs
@pytest.mark.parametrize("native", [True, False])
def test_elementwise_chooses_it_and_every_call_is_right(place, native):
    with registered(adder(alignment=16)), options(use_tvm_ffi=native):
        for n in (1, 2500, 2500, 4096):
            a, b, out = torch.randn(n, device=place), torch.randn(n, device=place), torch.zeros(n + 1, device=place)
            assert tw.explain(tw.ElementwiseArguments(a, b, out[:n])).chosen.metadata.name == "mine"
            version = out._version
            tw.elementwise(operator.add)(a, b, out=out[:n])
            assert out._version > version
            assert out.tolist() == [*(a + b).tolist(), 0]
        assert torch.equal(tw.elementwise(operator.add)(a[1:], b[1:]), (a + b)[1:])  # misaligned, so by another kernel


@where_triton_runs
def test_matmul_chooses_it_and_a_saved_artifact_serves_other_sizes(place):
    def factors(m, n, k):
        a, b = (torch.randint(-3, 4, shape, device=place).half() for shape in ((m, k), (n, k)))
        return a, b.T, (a.float() @ b.T.float()).half()

    with registered(multiplier(num_warps=8)):
        a, b, expected = factors(130, 70, 200)
        assert torch.equal(tw.matmul(a, b), expected)
        kernel = tw.find_kernels(args := tw.GemmArguments(a, b, expected))[0]
        assert kernel.metadata.name == "mine"
        artifact = tw.Artifact.load(bytes(kernel.compile(args)))
        a, b, expected = factors(17, 129, 33)
        kernel.run(tw.GemmArguments(a, b, out := torch.zeros_like(expected)), artifact)
        assert torch.equal(out, expected)


if INTERPRETING:

    def test_numpy_arrays_are_interpreted_too():
        a = np.arange(5, dtype=np.float32)
        a.flags.writeable = False
        with registered(adder()):
            assert tw.elementwise(operator.add)(a, a, kernel="mine").tolist() == [0, 2, 4, 6, 8]


@pytest.mark.gpu
def test_a_graph_replays_it():
    a, out = torch.ones(2000, device="cuda"), torch.zeros(2000, device="cuda")
    with registered(adder()), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tw.elementwise(operator.add)(a, a, out=out, kernel="mine")
    a.fill_(4)
    graph.replay()
    assert (out == 8).all()


@pytest.mark.hopper
def test_a_cluster_of_programs():
    a, b = torch.randn(2, 5000, device="cuda")
    with registered(adder(num_ctas=2)):
        assert torch.equal(tw.elementwise(operator.add)(a, b, kernel="mine"), a + b)


def described_filler():
    return kernel_class(
        TritonKernel,
        tw.FillArguments,
        lambda kernel, args: kernel.build(args, described_fill),
        lambda x, _: Launch(x.out, x.value, *x.out.shape, grid=-(-x.out.shape[0] // 128)),
        attributes={"alignment": 16},
    )


def test_a_descriptor_made_in_the_kernel_asks_for_scratch_memory():
    args = tw.FillArguments(tw.ArraySpec((1000,), "float32"), 1.5)
    with registered(described_filler()):
        assert tw.find_kernels(args, cc=90)[0].compile(args).details["interface"]["scratch_bytes"] == (128, 0)


@pytest.mark.hopper
def test_scratch_memory_is_given():
    with registered(described_filler()):
        for value in (1.5, 2.5):
            x = torch.zeros(1004, device="cuda")
            tw.fill_(x[:1000], value, kernel="mine")
            assert x.tolist() == [value] * 1000 + [0] * 4
