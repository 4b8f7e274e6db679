"""An artifact of one of Tilewright's own kernels runs as it is after a rename, and is migrated after a change."""

import contextlib
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import catalog, lang
from tilewright.catalog.artifact import SUCCESSORS
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.kernels import gemm
from tilewright.runtime import native

from support.catalog_kernels import VECTOR, PlusOne, named
from support.matmuls import Kind, assert_untouched, assert_wrote, exact, options, refused, run_python
from support.saved_artifacts import CALLS

HOST = Kind("cpu")


def reloaded(artifact):
    return tw.Artifact.load(bytes(artifact))


def original(a, out, passes):
    i, total, weight = lang.global_index(), 0.0, 1.0
    for _ in range(passes):
        total, weight = total + weight, weight * 2
    out[i] = a[i] + total


def renamed(source, result, count):
    """The variables that the loop carries are now in the other alphabetical order."""
    at, running, addend = lang.global_index(), 0.0, 1.0
    for _ in range(count):
        running, addend = running + addend, addend * 2
    result[at] = source[at] + running


def mended(a, out, passes):
    i = lang.global_index()
    out[i] = a[i] + 10 * passes


def with_swapped_arguments(out, a, passes):
    i = lang.global_index()
    out[i] = a[i] + 7


def version(function, launch=lambda args: (args.a, args.out, 3), threads=32, name="shift", attributes=VECTOR):
    """One version of a kernel of Tilewright's own, which has compiled nothing yet."""
    step = tw.kernel(function), threads, 1

    class Shift(BuiltinKernel):
        operation = tw.ElementwiseArguments

        @classmethod
        def generate_kernels(cls, args):
            return ()

        def _steps(self, args):
            return [step]

        def launch(self, args, workspace):
            return catalog.Launch(*launch(args), grid=args.out.shape[0] // threads)

    operands = dict.fromkeys(("a", "out"), attributes)
    return Shift(tw.KernelMetadata(name, Shift, operands, design=catalog.KernelDesign((threads,))))


def vectors(size=64):
    return tw.ElementwiseArguments(a := HOST.integers(size), out=(out := HOST.out(size))), exact(a), out


@pytest.fixture
def saved(tmp_path):
    """An artifact of the original kernel. The cache is then empty."""
    artifact = reloaded(version(original).compile(vectors()[0]))
    with options(cache_dir=tmp_path / "cache"):
        yield artifact


def test_a_kernel_whose_names_have_changed_runs_the_saved_code(saved):
    args, a, out = vectors()
    with options(on_compile="error"):
        version(renamed).run(args, saved)
    assert_wrote(out, a + 7)


@pytest.mark.parametrize(
    ("later", "added"),
    [
        (lambda: version(mended), 30),
        (lambda: version(with_swapped_arguments, lambda args: (args.out, args.a, 3)), 7),
        (lambda: version(original, threads=16), 7),
        (lambda: version(lambda a, out: mended(a, out, 1), lambda args: (args.a, args.out)), 10),
        (lambda: version(mended, lambda args: (args.a, args.out, 0.5)), 5),
        (lambda: version(mended, attributes=tw.TensorAttributes("float32", (0,))), 30),
    ],
    ids=["code", "order of arguments", "block", "number of arguments", "type of an argument", "attributes"],
)
def test_a_changed_kernel_is_compiled_once_under_on_compile(saved, later, added):
    kernel, (args, a, out) = later(), vectors()
    words = r"another build of the kernel shift.*on_compile is 'error'.*make a new one with kernel.compile\(args\)"
    with options(on_compile="error"), refused(tw.CompileError, words):
        kernel.run(args, saved)
    assert_untouched(out)
    with options(on_compile="warn"), pytest.warns(UserWarning) as caught:
        kernel.run(args, saved)
    assert_wrote(out, a + added)
    assert any("another build of the kernel shift" in str(x.message) for x in caught)

    args, a, out = vectors(128)
    with options(on_compile="warn"), warnings.catch_warnings(action="error"):
        kernel.run(args, saved)
    assert_wrote(out, a + added)


def test_with_no_compiler_a_changed_kernel_says_how_to_renew_its_artifact(saved, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with refused(tw.SetupError, r"another build of the kernel shift.*no-such-compiler.*make a new one"):
        version(mended).run(vectors()[0], saved)


def test_a_changed_kernel_still_refuses_an_artifact_for_other_arguments(saved):
    kernel = version(mended, attributes=tw.TensorAttributes("float32", (0,)))
    with refused(ValueError, "other operands: a has stride 2 on axis 0, which is not 1"):
        kernel.run(tw.ElementwiseArguments(HOST.integers(64, layout="stepped"), out=(out := HOST.out(64))), saved)
    assert_untouched(out)


def test_a_retired_kernels_artifact_names_its_successor(saved, monkeypatch):
    (args, a, out), successor = vectors(), version(mended, name="offset")
    with refused(ValueError, "the kernel shift, not offset"):
        successor.run(args, saved)
    monkeypatch.setitem(SUCCESSORS, ("elementwise", "shift"), "offset")
    assert saved.kernel_name == "offset"
    successor.run(args, saved)
    assert_wrote(out, a + 30)


def test_a_users_kernel_and_one_of_ours_with_its_name_do_not_share_artifacts():
    args, _, out = vectors()
    ours, theirs = version(original, name="plus_one"), next(PlusOne.generate_kernels(args))
    for runs, compiles, words in ((ours, theirs, "a user's kernel"), (theirs, ours, "Tilewright's own kernel")):
        with refused(ValueError, words):
            runs.run(args, reloaded(compiles.compile(args)))
    assert_untouched(out)


def test_an_artifact_for_another_format_is_refused_and_not_migrated():
    def arguments(block):
        fmt = tw.QuantFormat("int8", block)
        out = tw.Quantized(torch.ones(32, 32, dtype=torch.int8), torch.ones(fmt.scales_shape((32, 32))), fmt)
        return tw.QuantizeArguments(out, HOST.out(32, 32))

    kernel = tw.find_kernels(first := arguments((16, 16)))[0]
    with refused(ValueError, "the format int8 in blocks of 16 x 16, not int8 in blocks of 8 x 16"):
        named(second := arguments((8, 16)), kernel.metadata.name).run(second, reloaded(kernel.compile(first)))


def test_an_artifact_of_another_composition_is_never_launched():
    """All compositions have one name, and these have one design too."""
    args = tw.GemmArguments(a := HOST.integers(40, 24), b := HOST.integers(24, 56), out := HOST.out(40, 56))
    composition = tw.find_kernels(args)[0].composition
    other = type(composition)(**vars(composition) | {"accumulator": gemm.PlainAccumulator})
    assert other != composition
    artifact = reloaded(composition.kernel(args).compile(args))
    artifact.payload = b"not code"
    other.kernel(args).run(args, artifact)
    assert_wrote(out, exact(a) @ exact(b))


PLACES = [
    "cpu",
    pytest.param("simulator", marks=pytest.mark.exhaustive),
    pytest.param("cuda", marks=pytest.mark.hopper),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CALLS)
def test_an_artifact_of_this_version_is_not_migrated(name, place):
    with tw.simulate() if place == "simulator" else contextlib.nullcontext():
        args, expected, out = CALLS[name](Kind("cuda" if place == "cuda" else "cpu", torch.bfloat16))
        artifact = reloaded((kernel := tw.find_kernels(args)[0]).compile(args))
        with options(on_compile="warn"), warnings.catch_warnings(action="error"):
            kernel.run(args, artifact)
    assert_wrote(out, expected)


SERVER = """
    import sys
    mode, folder = sys.argv[1:]
    if mode == "run":  # An editable install would win over the renamed copy.
        sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in type(x).__module__]
        sys.path.insert(0, folder)
    import numpy, tilewright as tw
    x, total = numpy.ones((128, 128), "float16"), numpy.zeros(128, "float16")
    out, values = numpy.zeros_like(x), numpy.zeros((128, 128), "int8")
    quantized = tw.Quantized(values, numpy.ones((128, 1), "float32"), tw.QuantFormat("int8", (1, -1)))
    with tw.simulate():
        for i, (args, result) in enumerate([
            (tw.GemmArguments(x, x.T, out, epilogue=lambda acc: tw.math.relu(acc) + 1), out),
            (tw.ReductionArguments("sum", x, total, axis=1), total),
            (tw.QuantizeArguments(x, quantized), values),
            (tw.ElementwiseArguments(x, x, out), out),
        ]):
            if mode == "save":
                tw.find_kernels(args)[0].compile(args).save(f"{folder}/{i}")
                continue
            artifact = tw.Artifact.load(f"{folder}/{i}")
            (kernel,) = tw.find_kernels(args, filter=lambda metadata: metadata.name == artifact.kernel_name)
            kernel.run(args, artifact)
            print(type(kernel).__name__.endswith("Renamed"), *numpy.unique(result))
"""


def words_in(paths):
    return {word for path in paths for word in re.findall(r"\w+", path.read_text())}


def test_artifacts_need_no_compiler_after_every_internal_class_is_renamed_and_moved(tmp_path):
    package = shutil.copytree(Path(tw.__file__).parent, tmp_path / "tilewright", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(native.library_path(), package / "runtime")
    files = {path: path.read_text() for path in package.rglob("*.py")}
    kernels = "".join(path.read_text() for path in (package / "kernels").rglob("*.py"))
    names = {*re.findall(r"^(?:class|@kernel\ndef) (\w+)", kernels, re.MULTILINE), "TensorSpec", "MapSpec", "Outline"}
    kept = [Path(__file__).parents[1] / "data/public_names.txt", *package.rglob("*.h")]  # C++ shares a few names.
    names -= {path.stem for path in files}  # Renaming a kernel that has its module's name would break the import.
    name = re.compile(rf"\b({'|'.join(names - words_in(kept))})\b")
    for path, text in files.items():
        path.write_text("\n" + name.sub(r"\1Renamed", text))

    run_python(SERVER, "save", tmp_path)
    bare = {"CXX": "no-such-compiler", "TILEWRIGHT_CACHE_DIR": tmp_path / "cache", "TILEWRIGHT_ON_COMPILE": "error"}
    output = run_python(SERVER, "run", tmp_path, **bare)
    assert output.splitlines() == ["True 129.0", "True 128.0", "True 127", "True 2.0"]
