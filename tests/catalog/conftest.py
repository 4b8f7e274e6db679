import pytest

from tilewright.base.bounded import forget_choices
from tilewright.runtime import native

from support.matmuls import options


@pytest.fixture(params=[True, False], ids=["native", "python"])
def launcher(request):
    """Runs a test with each launcher."""
    with options(use_tvm_ffi=request.param):
        yield


@pytest.fixture(autouse=True)
def usual_alignment():
    """After a kernel has asked for more than 16 bytes, whether a later test's call is warm would hang on addresses."""
    before = native.alignment
    yield
    if native.alignment != before:
        native.alignment = before
        forget_choices()
