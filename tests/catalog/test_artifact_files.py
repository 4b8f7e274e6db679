"""The artifact format, and saving."""

import errno
import hashlib
import os
import pickle
import struct
from pathlib import Path

import pytest
import torch

import tilewright as tw

from support.catalog_kernels import PlusOne, Recorder
from support.matmuls import refused

# Never write these again: they are what users have on their disks.
DATA = Path(__file__).parents[1] / "data"
PLAIN, CUBIN = DATA / "artifact_format_1.bin", DATA / "artifact_format_1_sm_90a.bin"


def framed(text, payload=b"", version=1):
    """A file as docs/catalog.md describes it."""
    body = struct.pack("<Q", len(text)) + text + payload
    return b"tilewright artifact\n" + struct.pack("<I", version) + hashlib.sha256(body).digest() + body


def test_format_1_opens_and_runs():
    artifact, kernel = tw.Artifact.load(PLAIN), Recorder()
    assert (artifact.kernel_name, artifact.target) == ("recorder", "cpu")
    assert (artifact.payload, artifact.details) == (b"\x00\xffpayload\n", {"text": "größe", "sizes": [1, 2]})
    kernel.run(tw.ElementwiseArguments(*torch.ones(3, 5)), artifact)
    assert kernel.runs == [artifact]


def test_format_1_is_saved_again_as_format_2_with_nothing_lost():
    again, kernel = tw.Artifact.load(data := bytes(old := tw.Artifact.load(PLAIN))), Recorder()
    assert (data[20], again.payload, again.details, bytes(again)) == (2, old.payload, old.details, data)
    kernel.run(tw.ElementwiseArguments(*torch.ones(3, 5)), again)
    assert kernel.runs == [again]


def test_a_providers_details_may_hold_any_number():
    details = {"limit": float("inf"), "seed": 2**100}
    assert tw.Artifact.load(bytes(tw.Artifact(b"", details))).details == details


def test_format_1_with_a_cubin_opens():
    artifact = tw.Artifact.load(CUBIN)
    assert (artifact.kernel_name, artifact.target, artifact.payload[:4]) == ("plus_one", "sm_90a", b"\x7fELF")


@pytest.mark.hopper
def test_format_1_with_a_cubin_runs():
    args = tw.ElementwiseArguments(torch.ones(70, device="cuda"), out=(out := torch.zeros(70, device="cuda")))
    next(PlusOne.generate_kernels(args)).run(args, tw.Artifact.load(CUBIN))
    assert out.tolist() == [2] * 70


def test_what_is_written_is_the_documented_format():
    assert bytes(tw.Artifact(b"code", {"n": 1})) == framed(
        b'{"made_for": null, "build": null, "details": {"n": 1}}', b"code", 2
    )


def test_every_flipped_byte_and_every_cut_is_refused():
    data = PLAIN.read_bytes()
    for position in range(len(data)):
        with refused(ValueError, "damaged|newer format"):
            tw.Artifact.load(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with refused(ValueError, "is damaged"):
            tw.Artifact.load(data[:position])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (framed(b"whatever it holds", version=3), "has the newer format 3; this Tilewright reads up to 2"),
        (PLAIN.read_bytes() + b"\n", "is damaged: its checksum"),
        (PLAIN.read_bytes().replace(b"\n", b"\r\n"), "is not a Tilewright artifact, or its start is damaged"),
        (b"", "is damaged: it is cut short"),
        (framed(b"[]"), "is damaged: its description"),
        (framed(b'{"details": {}}'), "is damaged: its description"),
        (framed(b"\xff{"), "is damaged: its description"),
        (
            framed(b'{"made_for": {"operation": 3}, "details": {}}'),
            "is damaged: .*Expected `str`, got `int`.*operation",
        ),
        (framed(b'{"made_for": null, "build": {"design": ""}, "details": {}}', version=2), "is damaged: .*`code`"),
        (framed(b"[" * 100_000), "is damaged: its description"),
    ],
    ids=[
        "newer",
        "longer",
        "as text",
        "empty",
        "no object",
        "a field missing",
        "no JSON",
        "a type",
        "format 2",
        "deep",
    ],
)
def test_the_file_and_its_fault_are_named(tmp_path, data, words):
    (path := tmp_path / "kernel.tw").write_bytes(data)
    with refused(ValueError, f"kernel.tw {words}"):
        tw.Artifact.load(path)


def test_a_path_that_names_no_file(tmp_path):
    with refused(ValueError, "names a directory"):
        tw.Artifact().save(f"{tmp_path}/new/")
    for use in (tw.Artifact().save, tw.Artifact.load):
        with refused(ValueError, "cannot hold a NUL"):
            use(f"{tmp_path}/a\0b")
    assert not list(tmp_path.iterdir())


def test_nothing_is_unpickled(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    pickled = pickle.dumps(MakesAFolder())
    for data in (pickled, framed(pickled)):
        with refused(ValueError, "damaged"):
            tw.Artifact.load(data)
    assert tw.Artifact.load(framed(b'{"made_for": {}, "details": {}}', pickled)).payload == pickled
    assert not list(tmp_path.iterdir())


def test_saving_replaces_an_artifact_through_a_link_and_keeps_its_mode(tmp_path):
    tw.Artifact(b"old").save(path := tmp_path / "kernel.tw")
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    tw.Artifact(b"new").save(str(link))
    assert tw.Artifact.load(path).payload == b"new"
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.parametrize("data", [b"my notes", framed(b"", version=3)], ids=["another file", "a newer artifact"])
def test_saving_replaces_nothing_else(tmp_path, data):
    (path := tmp_path / "taken").write_bytes(data)
    with refused(ValueError, "taken, which is left as it is"):
        tw.Artifact().save(path)
    assert path.read_bytes() == data


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tw.Artifact(b"old").save(path := tmp_path / "kernel.tw")
    with refused(TypeError, "do not suit JSON"):
        tw.Artifact(b"new", {"x": object()}).save(path)
    monkeypatch.setattr(os, "fsync", full)
    with refused(ValueError, r"cannot write .*kernel\.tw: No space left"):
        tw.Artifact(b"new").save(path)
    assert tw.Artifact.load(path).payload == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_wrong_paths(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, words in ((pipe, "not a regular file"), (tmp_path, "not a regular file"), (tmp_path / "a/b", "No such")):
        with refused(ValueError, words):
            tw.Artifact().save(path)
    assert pipe.is_fifo()
    with refused(ValueError, "cannot read .*absent: No such file"):
        tw.Artifact.load(tmp_path / "absent")
    for action in (tw.Artifact.load, tw.Artifact().save):
        with refused(TypeError, "is of type int"):
            action(3)
