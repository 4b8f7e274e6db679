"""`Quantized.save` and `Quantized.load`."""

import json
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright import QuantFormat, Quantized
from tilewright.torch import quantize_

from support.matmuls import Kind, refused
from support.quantizing import dequantized, storage

safetensors = pytest.importorskip("safetensors")
pytest.importorskip("safetensors.torch")

# These files are never written again: every later version must open them.
FIXTURES = Path(__file__).parents[1] / "data/quantized_format_1"
VERSION_1 = FIXTURES / "int4_zero_points.safetensors"

# The format, the dtype, the dtype of the scales, and what the array stands for.
STORED = {
    "e4m3_whole": (QuantFormat("float8_e4m3fn"), "bfloat16", "float32", [0.5, -1, 224]),
    "e4m3_tiles": (
        QuantFormat("float8_e4m3fn", (2, 2)),
        "float32",
        "float32",
        [[1, 2, 30], [4, 5, 60], [700, 800, 9000]],
    ),
    "e5m2_matrices": (QuantFormat("float8_e5m2", (-1, -1)), "float64", "float16", [[[2, -6]], [[14336, 0.125]]]),
    "int8_rows": (QuantFormat("int8", (1, -1)), "bfloat16", "bfloat16", [[2, -256], [381, 0]]),
    "int8_columns": (QuantFormat("int8", (-1, 1)), "bfloat16", "float32", [[2, -384], [254, 0]]),
    "int4_signed": (QuantFormat("int4", (1, 2)), "float16", "float16", [[14, -16, -3, 3]]),
    "int4_zero_points": (
        QuantFormat("int4", (1, 4), zero_points=True),
        "float16",
        "bfloat16",
        [[-0.5, 0, 0.5, 1, 20], [0, 4, 8, 12, -3]],
    ),
    "int4_packed_down": (
        QuantFormat("int4", (2, 1), zero_points=True, packed_axis=-2),
        "bfloat16",
        "float32",
        [[0, -16], [1, 14], [9, -44]],
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weight.safetensors"


def rewritten(path, change):
    """The fixture with `change(arrays, description)` applied."""
    with safetensors.safe_open(VERSION_1, "pt") as file:
        arrays, metadata = safetensors.torch.load_file(VERSION_1), file.metadata()
    change(arrays, description := json.loads(metadata["tilewright.quantized"]))
    safetensors.torch.save_file(arrays, path, metadata | {"tilewright.quantized": json.dumps(description)})
    return path


@pytest.mark.parametrize("name", STORED)
def test_version_1_still_loads_and_is_what_save_writes(name, path):
    def metadata(path):
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata()

    q = Quantized.load(fixture := FIXTURES / f"{name}.safetensors", "torch")
    assert (q.format, q.dtype.name, str(q.scales.dtype).removeprefix("torch."), dequantized(q).tolist()) == STORED[name]
    q.save(path)
    assert metadata(path) == metadata(fixture), "a change of the layout needs a new version, and fixtures of its own"


def three_layers():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False)).to("meta")
    quantize_(model, QuantFormat("int4", (1, -1), zero_points=True), include="0")
    quantize_(model, QuantFormat("int8", (1, -1)), include="1", scale_dtype="bfloat16")
    quantize_(model, QuantFormat("float8_e4m3fn"), include="2")
    return model


def test_a_models_state_of_version_1_still_loads():
    (model := three_layers()).load_state_dict(safetensors.torch.load_file(FIXTURES / "model.safetensors"), assign=True)
    weights = [dequantized(layer.weight.quantized()).tolist() for layer in model]
    assert weights == [[[-5, 10, 2], [0, 30, 4]], [[127, -3], [2, -254]], [[224, -0.5]]]
    assert model[0].bias.tolist() == [1, -1]


@pytest.mark.parametrize(
    ("description", "words"),
    [
        (torch.tensor(list(b'{"version": 2}'), dtype=torch.uint8), "has the newer format 2"),
        (torch.tensor(list(b'{"version": 1'), dtype=torch.uint8), "is damaged: Expecting"),
        (torch.ones(8, dtype=torch.bfloat16), "is damaged: its _extra_state is not a tensor of uint8"),
    ],
)
def test_a_models_state_that_is_newer_or_damaged_is_refused_by_name(description, words):
    state, model = safetensors.torch.load_file(FIXTURES / "model.safetensors"), three_layers()
    with pytest.raises(RuntimeError, match=f"1.weight {words}"):
        model.load_state_dict(state | {"1.weight._extra_state": description}, assign=True, strict=False)
    assert model[1].weight.values.is_meta


@pytest.mark.parametrize(
    ("fmt", "shape"),
    [
        (QuantFormat("float8_e4m3fn", (128, 128)), (130, 40)),
        (QuantFormat("float8_e5m2"), (2, 3, 5)),
        (QuantFormat("int8", (1, -1)), (0, 4)),
        (QuantFormat("int4", (1, 32)), (3, 65)),
    ],
    ids=str,
)
def test_a_round_trip_keeps_everything_and_safetensors_reads_the_arrays(device, path, fmt, shape):
    kind = Kind(device, torch.float16)
    values = kind.integers(*fmt.values_shape(shape), layout="stepped", dtype=storage(fmt))
    original = Quantized(values, kind.integers(*fmt.scales_shape(shape)), fmt, dtype="float32", shape=shape)
    for q in (original, original.mT):
        q.save(path)
        loaded = Quantized.load(path, "torch", device=device)
        assert (loaded.format, loaded.shape, loaded.dtype) == (q.format, q.shape, q.dtype)
        assert loaded.values.device == values.device and torch.equal(dequantized(loaded), dequantized(q))
        theirs = safetensors.torch.load_file(path)
        assert theirs.keys() == {"values", "scales"} and theirs["values"].dtype == values.dtype
        assert torch.equal(theirs["values"].float(), q.values.cpu().float())


