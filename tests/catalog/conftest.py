import pytest

from support.products import options


@pytest.fixture(params=[True, False], ids=["native", "python"])
def launcher(request):
    """Runs a test with each launcher."""
    with options(use_tvm_ffi=request.param):
        yield
