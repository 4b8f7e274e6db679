"""`bench --from` and `--plot`. The figures in the fixture are made up, and every later version must open it."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tilewright.bench import plot
from tilewright.bench.results import decoded
from tilewright.cli import files

SAVED = Path(__file__).parents[1] / "data" / "bench_format_1.json"
FIRST_ROW = "suites", "large", "rows", 0


@pytest.fixture
def edited(tmp_path):
    """Writes the fixture with the value at one place changed, or with `...` removed."""

    def write(place, value):
        inner = document = json.loads(SAVED.read_text())
        for key in place[:-1]:
            inner = inner[key]
        inner[place[-1]] = value
        if value is ...:
            del inner[place[-1]]
        (tmp_path / "edited.json").write_text(json.dumps(document))
        return tmp_path / "edited.json"

    return write


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_format_1_opens(cli):
    outcome = cli("bench", "--from", SAVED)
    assert (outcome.status, outcome.err) == (0, "")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    for line in (
        "Example GPU, bfloat16, beside PyTorch.",
        "wins 100.0 us 200.0 us 2.000x 500 TFLOP/s 2.00x 0 B, 2.0 KiB some_kernel 0.96x cuBLAS: met",
        "loses 100.0 us 80.0 us 0.800x 3.00 TB/s exact 0.96x cuBLAS: missed",
        "geometric mean 1.265x 1.02x cuBLAS: met",
        "a step 40.000 ms 60.000 ms 1.500x 40.000 ms 1.000x 1.0e-02 11.000 to 9.000, within 4.0e-03 "
        "1.010x 95.0% 90 of 100",
        "Stopped: another step: the result is wrong",
        "Skipped: the suite triton needs triton",
    ):
        assert line in lines


def test_saving_again_loses_nothing(cli, tmp_path):
    assert cli("bench", "--from", SAVED, "--json", tmp_path / "again.json").status == 0
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAVED.read_text())


def test_a_run_and_its_saved_results_look_the_same(cli, no_gpu, tmp_path):
    live = cli("bench", "8x8x8", "16x8x8", "--json", tmp_path / "run.json", "--plot", tmp_path / "live.svg")
    assert live.status == 0, live.err
    saved = cli("bench", "--from", tmp_path / "run.json", "--plot", tmp_path / "saved.svg")
    assert live.out.partition("\nWrote")[0] == saved.out.partition("\nWrote")[0]
    assert (tmp_path / "live.svg").read_bytes() == (tmp_path / "saved.svg").read_bytes()
    assert any(text.startswith("Tilewright on the host (") for text in texts(tmp_path / "live.svg"))


def test_bars_go_from_parity_to_each_speed():
    (axes,) = plot.figure(decoded(SAVED.read_bytes(), "saved")).axes
    lines = {line.get_gid() or line.get_color(): list(line.get_xdata()) for line in axes.lines}
    assert lines["parity"] == [1, 1]
    assert (lines[plot.SLOWER][::3], lines[plot.SLOWER][1::3], lines[plot.LEVEL][1::3]) == ([1], [0.8], [1])
    assert lines[plot.FASTER][1::3] == pytest.approx([2, 1.6**0.5, 1.5])
    assert axes.get_xlim()[0] < 0.8 < 2 < axes.get_xlim()[1]


def test_an_svg_is_small_and_repeats_in_another_process(cli, fresh_cli, tmp_path):
    (tmp_path / "matplotlibrc").write_text("font.size: 30\naxes.facecolor: red\n")
    cli("bench", "--from", SAVED, "--plot", tmp_path / "a.svg")
    arguments = "bench", "--from", SAVED, "--plot", tmp_path / "b.svg"
    outcome = fresh_cli(*arguments, without=("torch", "cuda.bindings"), MATPLOTLIBRC=str(tmp_path))
    assert outcome.status == 0, outcome.err
    assert (svg := (tmp_path / "a.svg").read_bytes()) == (tmp_path / "b.svg").read_bytes()
    assert len(svg) < 20_000
    said = texts(tmp_path / "a.svg")
    assert {"Tilewright on Example GPU", "loses", "0.80x cuBLAS", "1.50x eager", "1x"} <= set(said)
    assert "stopped early: another step: the result is wrong" in said
    assert "filled cache" not in said


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_the_name_chooses_the_kind_of_picture(cli, tmp_path, name, start):
    assert cli("bench", "--from", SAVED, "--plot", tmp_path / name).status == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_part_of_the_results(cli):
    assert re.findall(r"^(\S+): (?:a )?made", cli("bench", "steps", "large", "--from", SAVED).out, re.M) == [
        "steps",
        "large",
    ]
    out = cli("bench", "--from", SAVED, "--case", "LOSES").out
    assert "loses" in out
    assert not any(word in out for word in ("wins", "geometric mean", "steps"))


@pytest.mark.parametrize(
    "name", ["[bold]a[/b] :smile:", r"$\frac{$ costs $5", "</text><script>&amp;", "\x1b[2J\x9b\x00\ud800"]
)
def test_a_name_is_only_text(cli, edited, tmp_path, name):
    outcome = cli("bench", "--from", edited((*FIRST_ROW, "case"), name), "--plot", tmp_path / "a.svg")
    shown = name if name.isprintable() else ascii(name)[1:-1]
    assert shown in outcome.out
    assert shown in texts(tmp_path / "a.svg")


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("format",), "tilewright tuning", 'something else: it lacks "format": "tilewright bench"'),
        (("version",), 2, "has the newer format 2 (upgrade Tilewright, which reads up to 1)"),
        (("version",), True, "got `bool` at `$.version`"),
        (("version",), 0, ">= 1.0 at `$.version`"),
        (("machine",), ..., "is damaged: Object missing required field `machine`"),
        (("machine", "gpu", "name"), 200, "is damaged: Expected `str`, got `int` at `$.machine.gpu.name`"),
        (("suites",), [], "is damaged: Expected `object`, got `array` at `$.suites`"),
        ((*FIRST_ROW, "microseconds", "cuBLAS"), "1,5", "got `str` at `$.suites.large.rows[0].microseconds"),
        ((*FIRST_ROW, "microseconds", "cuBLAS"), float("nan"), "at `$.suites.large.rows[0].microseconds.cuBLAS`"),
        ((*FIRST_ROW, "microseconds", "Tilewright"), 0, "at `$.suites.large.rows[0].microseconds.Tilewright`"),
        ((*FIRST_ROW, "microseconds", "Tilewright"), ..., "no time for Tilewright at `$.suites.large.rows[0]"),
        ((*FIRST_ROW, "extra_memory", "driver"), 10**400, "at `$.suites.large.rows[0].extra_memory.driver`"),
        (("suites", "large", "geometric_mean_speedups", "cuBLAS"), -1, "large.geometric_mean_speedups.cuBLAS`"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_wrong_value_is_named(cli, edited, tmp_path, place, value, words):
    outcome = cli("bench", "--from", edited(place, value), "--plot", tmp_path / "a.svg")
    assert words in outcome.refusal()
    assert not outcome.out
    assert not (tmp_path / "a.svg").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is damaged: it is empty"),
        (SAVED.read_bytes()[:900], "is damaged: "),
        (b"\x89PNG\r\n", "is damaged: "),
        (b"[" * 100_000, "is damaged: "),
        (b"[1]", "is damaged or something else"),
        (b'{"suites": {}, "suites": {}}', "is damaged: 'suites' is given twice"),
    ],
    ids=["empty", "cut", "picture", "deep", "list", "repeat"],
)
def test_a_damaged_file(cli, tmp_path, data, words):
    (path := tmp_path / "run.json").write_bytes(data)
    assert cli("bench", "--from", path).refusal().startswith(f"{path} {words}")


def test_an_unknown_field_is_ignored(cli, edited):
    assert cli("bench", "--from", edited((*FIRST_ROW, "note"), [1])).out == cli("bench", "--from", SAVED).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--plot taken.svg", "taken.svg already exists"),
        ("--json new.json --plot taken.svg", "taken.svg already exists"),
        ("--plot link.svg", "link.svg already exists"),
        ("--plot absent/a.svg", "cannot create absent/a.svg"),
        ("--plot large", "end its name in .png, .svg or .pdf"),
        ("--json a.svg --plot ./a.svg", "both name a.svg"),
        ("--from absent.json", "cannot read absent.json"),
        ("--from SAVED --tuned", "--tuned is for a new run"),
        ("--from SAVED fused", "no suite 'fused'; they have large, steps"),
        ("--from SAVED --case gpt2", "no case has 'gpt2'"),
        ("--from SAVED first-step --plot a.svg", "nothing to plot"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(cli, monkeypatch, tmp_path, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("taken.svg").write_text("mine")
    Path("link.svg").symlink_to("nowhere.svg")
    outcome = cli("bench", *(SAVED if word == "SAVED" else word for word in arguments.split()))
    assert words in outcome.refusal()
    assert "[1/" not in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.svg", "taken.svg"]
    assert Path("taken.svg").read_text() == "mine"


def test_limits(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(plot, "MOST_LINES", 6)
    assert "7 lines, and 6 is the most" in cli("bench", "--from", SAVED, "--plot", tmp_path / "a.svg").refusal()
    monkeypatch.setattr(files, "MOST_BYTES", 1024)
    assert "larger than 1.0 KiB" in cli("bench", "--from", SAVED).refusal()


def test_only_a_plot_needs_matplotlib(cli, monkeypatch, tmp_path):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    outcome = cli("bench", "--plot", tmp_path / "a.png")
    assert "pip install 'matplotlib" in outcome.refusal()
    assert (outcome.out, list(tmp_path.iterdir())) == ("", [])
    assert cli("bench", "--from", SAVED).status == 0


def test_a_name_that_the_locale_cannot_spell(fresh_cli, edited):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    outcome = fresh_cli("bench", "--from", edited(("machine", "gpu", "name"), "Zo\u00eb"), **ascii_only)
    assert (outcome.status, outcome.out[:6]) == (0, r"Zo\xeb")
