"""The adapter for JAX arrays, in eager use.

JAX exposes no stream. DLPack makes our stream wait for the inputs; nothing can make JAX wait for our kernel, so a
call returns only when the kernel has finished.
"""

from typing import Any

import jax

from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError


class Jax(Framework):
    name = "JAX"
    hides_its_stream = True

    def device(self, array: Any, name: str) -> Device:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(
                f"{name} is a JAX tracer; Tilewright works on concrete arrays, outside jit, grad and vmap"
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
        wanted = numpy_dtype(dtype)
        if jax.dtypes.canonicalize_dtype(wanted) != wanted:
            mend = "turn that on, or ask for a narrower dtype"
            raise ArgumentTypeError(f"the result would be {dtype}, which JAX allows only with jax_enable_x64; {mend}")
        with jax.ensure_compile_time_eval():
            return jax.numpy.zeros(shape, wanted, device=like.device)

    def empty_in_order(self, shape: tuple[int, ...], dtype: DType, like: Any, order: tuple[int, ...]) -> Any:
        return self.empty(shape, dtype, like)

    def to_host(self, array: Any, name: str) -> Any:
        self.device(array, name)
        return jax.device_get(array)

    def from_host(self, array: Any, device: Any) -> Any:
        return jax.device_put(array, device)


FRAMEWORK = Jax()
