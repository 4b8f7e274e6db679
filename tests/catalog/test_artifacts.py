"""What an artifact serves, and what it does not."""

import textwrap

import pytest
import torch

import tilewright as tw
from tilewright.runtime import cache

from support.catalog_kernels import PlusOne, named
from support.matmuls import Kind, assert_untouched, assert_wrote, each_kernel, exact, ref_matmul, refused, run_python

HOST = Kind("cpu")


def reloaded(artifact):
    return tw.Artifact.load(bytes(artifact))


@each_kernel
def test_one_artifact_serves_every_size_of_a_matmul(kind, launcher, monkeypatch):
    x, row = (tw.ArraySpec(shape, kind.dtype, device=kind.device) for shape in ((256, 256), (256,)))
    kernel = tw.find_kernels(described := tw.GemmArguments(x, x.T, x, bias=row))[0]
    artifact = reloaded(kernel.compile(described))
    monkeypatch.setattr(cache, "digest_of", lambda *_: pytest.fail("a kernel was generated"))
    for m, n, k in ((8, 16, 24), (1, 8, 8), (137, 200, 72), (0, 8, 8), (300, 520, 136)):
        a, w, bias, out = kind.integers(m, k), kind.integers(n, k), kind.integers(n), kind.out(m, n)
        kernel.run(tw.GemmArguments(a, w.T, out, bias=bias), artifact)
        assert_wrote(out, ref_matmul(a, w.T) + exact(bias))


def test_one_artifact_serves_every_size_of_a_sum(device, monkeypatch):
    kind, x = Kind(device, torch.float16), tw.ArraySpec((64, 64), "float16", device=device)
    kernel = named(described := tw.ElementwiseArguments(x, x, x), "elementwise_vector")
    artifact = reloaded(kernel.compile(described))
    monkeypatch.setattr(cache, "digest_of", lambda *_: pytest.fail("a kernel was generated"))
    for shape in ((8, 16), (1, 1), (3, 13), (300, 1001)):
        a, b, out = (make(*shape, layout="pitched") for make in (kind.integers, kind.integers, kind.out))
        kernel.run(tw.ElementwiseArguments(a, b, out), artifact)
        assert_wrote(out, exact(a) + exact(b))


SERVER = """
    import sys, torch, tilewright as tw
    from tilewright.driver import nvrtc
    def shifted(acc, by=3):
        return acc + by
    mode, path, device, dtype = sys.argv[1:]
    if mode == "save":
        x = tw.ArraySpec((256, 256), dtype, device=device)
        args = tw.GemmArguments(x, x, x, epilogue=shifted)
        tw.find_kernels(args)[0].compile(args).save(path)
    else:
        nvrtc._bindings = nvrtc.version = None
        artifact = tw.Artifact.load(path)
        a, b, out = (torch.ones(x, dtype=getattr(torch, dtype), device=device) for x in ((9, 40), (40, 24), (9, 24)))
        args = tw.GemmArguments(a, b, out, epilogue=shifted)
        (kernel,) = tw.find_kernels(args, filter=lambda metadata: metadata.name == artifact.kernel_name)
        kernel.run(args, artifact)
        print(out.unique().tolist())
"""


@pytest.mark.parametrize("place", [("cpu", "float32"), pytest.param(("cuda", "float16"), marks=pytest.mark.hopper)])
def test_saved_with_no_gpu_and_run_with_no_compiler(place, tmp_path):
    (script := tmp_path / "server.py").write_text(textwrap.dedent(SERVER))
    start, path = f"import runpy; runpy.run_path({str(script)!r})", tmp_path / "matmul.tw"
    run_python(start, "save", path, *place, CUDA_VISIBLE_DEVICES="")
    bare = {"CXX": "no-such-compiler", "TILEWRIGHT_CACHE_DIR": tmp_path / "cache", "TILEWRIGHT_ON_COMPILE": "error"}
    assert run_python(start, "run", path, *place, **bare) == "[43.0]"
    assert not (tmp_path / "cache").exists()


