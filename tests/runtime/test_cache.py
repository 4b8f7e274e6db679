"""Whatever has happened to the cache, the answer is right, and the cache is repaired where it can be."""

import errno
import hashlib
import os
import shutil
import struct

import pytest
import torch

import tilewright as tw
from tilewright.runtime import cache, cache_upkeep
from tilewright.targets.cpu import Cpu
from tilewright.targets.cuda import Cuda

from support.matmuls import options, output_of, run_python, start_python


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
    "an older format": flipped(18),
    "a newer format": lambda data: data.replace(b"kernel 1", b"kernel 2", 1),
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
    entry.rename(folder / f"{entry.stem}.locked.partial")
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
        in_cache = str(path).startswith(str(folder)) or str(path).endswith(".partial")
        if in_cache and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", read_only)
    assert compiles(1) == 0
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert compiles(2) == 1


def test_a_full_disk_leaves_nothing_behind(compiles, folder, monkeypatch):
    def full(handle, mode, **keywords):
        if mode == "rb":
            return open(handle, mode, **keywords)
        os.close(handle)
        return open("/dev/full", mode)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(cache, "open", full, raising=False)
        assert compiles() == 1
    assert [path for path in folder.iterdir() if path.suffix != ".lock"] == []
    assert (compiles(), compiles()) == (1, 0)


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o277], ids=oct)
def test_all_that_is_made_is_private_under_any_umask(compiles, tmp_path, umask):
    before = os.umask(umask)
    try:
        with options(cache_dir=tmp_path / "new/below/cache"):
            assert (compiles(), compiles()) == (1, 0)
    finally:
        os.umask(before)
    made = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert [path.stat().st_mode & 0o777 for path in made if path.is_dir()] == [0o700] * 4
    assert {path.stat().st_mode & 0o077 for path in made if path.is_file()} == {0}


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 4321, -1, follow_symlinks=False)


def link_of_another_user(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))
    give_away(path)


EXPOSURES = {
    "world": (lambda path: path.chmod(0o707), "other users can write to it"),
    "group": (lambda path: path.chmod(0o770), "other users can write to it"),
    "sticky": (lambda path: path.chmod(0o1777), "other users can write to it"),
    "owner": (give_away, r"it belongs to another user \(4321\)"),
    "link": (link_of_another_user, r"it belongs to another user \(4321\)"),
}


@pytest.mark.parametrize(("expose", "words"), EXPOSURES.values(), ids=EXPOSURES)
def test_a_folder_that_another_user_could_fill_is_neither_read_nor_written(compiles, folder, expose, words):
    compiles(1)
    expose(folder)
    before = sorted(folder.iterdir())
    with pytest.warns(UserWarning, match=f"kernels is not used, because {words}; make it private"):
        assert (compiles(1), compiles(2)) == (1, 1)
    with options(on_compile="error"), pytest.raises(tw.CompileError, match=words):
        compiles(1)
    with pytest.raises(tw.Error, match=words):
        cache_upkeep.require_writable()
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("expose", [lambda path: path.chmod(0o666), give_away], ids=["mode", "owner"])
def test_an_entry_that_another_user_could_have_written_is_replaced(compiles, folder, expose):
    compiles()
    expose(*folder.glob("*.bin"))
    assert (compiles(), compiles()) == (1, 0)


def test_a_private_cache_may_lie_in_a_shared_folder_or_behind_a_link(compiles, folder):
    folder.parent.mkdir()
    folder.parent.chmod(0o777)
    assert (compiles(), compiles()) == (1, 0)
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    assert compiles() == 0


def test_a_cache_that_root_built_serves_other_users(compiles, folder, monkeypatch):
    if os.geteuid():
        pytest.skip("needs root's files")
    compiles()
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert compiles() == 0


def test_a_pipe_in_place_of_an_entry_is_replaced(compiles, folder):
    compiles()
    (entry,) = folder.glob("*.bin")
    entry.unlink()
    os.mkfifo(entry)
    assert (compiles(), compiles()) == (1, 0)


def test_neither_a_hit_nor_a_miss_lists_the_folder(compiles, folder, monkeypatch):
    """Or filling a cache would take quadratic time."""
    listed = []
    for real in (os.scandir, os.listdir):
        monkeypatch.setattr(os, real.__name__, lambda path=".", real=real: listed.append(str(path)) or real(path))
    assert (compiles(), compiles()) == (1, 0)
    assert str(folder) not in listed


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
