import os
import time

import filelock
import pytest

from tilewright.base.files import make_private_folder
from tilewright.runtime import cache
from tilewright.targets.target import Binary

from support.matmuls import options, run_python

DAY = 86400


@pytest.fixture
def folder(tmp_path):
    with options(cache_dir=tmp_path / "cache"):
        make_private_folder(cache.folder())
        yield cache.folder()


def entry(folder, letter, days=0):
    """A sound entry of 1 KiB, last used so many days ago."""
    with cache.opened(folder) as entries:
        cache._write(path := folder / f"{letter * 64}.bin", "partial", entries, Binary(bytes(964), ""))
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def left(folder):
    return "".join(sorted(path.name[0] for path in folder.iterdir()))


def test_a_cache_that_does_not_exist_is_not_made(cli, tmp_path):
    with options(cache_dir=tmp_path / "absent"):
        assert cli("cache").fact("Kernels") == "0, 0 B"
        assert cli("cache", "prune", "--all").status == 0
    assert not list(tmp_path.iterdir())


def test_damage_is_shown_and_pruned(cli, folder):
    entry(folder, "a", days=900)
    entry(folder, "b").write_bytes(entry(folder, "b").read_bytes()[:-24])
    (folder / f"{'c' * 64}.x1_y.partial").write_bytes(cache.FORMAT)
    (folder / f"{'c' * 64}.lock").touch()
    (folder / f"{'d' * 64}.bin").write_bytes(b"tilewright kernel 2\n".ljust(1024))
    shown = cli("cache", "show")
    assert (shown.fact("Kernels"), shown.fact("Damaged")[:9]) == ("2, 2.0 KiB", "1, 1000 B")
    assert cli("cache", "prune").fact("Removed") == "0 kernels, 1 damaged, 2 leftovers, 1020 B"
    assert left(folder) == "ad"


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ("--older-than 30", "ac"),
        ("--older-than 0.5", "a"),
        ("--older-than 0", ""),
        ("--max-size 2K", "ac"),
        ("--max-size 2047", "a"),
        ("--max-size 1.5GiB", "abc"),
        ("--max-size 2k --older-than 1", "a"),
        ("--all", ""),
        ("--all --dry-run", "abc"),
    ],
)
def test_the_least_recently_used_go_first(cli, folder, arguments, kept):
    for letter, days in zip("abc", (0.1, 40, 2), strict=True):
        entry(folder, letter, days)
    assert cli("cache", "prune", *arguments.split()).status == 0
    assert left(folder) == kept


def test_a_hit_counts_as_a_use(cli, folder):
    entry(folder, "a", days=40), entry(folder, "b", days=40)
    cache.binary_for("b" * 64, None, "kernel", "cpu")
    cli("cache")
    cli("cache", "prune", "--older-than", "30")
    assert left(folder) == "b"


def test_what_is_not_ours_stays(cli, folder, tmp_path):
    ours, elsewhere = entry(folder, "a"), entry(tmp_path, "e")
    for path in (folder / "notes.bin", folder / f"{'b' * 64}.bin", folder / f"{'a' * 64}.lock", folder.parent / "x"):
        path.write_text("someone's work")
    (folder / "copy.bin").write_bytes(ours.read_bytes())
    (folder / elsewhere.name).symlink_to(elsewhere)
    (inner := folder / f"{'f' * 64}.bin").mkdir()
    entry(inner, "d")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*") if path != ours}
    assert cli("cache").fact("Not ours").startswith("6 files")
    assert cli("cache", "prune", "--all").fact("Removed").startswith("1 kernel, 0 damaged, 0 leftovers")
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_write_under_way_is_left_to_finish(cli, folder):
    (partial := folder / f"{'a' * 64}.abc.partial").touch()
    with filelock.FileLock(lock := folder / f"{'a' * 64}.lock"):
        cli("cache", "prune", "--all")
        assert partial.exists() and lock.exists()
    cli("cache", "prune")
    assert not left(folder)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("prune --max-size lots", "such as 500M"),
        ("prune --all --max-size=-1", "such as 500M"),
        ("prune --older-than=-1", "not negative"),
        ("prune --older-than nan", "number of days"),
        ("build sort", "no operation 'sort'"),
        ("build fill --kernel fastest --arch 9.0", "those for sm_90a are fill_vector"),
    ],
)
def test_wrong_options(cli, folder, arguments, words):
    entry(folder, "a", days=5)
    assert words in cli("cache", *arguments.split()).refusal()
    assert left(folder) == "a"


def test_building_fails_if_nothing_can_be_kept(cli, tmp_path):
    (taken := tmp_path / "file").write_text("mine")
    with options(cache_dir=taken):
        assert "cannot write to the cache" in cli("cache", "build", "fill").refusal()
        assert "cannot read the cache" in cli("cache").refusal()
    assert taken.read_text() == "mine"


CALLS = """
    import sys, torch, tilewright as tw
    sys.path.insert(0, sys.argv[1])
    from functions import shifted
    for rows in (8, 304):
        x, w, bias = (torch.ones(shape, device=sys.argv[2]) for shape in ((rows, 64), (128, 64), (128,)))
        assert tw.linear(x, w, bias, activation="relu").unique().tolist() == [65]
        assert shifted(x).unique().tolist() == [4]
        assert tw.rms_norm(x, x[0], eps=0).unique().tolist() == [1]
        assert not tw.zero_(x).any()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_a_later_process_compiles_nothing(fresh_cli, tmp_path, device):
    (tmp_path / "functions.py").write_text("import tilewright as tw\nshifted = tw.elementwise(lambda x: x + 3)\n")
    settings = {"TILEWRIGHT_CACHE_DIR": str(tmp_path / "cache"), "TILEWRIGHT_ON_COMPILE": "error"}
    common = "--dtype", "float32", "--arch", "cpu" if device == "cpu" else "9.0"
    function = "--function", f"{tmp_path / 'functions.py'}:shifted"
    norm = ["reduction", "--function", "rms_norm", "--shape", "304,64"]
    for case in (["--bias", "--activation", "relu"], ["elementwise", "--layout", "n", *function], ["fill"], norm):
        outcome = fresh_cli("cache", "build", *case, *common, **settings, CUDA_VISIBLE_DEVICES="")
        assert outcome.status == 0, outcome.err
    run_python(CALLS, tmp_path, device, **settings)


def test_kernels_built_with_no_gpu_serve_a_gpu(fresh_cli, fake_gpu, tmp_path):
    settings = {"TILEWRIGHT_CACHE_DIR": str(tmp_path), "TILEWRIGHT_ON_COMPILE": "error"}
    assert fresh_cli("cache", "build", "fill", **settings, CUDA_VISIBLE_DEVICES="").fact("Target") == "sm_90a"
    assert "Fake 0" in fresh_cli("inspect", "fill_vector", "--shape", "7,9", **settings, **fake_gpu).fact("Driver")
    assert "not in the cache" in fresh_cli("inspect", "fill_vector", "--value", "1", **settings, **fake_gpu).refusal()
