import jax
import pytest


@pytest.fixture(autouse=True)
def jax_device(device):
    """Makes the host, or the GPU, JAX's default device."""
    try:
        chosen = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {device} backend")
    with jax.default_device(chosen), jax.default_matmul_precision("highest"):
        yield chosen
