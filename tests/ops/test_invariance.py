"""Under `options.batch_invariant` a row's bits do not depend on the other rows."""

import pytest
import torch

import tilewright as tw

from support.catalog import case
from support.matmuls import Kind, options, refused

DTYPES = "bfloat16", "float32", "float16", "float64", "float8_e4m3fn"
ROWS = 1, 2, 5, 8, 17, 33, 64, 65, 128, 200, 513, 1024, 3000


def weights_and_rows(device, dtype, m, n, k):
    kind = Kind(device, getattr(torch, dtype))
    return kind.normal(m, k, seed=0), kind.normal(n, k, seed=1)


def check_rows(x, w, counts):
    """A wide result shows every bit of the sums. The last rows are taken, so a row moves within its tile too."""
    out_dtype = torch.promote_types(torch.float32, x.dtype) if x.itemsize > 1 else torch.float32
    with options(batch_invariant=True):
        whole = tw.linear(x, w, out_dtype=out_dtype)
        for m in counts:
            assert torch.equal(tw.linear(x[-m:], w, out_dtype=out_dtype), whole[-m:]), m
        assert torch.equal(tw.linear(x[-1], w, out_dtype=out_dtype), whole[-1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_number_of_rows(device, dtype):
    if device == "cuda":
        check_rows(*weights_and_rows(device, dtype, ROWS[-1], 1536, 2056), ROWS)
    else:
        check_rows(*weights_and_rows(device, dtype, 513, 264, 520), ROWS[:-2])


@pytest.mark.gpu
def test_any_number_of_rows_in_tf32():
    with options(allow_tf32=True):
        check_rows(*weights_and_rows("cuda", "float32", ROWS[-1], 1536, 2056), ROWS)


@pytest.mark.parametrize("dtype", [case(x, quick=x in DTYPES[:2]) for x in DTYPES])
def test_any_number_of_rows_in_the_simulator(dtype):
    with tw.simulate(multiprocessors=2):
        check_rows(*weights_and_rows("cpu", dtype, 130, 72, 1032), (5, 33))


def test_tf32_rounds_a_tie_alike_through_tma_and_through_registers(hopper):
    """One row has no pitch, so TMA takes it, and several rows of this pitch go through registers."""
    x, w = torch.zeros(3, 33, device=hopper)[:, :32], torch.eye(32, device=hopper)
    x[:, :2] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11])
    with options(batch_invariant=True, allow_tf32=True):
        for rows in (x, x[:1]):
            assert tw.linear(rows, w)[0, :2].tolist() == [1, 1 + 2**-9]


def test_a_narrow_result_after_an_activation(device):
    x, w = weights_and_rows(device, "bfloat16", 600, 264, 520)
    with options(batch_invariant=True):
        whole = tw.linear(x, w / 16, w[:, 0], activation="silu")
        for m in (1, 17, 200):
            assert torch.equal(tw.linear(x[-m:], w / 16, w[:, 0], activation="silu"), whole[-m:]), m


def test_no_kernel_splits_k():
    x, w, out = (tw.ArraySpec(shape, "bfloat16") for shape in ((8, 65536), (64, 65536), (8, 64)))
    args = tw.GemmArguments(x, w.T, out)
    name = next(x.metadata.name for x in tw.find_kernels(args, cc=90) if x.workspace_bytes(args))
    with options(batch_invariant=True):
        for cc in (80, 90):
            assert {kernel.workspace_bytes(args) for kernel in tw.find_kernels(args, cc=cc)} == {0}
        with tw.simulate(), refused(ValueError, "not the batch-invariant one"):
            tw.matmul(a := torch.ones(8, 8, dtype=torch.bfloat16), a.T, kernel=name)
