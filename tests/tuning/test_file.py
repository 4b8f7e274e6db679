import dataclasses
import json
import os
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.catalog.tuning import file, keys, winners

from support.matmuls import options, output_of, start_python
from support.tuning import chosen, entries, ones

FORMAT_1 = (Path(__file__).parents[1] / "data/tuning_format_1.json").read_text()
A, B = ones(100, 32), ones(64, 32).T


@pytest.fixture
def example(monkeypatch, path):
    """Makes the host the processor of the checked-in file, and gives what writes a file."""
    monkeypatch.setattr(keys, "processor_name", lambda: "Example Processor")
    monkeypatch.setattr(
        winners, "device_key", lambda x: keys.device_key(dataclasses.replace(x, units=8, architecture="x86_64"))
    )

    def write(text):
        path.write_text(text, "utf-8")
        forget_choices()

    return write


@pytest.mark.parametrize("start", ["", "\N{ZERO WIDTH NO-BREAK SPACE}"], ids=["plain", "bom"])
def test_format_1_is_read(staged, example, start):
    example(start + FORMAT_1)
    assert chosen(A, B) == "third"
    fused = {"bias": ones(64), "activation": "relu", "epilogue": lambda x: x}
    batches = ones(3, 16, 1100).mT, ones(3, 16, 64)
    assert chosen(*batches, **fused) == "first"
    with options(allow_tf32=True):
        assert chosen(*batches, **fused) == "second"


def test_another_devices_winners_are_not_used(staged, example):
    example(FORMAT_1.replace("8 units", "9 units"))
    assert chosen(A, B) == "first"


def test_a_winner_that_is_gone_is_passed_over_and_tuned_again(staged, example):
    example(FORMAT_1.replace('"kernel": "third"', '"kernel": "retired"'))
    assert chosen(A, B) == "first"
    with tw.autotune():
        tw.matmul(A, B)
    assert chosen(A, B) == "third"


def test_a_winner_does_not_displace_a_kernel_that_was_registered_later(staged, example):
    example(FORMAT_1.replace('"second": null, ', ""))
    assert chosen(A, B) == "second"


def test_a_new_winner_keeps_the_rest_and_a_link(staged, example, path):
    before = json.loads(FORMAT_1) | {"note": "ours"}
    path.symlink_to(path.with_name("shared.json"))
    example(json.dumps(before))
    with tw.autotune():
        tw.matmul(A[:5], B)
    after = json.loads(path.with_name("shared.json").read_text())
    added = after["devices"]["Example Processor, cpu x86_64, 8 units"].popitem()
    assert (after, added[0]) == (before, "float32 to float32, 1 of 8x64x32, n128 t128 n128")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FORMAT_1[:200], "is damaged"),
        ("[1]", "is damaged or something else"),
        (FORMAT_1.replace('"version": 1', '"version": 2'), "has the newer format 2 .upgrade Tilewright"),
        (FORMAT_1.replace('"version": 1', '"version": "1"'), "is damaged: Expected `float`, got `str` at `..version`"),
        (FORMAT_1.replace('"devices"', '"machines"'), "is damaged: Expected `object`, got `null` at `..devices`"),
        (
            FORMAT_1.replace('"kernel": "third"', '"kernel": 3'),
            "is damaged: Expected `str`.*8 units.*1 of 128x64x32.*kernel`",
        ),
        (FORMAT_1.replace("12.25", '"fast"'), "is damaged: Expected `float . null`, got `str`.*1 of .*microseconds"),
        (FORMAT_1.replace('"second": null', '"first": 1'), "is damaged: 'first' is given twice"),
        (FORMAT_1.replace("12.25", "0"), "is damaged: Expected `float` > 0.*microseconds"),
        (FORMAT_1.replace("12.25", "Infinity"), "is damaged: Expected `float` <= .*microseconds"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_and_left_alone(staged, example, path, text, words):
    example(text)
    with pytest.warns(match=f"{path} {words}.* left as it is"):
        assert chosen(A, B) == "first"
        with tw.autotune():
            assert (tw.matmul(A, B) == 32).all()
        forget_choices()
        assert chosen(A, B) == "third"
    assert path.read_text() == text
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_in_place_of_the_file(path):
    path.mkdir()
    with pytest.raises(tw.Error, match=f"{path} is not a regular file"):
        file.read(path, "device")


def test_a_file_that_cannot_be_written_costs_only_the_next_process(staged, path):
    path.touch()
    with options(tuning_file=path / "below.json"):
        with tw.autotune(), pytest.warns(match="cannot write the tuning file .*TILEWRIGHT_TUNING_FILE"):
            tw.matmul(A, B)
        assert chosen(A, B) == "third"


def test_a_write_that_fails_leaves_the_old_file(staged, example, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    example(FORMAT_1)
    monkeypatch.setattr(os, "fsync", full)
    with tw.autotune(), pytest.warns(match="No space left"):
        tw.matmul(A[:5], B)
    assert path.read_text() == FORMAT_1


def test_processes_lose_none_of_each_others_winners(path):
    script = """
        import pathlib, sys
        from tilewright.catalog.tuning import file
        path = pathlib.Path(sys.argv[1])
        print(flush=True), input()
        for i in range(25):
            with file.locked(path):
                file.add(path, "device", f"{sys.argv[2]} {i}", file.Winner("kernel", {}))
    """
    processes = [start_python(script, path, name) for name in "abc"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    while any(process.poll() is None for process in processes):
        file.read(path, "device")  # it raises if it sees half a file
    for process in processes:
        output_of(process)
    assert len(entries(path)) == 75
