"""The shortlist of matmuls: under `any_length`, a model's first pass loads all that later lengths need."""

import importlib
import itertools

import pytest
import torch

import tilewright as tw
from tilewright.catalog.machine import imagined
from tilewright.kernels.gemm.shortlist import SHORTLISTS, any_length
from tilewright.kernels.reduce.many_rows import FOR_MANY_ROWS
from tilewright.runtime import builds


def test_every_name_is_a_kernel():
    found = set()
    for dtype, cc in itertools.product((torch.bfloat16, torch.float32), (None, 80, 90)):
        a, b, out = (torch.empty(256, 256, dtype=dtype) for _ in range(3))
        found |= {kernel.metadata.name for kernel in tw.find_kernels(tw.GemmArguments(a, b.T, out), cc=cc)}
    assert {name for names in SHORTLISTS for name in names} <= found


def test_a_norm_has_one_kernel_where_the_best_depends_on_the_rows():
    best, steady = set(), set()
    for rows in (1, 16, 512, 8192):
        x, out, weight = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((rows, 896), (rows, 896), 896))
        args = tw.ReductionArguments("rms_norm", x, out, axis=1, weight=weight, eps=1e-6).on_machine(imagined((9, 0)))
        best.add(tw.find_kernels(args, cc=90)[0])
        steady.add(FOR_MANY_ROWS.kernel(args))
    assert len(best) > len(steady) == 1


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.exhaustive_on_host)])
def test_a_new_length_builds_no_kernel(device, name, monkeypatch):
    twt = pytest.importorskip("tilewright.transformers")
    from support.tiny_models import tiny_model

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, exact, eager = (tiny_model(name).to(device, x) for x in (dtype, torch.float32, dtype))
    exact.load_state_dict(model.state_dict())
    twt.optimize_(model)

    def error(candidate, tokens):
        with torch.no_grad(), any_length():
            hidden, expected = (x.model(tokens).last_hidden_state for x in (candidate, exact))
        return (hidden - expected).norm() / expected.norm()

    error(model, torch.randint(50, (2, 12), device=device))
    builds.finish()
    module = importlib.import_module("tilewright.runtime.kernel")
    monkeypatch.setattr(module, "compile_kernel", lambda x, *_: pytest.fail(f"it needs a new {x.function.__name__}"))
    for length in (2, 7, 33, 130, 300 if device == "cpu" else 5000):
        tokens = torch.randint(50, (2, length), device=device)
        assert error(model, tokens) <= max(2 * error(eager, tokens), 1e-5 if device == "cpu" else 0.1)
