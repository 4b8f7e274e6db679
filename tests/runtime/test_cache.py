"""Whatever has happened to the cache, the answer is right, and the cache is repaired where it can be."""

import errno
import hashlib
import os
import shutil
import struct

import pytest
import torch

import tilewright as tw
from tilewright.runtime import cache
from tilewright.targets.cpu import Cpu
from tilewright.targets.cuda import Cuda

from support.products import options, output_of, run_python, start_python


def fill(x, value: tw.lang.Constant[int]):
    x[tw.lang.thread_index()] = value


@pytest.fixture
def folder(tmp_path):
    with options(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache" / "kernels"


@pytest.fixture
def compiles(device, folder, monkeypatch):
    """A function that runs a kernel with nothing remembered in memory, checks it, and counts its compiles."""
    target, built = Cpu if device == "cpu" else Cuda, []
    build = target.build
    monkeypatch.setattr(target, "build", lambda self, source: built.append(source) or build(self, source))

    def run(value=7):
        built.clear()
        x = torch.zeros(4, dtype=torch.int32, device=device)
        tw.kernel(fill).launch(x, value, grid=1, block=4)
        assert x.tolist() == [value] * 4
        return len(built)

    return run


def test_an_entry_has_the_documented_format(compiles, folder):
    assert (compiles(), compiles()) == (1, 0)
    (entry,) = folder.glob("*.bin")
    data = entry.read_bytes()
    form, checksum, image_bytes = struct.unpack_from("<20s32sQ", data)
    assert form == b"tilewright kernel 1\n"
    assert checksum == hashlib.sha256(f"{entry.stem} {image_bytes} ".encode() + data[60:]).digest()
    assert data[60:64] == b"\x7fELF"
    assert [path.stat().st_mode & 0o077 for path in (entry, folder, folder.parent)] == [0, 0, 0]


def flipped(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in the header": lambda data: data[:30],
    "cut by a byte": lambda data: data[:-1],
    "lengthened": lambda data: data + b"\xff",
    "format": flipped(18),
    "length": flipped(52),
    "image": flipped(1000),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(compiles, folder, damage):
    compiles()
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert (compiles(), compiles()) == (1, 0)


def test_swapped_entries_are_replaced(compiles, folder):
    compiles(1), compiles(2)
    first, second = folder.glob("*.bin")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert [compiles(value) for value in (1, 2, 1, 2)] == [1, 1, 0, 0]


def test_the_cache_may_be_deleted_at_any_time(compiles, folder):
    compiles()
    shutil.rmtree(folder.parent)
    assert (compiles(), compiles()) == (1, 0)


def test_another_toolchain_misses(compiles, monkeypatch):
    compiles()
    for target in (Cpu, Cuda):
        monkeypatch.setattr(target, "toolchain", lambda self: "the next release")
    assert (compiles(), compiles()) == (1, 0)


def test_what_a_dead_writer_left_is_removed(compiles, folder):
    compiles()
    (entry,) = folder.glob("*.bin")
    entry.rename(folder / f"{entry.stem}.abc.partial")
    (folder / "another.abc.partial").touch()
    assert compiles() == 1
    assert [path.name for path in folder.glob("*.partial")] == ["another.abc.partial"]


def test_a_file_in_place_of_the_folder_is_left_alone(compiles, folder):
    folder.parent.write_text("mine")
    with pytest.warns(UserWarning, match="cannot write to the kernel cache.*TILEWRIGHT_CACHE_DIR"):
        assert compiles() == 1
    assert folder.parent.read_text() == "mine"


def test_folders_in_place_of_an_entry_and_its_lock(compiles, folder):
    compiles()
    (entry,) = folder.glob("*.bin")
    for path in (entry, entry.with_suffix(".lock")):
        path.unlink(missing_ok=True)
        path.mkdir()
    with pytest.warns(UserWarning, match="cannot write to the kernel cache"):
        assert compiles() == 1
    assert not list(folder.glob("*.partial"))


def test_a_read_only_cache_serves_what_it_has(compiles, folder, monkeypatch):
    """Permissions do not bind root, so the system call is made to fail."""
    compiles(1)
    real_open = os.open

    def read_only(path, flags, *rest, **keywords):
        if str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", read_only)
    assert compiles(1) == 0
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert compiles(2) == 1


def test_a_full_disk_leaves_nothing_behind(compiles, folder, monkeypatch):
    def full(handle, mode):
        os.close(handle)
        return open("/dev/full", mode)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(cache, "open", full, raising=False)
        assert compiles() == 1
    assert [path for path in folder.iterdir() if path.suffix != ".lock"] == []
    assert (compiles(), compiles()) == (1, 0)


WORKER = """
    import sys, filelock, numpy, tilewright as tw
    from tilewright.targets.cpu import Cpu

    build, acquire, compiles = Cpu.build, filelock.FileLock.acquire, []

    def counted(self, source):
        if sys.argv[1] == "stall":
            print("compiling", flush=True)
            sys.stdin.read()
        compiles.append(source)
        return build(self, source)

    def announced(*arguments, **keywords):
        if sys.argv[1] == "queue":
            print("waiting", file=sys.stderr, flush=True)
        return acquire(*arguments, **keywords)

    Cpu.build, filelock.FileLock.acquire = counted, announced
    a = numpy.ones((8, 16), "f")
    assert (tw.linear(a, a, activation="relu") == 16).all()
    print(len(compiles))
"""


def test_eight_processes_share_an_empty_cache_and_one_is_killed_while_compiling(tmp_path):
    processes = [start_python(WORKER, "stall", TILEWRIGHT_CACHE_DIR=tmp_path)]
    try:
        assert processes[0].stdout.readline() == "compiling\n"
        processes += [start_python(WORKER, "queue", TILEWRIGHT_CACHE_DIR=tmp_path, PYTHONHASHSEED=i) for i in range(7)]
        for process in processes[1:]:
            assert "waiting\n" in iter(process.stderr.readline, "")
        processes[0].kill()
        assert sorted(map(output_of, processes[1:])) == ["0"] * 6 + ["1"]
    finally:
        for process in processes:
            with process:
                process.kill()
    assert run_python(WORKER, "ninth", TILEWRIGHT_CACHE_DIR=tmp_path, TILEWRIGHT_ON_COMPILE="error") == "0"