def fused(out=None, dtype=torch.float32, **fusion):
    a, b = (HOST.integers(8, 8, dtype=dtype) for _ in range(2))
    return tw.GemmArguments(a, b, HOST.out(8, 8) if out is None else out, **fusion)


MATMUL = tw.find_kernels(fused(dtype=torch.float64))[0].metadata.name


def scaled(by):
    return lambda acc: acc * by


@pytest.mark.parametrize("restore", [lambda x: x, reloaded], ids=["fresh", "loaded"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"epilogue": scaled(3)}, "another function"),
        ({"epilogue": None}, "another function"),
        ({"activation": "relu"}, "named function none, not relu"),
        ({"dtype": torch.float64}, "operands"),
    ],
)
def test_an_artifact_is_not_run_for_other_arguments(restore, changes, words):
    artifact = restore(named(args := fused(epilogue=scaled(2)), MATMUL).compile(args))
    named(args, MATMUL).run(fused(epilogue=scaled(2)), artifact)
    other = fused(out := HOST.out(8, 8), **{"epilogue": scaled(2)} | changes)
    with refused(ValueError, words):
        named(other, MATMUL).run(other, artifact)
    assert_untouched(out)


def test_an_artifact_is_not_run_by_another_kernel_target_or_design():
    class Wider(PlusOne):
        threads = 64

    args = tw.ElementwiseArguments(HOST.integers(100), out=(out := HOST.out(100)))
    kernel, wider = (next(x.generate_kernels(args)) for x in (PlusOne, Wider))
    for artifact, words in (
        (named(args, "elementwise_scalar").compile(args), "kernel elementwise_scalar, not plus_one"),
        (wider.compile(args), r"design tile \[64\].*, not tile \[32\].*has changed since; make a new one"),
        (kernel.compile(tw.ElementwiseArguments(x := tw.ArraySpec((8,), "float32"), out=x)), "target sm_.*, not cpu"),
    ):
        with refused(ValueError, words):
            kernel.run(args, reloaded(artifact))
    assert_untouched(out)


def test_an_artifact_is_not_run_along_another_axis():
    """With no unit stride, the two kernels have the same name and metadata."""
    rows, columns = (tw.FillArguments(x) for x in (torch.ones(6, 80)[:, ::2], torch.ones(6, 80)[:, ::2].T))
    with refused(ValueError, "the innermost axis 1, not 0; make a new one with kernel.compile"):
        named(columns, "fill_scalar").run(columns, named(rows, "fill_scalar").compile(rows))


def test_under_another_python_a_function_is_not_taken_on_trust(monkeypatch):
    kernel = named(plain := fused(), MATMUL)
    artifact = reloaded(kernel.compile(plain))
    monkeypatch.setattr("tilewright.catalog.artifact.PYTHON", "4.0")
    kernel.run(plain, artifact)
    with refused(ValueError, r"cannot be compared between Python 3\.\d+ and 4\.0"):
        kernel.run(fused(epilogue=scaled(2)), artifact)


def test_an_artifact_for_another_processor():
    args = tw.FillArguments(out := HOST.out(8))
    artifact = reloaded((kernel := tw.find_kernels(args)[0]).compile(args))
    artifact.details["processor"].append("avx1024")
    with refused(ValueError, "needs a processor with avx1024"):
        kernel.run(args, artifact)
    assert_untouched(out)


def test_only_an_artifact_for_long_offsets_takes_them():
    short, long = (tw.FillArguments(tw.ArraySpec((n,), "int8", device="cpu"), 5) for n in (8, 2**32))
    kernel, x = named(short, "fill_scalar"), torch.ones(8, dtype=torch.int8)
    kernel.run(tw.FillArguments(x, 5), reloaded(kernel.compile(long)))
    assert x.tolist() == [5] * 8
    far = x.as_strided((1,), (2**32,))
    with refused(ValueError, "needs 64-bit offsets"):
        kernel.run(tw.FillArguments(far, 6), reloaded(kernel.compile(short)))