@pytest.mark.parametrize("library", ["numpy", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_each_library_loads_and_saves(path, library):
    module = pytest.importorskip(library)
    values = np.array([[1, -2], [3, 448]], ml_dtypes.float8_e4m3fn)
    Quantized(values, np.array([[2], [3]], np.float32), QuantFormat(values.dtype, (1, -1))).save(path)
    q = Quantized.load(path, library)
    assert isinstance(q.values, module.Array if library == "jax" else module.ndarray)
    q.mT.save(path)
    assert dequantized(Quantized.load(path, "torch")).tolist() == [[2, 9], [-4, 1344]]


def test_no_flipped_bit_and_no_cut_goes_unnoticed(path):
    data = VERSION_1.read_bytes()
    cuts = [data[:end] for end in range(0, len(data), 7)]
    flips = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    as_text = data + b"\n", b"\xef\xbb\xbf" + data, data.decode(errors="replace").encode()
    for damaged in (*cuts, *flips, *as_text):
        path.write_bytes(damaged)
        with refused(ValueError, "weight.safetensors (is damaged|has the newer|is a safetensors file that)"):
            Quantized.load(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda arrays, fields: fields.update(version=2, format=None), "has the newer format 2"),
        (lambda arrays, fields: fields.update(version="1"), "got `str` at `..version`"),
        (lambda arrays, fields: fields.pop("shape"), "missing required field `shape`"),
        (lambda arrays, fields: fields.update(shape=[2, "5"]), r"got `str` at `..shape\[1\]`"),
        (lambda arrays, fields: fields["format"].update(order=1), "'order' at `..format`"),
        (lambda arrays, fields: fields["format"].update(dtype="int3"), "dtype is int3"),
        (lambda arrays, fields: fields["format"].update(block=[1, 3]), "checksum is wrong"),
        (lambda arrays, fields: arrays.pop("zero_points"), "the arrays are scales, values"),
        (lambda arrays, fields: arrays.update(scales=arrays["scales"][:1]), r"scales has shape \(1, 2\)"),
        (lambda arrays, fields: arrays.update(scales=arrays["scales"].double()), "F64"),
        (lambda arrays, fields: arrays.update(scales=arrays["scales"].view(torch.float16)), "checksum is wrong"),
    ],
)
def test_a_file_that_has_been_changed_is_refused_by_name(path, change, words):
    with refused(ValueError, f"weight.safetensors .*{words}"):
        Quantized.load(rewritten(path, change))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_text("my notes"), "is not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"values": torch.ones(2)}, path), "Quantized.save did not write"),
        (lambda path: rewritten(path, lambda _, fields: fields.update(version=2)), "newer format 2"),
        (lambda path: rewritten(path, lambda arrays, _: arrays.update(bias=torch.ones(2))), "bias"),
    ],
)
def test_another_file_is_neither_loaded_nor_replaced(path, write, words):
    write(path)
    before = path.read_bytes()
    with refused(ValueError, words):
        Quantized.load(path)
    with refused(ValueError, f"left as it is.*{words}.*delete the file"):
        Quantized.load(VERSION_1).save(path)
    assert path.read_bytes() == before


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with refused(ValueError, "cannot write .*No space"):
        Quantized.load(path).mT.save(path)
    assert path.read_bytes() == VERSION_1.read_bytes() and list(path.parent.iterdir()) == [path]


def test_a_link_stays_a_link_and_a_file_keeps_its_mode(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    Quantized.load(VERSION_1).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and Quantized.load(path).shape == (2, 5)


def test_bad_arguments_are_refused_by_name(path, monkeypatch):
    q = Quantized.load(VERSION_1)
    imagined = Quantized(tw.ArraySpec((2,), "int8"), tw.ArraySpec((), "float32"), QuantFormat("int8"))
    for call, builtin, words in (
        (lambda: Quantized.load(path), ValueError, "cannot read .*No such file"),
        (lambda: Quantized.load(path.parent), ValueError, "cannot read .*directory"),
        (lambda: Quantized.load(VERSION_1, "pt"), ValueError, "library is 'pt'"),
        (lambda: Quantized.load(VERSION_1, device="cuda"), ValueError, "device is 'cuda'"),
        (lambda: Quantized.load(VERSION_1, "torch", device="gpu"), ValueError, "device is 'gpu', and torch cannot"),
        (lambda: Quantized.load(VERSION_1, "torch", device=1.5), ValueError, "device is 1.5"),
        (lambda: Quantized.load("a\0b"), ValueError, "NUL"),
        (lambda: q.save(f"{path}\0"), ValueError, "NUL"),
        (lambda: q.save(f"{path}/"), ValueError, "names a directory"),
        (lambda: q.save(f"{path}/."), ValueError, "names a directory"),
        (lambda: q.save(3), TypeError, "path is of type int"),
        (lambda: q.save(path.parent), ValueError, "not a regular file"),
        (lambda: q.save(path / "deeper"), ValueError, "cannot write"),
        (lambda: imagined.save(path), TypeError, "values is of type ArraySpec"),
    ):
        with refused(builtin, words):
            call()
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with refused(RuntimeError, r"tilewright\[safetensors\]"):
        q.save(path)
    assert not path.exists()
