"""The adapter for JAX's concrete arrays. Tracers go to the bridge in `tilewright.jax`.

JAX exposes no stream. DLPack makes our stream wait for the inputs; nothing can make JAX wait for our kernel, so a
call returns only when the kernel has finished.
"""

from collections.abc import Sequence
from typing import Any

import jax

from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import hook
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.quantized import register_pytree
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError


class Jax(Framework):
    name = hook.JAX
    hides_its_stream = True

    def device(self, array: Any, name: str) -> Device:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(
                f"{name} is a JAX tracer; under jit, grad and vmap only the array functions that return new arrays work"
            )
        if array.is_deleted():
            raise ArgumentError(f"{name} has been deleted or donated")
        return dlpack.device_of(array, name)

    def view(self, array: Any, name: str, stream: int) -> View:
        self.device(array, name)
        view = dlpack.view_of(array, name, stream)
        view.readonly = True
        return view

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        with jax.ensure_compile_time_eval(), jax.default_device(like.device):
            return jax.numpy.zeros(shape, jax_dtype(dtype), device=like.device if like.committed else None)

    def empty_in_order(self, shape: tuple[int, ...], dtype: DType, like: Any, order: tuple[int, ...]) -> Any:
        return self.empty(shape, dtype, like)

    def to_host(self, array: Any, name: str) -> Any:
        self.device(array, name)
        return jax.device_get(array)

    def from_host(self, array: Any, device: Any) -> Any:
        return jax.device_put(array, device)

    def wants_hook(self, values: Sequence[Any]) -> bool:
        return True


def jax_dtype(dtype: DType) -> Any:
    """Returns JAX's dtype for a result, and refuses one that JAX would narrow."""
    if jax.dtypes.canonicalize_dtype(wanted := numpy_dtype(dtype)) != wanted:
        mend = "turn that on, or ask for a narrower dtype"
        raise ArgumentTypeError(f"the result would be {dtype}, which JAX allows only with jax_enable_x64; {mend}")
    return wanted


FRAMEWORK = Jax()
register_pytree()
