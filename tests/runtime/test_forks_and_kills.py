"""What a fork, a kill or an unusable folder does to the compiler and to the writers of files."""

import fcntl
import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.base import scratch
from tilewright.base.files import replace_file
from tilewright.runtime.compiled import HostCode
from tilewright.targets.cpu import CPU, compiler
from tilewright.targets.target import Source

from support.matmuls import options, output_of, refused, run_python, start_python

DATA = Path(__file__).parents[1] / "data"
SOURCE = Source('char filler[1 << 20] = {1}; extern "C" void entry() {}', "entry", False)

# A writer that has written its bytes, and waits for a line before it puts them in place.
STALLED = """
import os, pathlib, sys, tilewright as tw
os.fsync = lambda _: (print("stalled", flush=True), input())
data, path = map(pathlib.Path, sys.argv[1:])
"""
WRITERS = {
    "quantized": "tw.Quantized.load(data / 'quantized_format_1/int8_rows.safetensors').save(path)",
    "artifact": "tw.Artifact.load(data / 'artifact_format_1.bin').save(path)",
    "tuning": "from tilewright.catalog.tuning import file; file.add(path, 'device', 'key', file.Winner('kernel', {}))",
    "bench": """from tilewright.cli import main; sys.stdout, out = sys.stderr, sys.stdout
os.fsync = lambda _: (print("stalled", file=out, flush=True), input())
main(["bench", "--from", str(data / "bench_format_1.json"), "--json", str(path)])""",
}


def stalled(writer, path):
    process = start_python(STALLED + WRITERS[writer], DATA, path)
    assert process.stdout.readline() == "stalled\n", process.stderr.read()
    return process


def finish(process):
    print(file=process.stdin, flush=True)
    output_of(process)


def kill(process):
    with process:
        process.kill()


@pytest.mark.parametrize("writer", WRITERS)
def test_repeating_a_killed_write_leaves_only_the_file(tmp_path, writer):
    pytest.importorskip("safetensors")
    kill(stalled(writer, path := tmp_path / "file"))
    assert list(tmp_path.glob(".*/partial"))
    finish(stalled(writer, path))
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_size


def test_a_write_under_way_and_the_users_files_are_left_alone(tmp_path):
    (mine := tmp_path / ".tilewright-notes").mkdir()
    (my_lock := tmp_path / ".tilewright-notes.lock").touch()
    process = stalled("artifact", path := tmp_path / "file")
    with scratch.scratch_folder(tmp_path) as of_another_thread:
        replace_file(path, b"first")
        assert of_another_thread.is_dir()
    finish(process)
    assert path.read_bytes().startswith(b"tilewright artifact")
    assert set(tmp_path.iterdir()) == {mine, my_lock, path}


def test_another_hosts_folder_is_removed_only_when_it_is_old(tmp_path):
    (folder := tmp_path / f".tilewright-{'0' * 8}-{'0' * 16}").mkdir()
    (lock := folder.with_suffix(".lock")).touch()
    scratch.remove_abandoned(tmp_path)
    assert folder.is_dir()
    os.utime(lock, (0, 0))
    scratch.remove_abandoned(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(37, "No locks available")

    process = stalled("artifact", tmp_path / "theirs")
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    replace_file(tmp_path / "ours", b"data")
    finish(process)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "theirs"]


def test_two_runs_cannot_claim_one_name(tmp_path):
    from tilewright.cli.files import NewFile

    process = stalled("bench", path := tmp_path / "run.json")
    with refused(ValueError, "is being written by another run"):
        NewFile(path)
    finish(process)
    assert b"tilewright bench" in path.read_bytes()


COMPILE = """
    import os, signal, subprocess, sys, threading, tilewright as tw
    from tilewright.targets.cpu import CPU, Source, compiler

    def fork_and_linger():
        if os.fork() == 0:
            os.closerange(1, 3)
            sys.stdin.read()
            os._exit(0)
"""


def test_a_compile_finishes_while_forked_children_live():
    """A child is forked at each moment when the compile has just opened a pipe, or starts a process."""
    script = """
    def fork_in_another_thread():
        (thread := threading.Thread(target=fork_and_linger)).start()
        thread.join()

    pipe, spawn, forks = os.pipe, subprocess.Popen._execute_child, []
    os.pipe = lambda: (pipe(), fork_in_another_thread())[0]
    subprocess.Popen._execute_child = lambda *x: (forks.append(fork_in_another_thread()), spawn(*x))[1]
    signal.alarm(60)
    image = CPU.build(Source("int x;", "x", False)).image
    print(len(forks) > 1 and image.startswith(b"\\x7fELF"), flush=True)
    """
    with start_python(COMPILE + script) as process:
        assert (process.wait(), process.stdout.read()) == (0, "True\n")


def test_the_child_of_a_killed_process_holds_none_of_its_locks(tmp_path):
    script = """
    from tilewright.catalog.tuning import file
    from tilewright.runtime import cache

    def die(*_, **__):
        fork_and_linger()
        os.kill(os.getpid(), signal.SIGKILL)

    signal.alarm(60)
    if sys.argv[1] == "die":
        compiler()
        subprocess.call = die
    with file.locked(tw.options.tuning_file):
        cache.binary_for("a" * 64, lambda: CPU.build(Source("int x;", "x", False)), "x", "cpu")
    """
    (temporary := tmp_path / "tmp").mkdir()
    variables = {"TILEWRIGHT_CACHE_DIR": tmp_path / "cache", "TMPDIR": temporary}
    with start_python(COMPILE + script, "die", TILEWRIGHT_TUNING_FILE=tmp_path / "t.json", **variables) as process:
        assert process.wait() == -signal.SIGKILL
        assert list(temporary.iterdir())
        run_python(COMPILE + script, "live", TILEWRIGHT_TUNING_FILE=tmp_path / "t.json", **variables)
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("use", [lambda: CPU.build(SOURCE), lambda: HostCode(b"", "entry", "")], ids=["build", "load"])
def test_a_temporary_folder_that_is_gone(monkeypatch, tmp_path, use):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with refused(RuntimeError, "temporary folder .*gone .No such file.*TMPDIR"):
        use()


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_temporary_folder_without_room(monkeypatch, tmp_path, room):
    """A limit on the size of files stands in for a full disk."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    compiler()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with refused(RuntimeError, "temporary folder .*File too large.*TMPDIR"):
            CPU.build(SOURCE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_relative_path_in_a_folder_that_is_gone(monkeypatch, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with pytest.raises(tw.Error, match="current folder cannot be found"), options(tuning_file="tuning.json"):
        pass


def test_a_full_standard_output_is_one_message():
    script = """
        import os
        from tilewright.cli import main
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
        main(["--version"])
    """
    with start_python(script, PYTHONUNBUFFERED="") as process:
        message = process.stderr.read()
    assert (process.returncode, message) == (1, "error: cannot write to standard output: No space left on device\n")


def test_a_first_call_imports_no_reader_of_files(tmp_path):
    script = """
        import sys, numpy, tilewright as tw
        tw.matmul(numpy.ones(8, "f"), numpy.ones(8, "f"))
        print({"msgspec", "charset_normalizer"} & sys.modules.keys())
    """
    assert run_python(script, TILEWRIGHT_TUNING_FILE=tmp_path / "absent.json") == "set()"
