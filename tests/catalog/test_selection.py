"""`find_kernels`, `supports` and `explain`."""

import pytest
import torch

import tilewright as tw
from tilewright.kernels.gemm.thin.configs import CONFIGS as THIN
from tilewright.targets.cpu import Cpu
from tilewright.targets.cuda import Cuda

from support.catalog import EVERY_GPU_MATMUL, GPU_MATMULS, first_named
from support.catalog_kernels import PlusOne, Recorder, named, registered
from support.matmuls import refused, run_python


def gemm_args(m=512, n=512, k=512, dtype="bfloat16", **keywords):
    a, w, out = (tw.ArraySpec(shape, dtype) for shape in ((m, k), (n, k), (m, n)))
    return tw.GemmArguments(a, w.T, out, **keywords)


def names(kernels):
    return [kernel.metadata.name for kernel in kernels]


@pytest.fixture(autouse=True)
def nothing_is_generated(monkeypatch):
    for target in (Cuda, Cpu):
        monkeypatch.setattr(target, "emit", lambda *_: pytest.fail("a kernel was generated"))


def test_the_best_comes_first():
    kernels = tw.find_kernels(args := gemm_args(), cc=90)
    assert sorted(names(kernels)) == GPU_MATMULS
    assert names(kernels)[0].startswith("hopper") and names(kernels)[-1].startswith("portable")
    assert all(kernel.supports(args) for kernel in kernels)


def test_the_order_depends_on_the_sizes():
    small, large = (names(tw.find_kernels(gemm_args(m, m, dtype="float32"), cc=90)) for m in (64, 4096))
    assert sorted(small) == sorted(large) and small[0] != large[0]


def test_a_filter_keeps_the_order():
    everything = tw.find_kernels(gemm_args(), cc=90)
    clustered = tw.find_kernels(gemm_args(), cc=90, filter=lambda metadata: metadata.design.cluster == 2)
    assert names(clustered) == [name for name in names(everything) if "cluster2" in name] != []
    assert tw.find_kernels(gemm_args(), filter=lambda _: False) == []


@pytest.mark.parametrize(("cc", "roomy"), [(80, True), ((8, 9), False), ("sm_100", True), (12.0, False)])
def test_other_gpus_have_all_but_the_hopper_kernels_and_those_too_large_for_them(cc, roomy):
    expected = [x for x in GPU_MATMULS if "hopper" not in x and (roomy or x != "ampere_128x256")]
    assert sorted(names(tw.find_kernels(gemm_args(), cc=cc))) == expected


def test_cc_chooses_for_a_gpu_whatever_the_arrays_lie_on():
    args = tw.GemmArguments(*(torch.ones(64, 64, dtype=torch.bfloat16) for _ in range(3)))
    kernel = tw.find_kernels(args, cc=90)[0]
    assert kernel.metadata.name in GPU_MATMULS
    assert not set(names(tw.find_kernels(args))) & set(GPU_MATMULS)
    with refused(ValueError, "found for sm_90a, and the arrays are on cpu"):
        kernel.run(args)


def test_finding_loads_no_compiler_and_writes_nothing(tmp_path):
    script = """
        import tilewright as tw
        for device in ("cuda", "cpu"):
            x = tw.ArraySpec((64, 64), "float16", device=device)
            for args in (tw.GemmArguments(x, x, x), tw.ElementwiseArguments(x, x.T, x), tw.FillArguments(x)):
                assert tw.find_kernels(args)
        print("libnvrtc" in open("/proc/self/maps").read())
    """
    assert run_python(script, TILEWRIGHT_CACHE_DIR=tmp_path, CXX="no-such-compiler") == "False"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (gemm_args(k=63), "a has stride 63 on axis 0, which is not divisible by 8"),
        (gemm_args(dtype="float16"), "a is float16, not bfloat16"),
        (gemm_args(k=0), "not divisible|empty axis"),
        (tw.GemmArguments(*[tw.ArraySpec((64, 64), "bfloat16")] * 3), "b has stride 64 on axis 0, which is not 1"),
        (tw.GemmArguments(*[tw.ArraySpec((2, 64, 64), "bfloat16")] * 3), "a has 3 axes, not 2"),
        (tw.FillArguments(tw.ArraySpec((8,), "bfloat16")), "it takes GemmArguments, not FillArguments"),
    ],
)
def test_supports_gives_the_reason(args, words):
    kernel = named(gemm_args(), first_named("hopper_pingpong", without="any"), cc=90)
    assert (status := kernel.supports(gemm_args(8, 16, 24))) and status.reason is None
    assert not (status := kernel.supports(args))
    assert any(part in str(status) for part in words.split("|"))
    with refused(ValueError, words):
        kernel.compile(args)


def test_a_kernel_that_does_not_fuse_takes_only_its_own_function():
    x = tw.ArraySpec((8,), "float32")
    with registered(Recorder):
        kernel = named(tw.ElementwiseArguments(x, x, x), "recorder")
    assert str(kernel.supports(tw.ElementwiseArguments(x, x, x, function=max))) == "it cannot apply the function max"


def test_explain_accounts_for_every_kernel():
    explanation = tw.explain(args := gemm_args(n=100), cc=90)
    assert explanation.chosen is tw.find_kernels(args, cc=90)[0]
    assert sorted([explanation.chosen.metadata.name, *explanation.reasons]) == sorted([*EVERY_GPU_MATMUL, *THIN])
    assert "not divisible by 8" in explanation.reasons[first_named("hopper_pingpong", without="any")]
    assert "times as long" in explanation.reasons[first_named("portable")]
    assert str(explanation).splitlines()[0] == f"{explanation.chosen.metadata.name}: chosen"


def test_explain_with_nothing_to_choose():
    explanation = tw.explain(args := tw.GemmArguments(*[tw.ArraySpec((12, 12), "float16")] * 3, divisibility=8))
    assert tw.find_kernels(args) == [] and explanation.chosen is None
    assert all("divisible" in explanation.reasons[name] for name in GPU_MATMULS if "portable" in name)
    assert str(explanation).startswith("No kernel supports")


def test_registering_changes_the_answer_at_once():
    args = tw.ElementwiseArguments(x := tw.ArraySpec((8,), "float32"), out=x)
    before = names(tw.find_kernels(args))
    with registered(PlusOne):
        assert names(tw.find_kernels(args)) == ["plus_one", *before]
    assert names(tw.find_kernels(args)) == before


def test_wrong_calls():
    with refused(TypeError, "args is of type tuple"):
        tw.find_kernels((1, 2))
    with refused(TypeError, "filter is of type str"):
        tw.find_kernels(gemm_args(), filter="hopper")
    with refused(ValueError, "cc is 'ampere'"):
        tw.explain(gemm_args(), cc="ampere")
