"""compute-sanitizer's memcheck on every kernel of the catalog, with each array an allocation of its own."""

import pytest

from support.compiled import assert_in_bounds, memcheck

pytestmark = [pytest.mark.hopper, pytest.mark.exhaustive]

MATMUL = """
def gemm_args(m, n, k, dtype=torch.bfloat16, transposed=False):
    a = ones(k, m, dtype=dtype).T if transposed else ones(m, k, dtype=dtype)
    return lambda: tw.GemmArguments(a, ones(n, k, dtype=dtype).T, ones(m, n, dtype=dtype), bias=ones(n, dtype=dtype))
"""
FAMILIES = {
    "pingpong": "run_all(gemm_args(203, 264, 136), 'hopper_pingpong')",
    "cooperative": "run_all(gemm_args(203, 264, 136), 'hopper_cooperative')",
    "unaligned": "for t in (False, True): run_all(gemm_args(203, 261, 135, transposed=t), 'hopper')",
    "ampere": "run_all(gemm_args(203, 264, 136), 'ampere'); run_all(gemm_args(203, 261, 135), 'ampere')",
    "portable": "run_all(gemm_args(203, 264, 132, torch.float32), 'portable')",
    "pointwise": """
for n in (136, 131):
    run_all(lambda: tw.ElementwiseArguments(ones(n, 72).T, ones(n), ones(72, n)), 'elementwise')
    run_all(lambda: tw.FillArguments(ones(n), 2), 'fill')
""",
    "reduction": """
for n, axis in ((24, 1), (139, 1), (136, 0), (139, 0)):
    x, rows = ones(37, n), n if axis == 0 else 37
    run_all(lambda: tw.ReductionArguments('softmax', x, ones(37, n), axis=axis), 'reduction')
    run_all(lambda: tw.ReductionArguments('sum', x, ones(rows), axis=axis), 'reduction')
""",
}
OVERRUN = """
@tw.kernel
def overrun(x):
    x[x.shape[0]] = 1

overrun.launch(ones(5), grid=1, block=1)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("family", FAMILIES)
def test_no_access_is_out_of_bounds(family, tmp_path):
    assert_in_bounds(MATMUL + FAMILIES[family], tmp_path)


def test_one_element_too_far_would_be_seen(tmp_path):
    assert "Invalid __global__ write of size 2" in memcheck(OVERRUN, tmp_path).stdout
