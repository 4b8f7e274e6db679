"""Artifacts that earlier versions saved, which every later version must run.

Never write those files again: they stand for what users have on their disks. A user's kernel runs the code in its file,
which holds a later version to the launch that it gives that code, and to the host's and the simulator's interfaces.
Tilewright's own kernels have changed since 0.1, so their artifacts are migrated. If one of those kernels is renamed or
removed, name its successor in `SUCCESSORS`.
"""

import json
import platform
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import catalog, lang
from tilewright.catalog.artifact import SUCCESSORS
from tilewright.runtime import cache

from support.catalog_kernels import named
from support.matmuls import Kind, assert_untouched, assert_wrote, exact, refused
from support.providers import kernel_class, only_kernel
from support.saved_artifacts import CALLS

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def saved(monkeypatch):
    """What loads a file. Nothing may be compiled in its place."""
    monkeypatch.setattr(cache, "digest_of", lambda *_: pytest.fail("a kernel was generated"))

    def load(name, target, version=1):
        if target != "sm_90a" and platform.machine() != "x86_64":
            pytest.skip("the file holds x86-64 code")
        return tw.Artifact.load(DATA / f"artifacts_{version}/{name}_{target}.bin")

    return load


@tw.kernel
def mirror(a, out, factor, shift, negate):
    staging, i, at = lang.shared(a.dtype, 64), lang.thread_index(), lang.global_index()
    staging[i] = lang.shuffle_xor(a[at], 1) * factor + shift
    lang.sync_block()
    out[at] = -staging[63 - i] if negate else staging[63 - i]


Mirror = kernel_class(
    catalog.LanguageKernel,
    tw.ElementwiseArguments,
    lambda kernel, args: kernel.build(args, mirror, block=64),
    lambda args, _: catalog.Launch(args.a, args.out, 0.5, 3, True, grid=args.a.shape[0] // 64),
)


def mirror_arguments(kind):
    return tw.ElementwiseArguments(a := kind.integers(128), out=(out := kind.out(128, layout="stepped"))), a, out


def test_a_users_kernel_on_the_host(saved, launcher):
    args, a, out = mirror_arguments(Kind("cpu"))
    only_kernel(Mirror, args).run(args, saved("mirror", "cpu"))
    assert_wrote(out, -(exact(a).view(2, 32, 2).flip(1).flatten() / 2 + 3))


def test_a_users_kernel_in_format_2(saved):
    args, a, out = mirror_arguments(Kind("cpu"))
    only_kernel(Mirror, args).run(args, saved("mirror", "cpu", version=2))
    assert_wrote(out, -(exact(a).view(2, 32, 2).flip(1).flatten() / 2 + 3))


def check_migrated(name, artifact, device):
    """Follows the manual's recipe."""
    if name == "residual" and sys.version_info[:2] != (3, 11):
        pytest.skip("the file knows its function by the bytecode of Python 3.11")
    args, expected, out = CALLS[name](Kind(device, torch.bfloat16))
    artifact.payload = b""  # The code of 0.1 has a race, and must not be what runs.
    named(args, artifact.kernel_name).run(args, artifact)
    assert_wrote(out, expected)


def own(name, target):
    return tw.Artifact.load(DATA / f"artifacts_1/{name}_{target}.bin")


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_of_tilewrights_own_is_migrated_on_the_host(name):
    check_migrated(name, own(name, "cpu"), "cpu")


@pytest.mark.hopper
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_of_tilewrights_own_is_migrated_on_hopper(name):
    check_migrated(name, own(name, "sm_90a"), "cuda")


@pytest.mark.parametrize("name", ["product", "sum", "add"])
def test_a_kernel_of_tilewrights_own_is_migrated_in_the_simulator(name):
    with tw.simulate(multiprocessors=2):
        check_migrated(name, own(name, "simulator"), "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_the_gpus_files_are_migrated_if_the_simulator_stands_in_for_it(name):
    (artifact := own(name, "sm_90a")).made_for["target"] = "simulator"
    with tw.simulate():
        check_migrated(name, artifact, "cpu")


@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_that_an_artifact_may_name_is_there_or_has_a_successor(name):
    args, *_ = CALLS[name](Kind("cpu", torch.bfloat16))
    for cc, names in json.loads((DATA / "artifacts_1/kernel_names.json").read_text())[name].items():
        present = {kernel.metadata.name for kernel in tw.find_kernels(args, cc=None if cc == "cpu" else cc)}
        assert {SUCCESSORS.get((args.name, x), x) for x in names.split()} <= present


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.details["outline"].update(block=[64, 1, "1"]), "Expected `int`, got `str`"),
        (lambda x: x.details["arguments"].append({"scalar": "int64"}), "another number or kind"),
        (lambda x: x.details["outline"].update(later=1), "newer than this Tilewright"),
        (lambda x: x.made_for.update(function="0123", python="3.0"), "between Python 3.0 and"),
    ],
    ids=["a type", "arguments", "a later field", "python"],
)
def test_a_stale_artifact_says_what_to_do(saved, change, words):
    change(artifact := saved("mirror", "cpu"))
    args, _, out = mirror_arguments(Kind("cpu"))
    with refused(ValueError, rf"{words}.*; make a new one with kernel.compile\(args\)$"):
        only_kernel(Mirror, args).run(args, artifact)
    assert_untouched(out)
