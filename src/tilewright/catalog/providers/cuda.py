"""Kernels for the catalog that are written in CUDA C++."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers.cubin import Cubin, Interface
from tilewright.catalog.providers.cuda_source import compile_cuda
from tilewright.catalog.providers.external import ExternalKernel
from tilewright.catalog.providers.parameters import ARRAY, MAP, NULL, NUMBER, Parameter, flattened, normalized
from tilewright.driver.nvrtc import checked_options
from tilewright.runtime.shapes import as_shape, check_block
from tilewright.tma.encode import MAP_BYTES


class CudaKernel(ExternalKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `__global__` function.

    A pointer takes an array or None, a number a number, and a structure of 128 bytes a tensor map. A tuple stands for
    its items. Each argument is checked against the type that the source declares.
    """

    def build(
        self, args: A, source: str, entry: str, *, block: Any, shared_bytes: int = 0, options: Sequence[str] = ()
    ) -> Artifact:
        """Compiles the `extern "C"` kernel `entry` of `source` with NVRTC, for blocks of `block` threads.

        `shared_bytes` is the dynamic shared memory. A cluster is declared in the source, with `__cluster_dims__`.
        """
        if not isinstance(source, str):
            raise ArgumentTypeError(f"source is of type {type(source).__name__}; it must be CUDA C++ as a string")
        if not isinstance(entry, str) or not entry.isidentifier():
            raise ArgumentError(f'entry is {entry!r}; it must be the name of an extern "C" kernel')
        if any(x.startswith(("-arch", "--gpu-architecture")) for x in checked_options(options)):
            raise ArgumentError("options name an architecture, which the catalog chooses; state it in the metadata")
        threads, shared_bytes = as_shape(block, "block", 1), integer("shared_bytes", shared_bytes, 0)
        arguments = list(flattened(normalized(self._launch_to_compile(args).arguments)))
        binary, facts = compile_cuda(source, entry, options, self._target(args))

        cluster = as_shape(facts["cluster"], "cluster", 1)
        check_block(threads, cluster)
        if 0 < facts["most_threads"] < math.prod(threads):
            raise ArgumentError(f"block has {math.prod(threads)} threads, and {entry} allows {facts['most_threads']}")
        if len(facts["types"]) != len(arguments):
            self._refuse(f"{entry} takes {len(facts['types'])} arguments, and the launch gives {len(arguments)}")
        parameters = [
            self._parameter(args, f"parameter {i} of {entry}", *x)
            for i, x in enumerate(zip(facts["types"], facts["sizes"], arguments, strict=True))
        ]
        interface = Interface(entry, parameters, threads, cluster, shared_bytes)
        if reason := interface.misfit(arguments):
            self._refuse(reason)
        return Cubin(binary.image, interface).artifact()

    def _parameter(self, args: A, name: str, declared: str, size: int, x: Any) -> Parameter:
        dtype = dtypes.BY_NAME.get(declared.removesuffix("*"))
        if not declared.endswith("*"):
            if dtype is None and size != MAP_BYTES:
                self._refuse(f"{name} has {size} bytes, and is no pointer, plain number or tensor map")
            return Parameter(name, NUMBER if dtype else MAP, declared)
        if type(x) is not View:
            return Parameter(name, NULL if x is None else ARRAY)
        if dtype is not None and not _may_point(dtype, x.dtype) and not self._is_workspace(args, x):
            self._refuse(f"{name} points to {dtype}, and the array is {x.dtype}")
        return Parameter(name, ARRAY, x.dtype.name)

    def machine_refusal(self, machine: Machine) -> str | None:
        if (reason := super().machine_refusal(machine)) is None and machine.target.kind != "cuda":
            return f"it is CUDA C++, which does not run on {machine.target.name}"
        return reason


def _may_point(pointee: dtypes.DType, element: dtypes.DType) -> bool:
    """Bytes stand for anything, and an integer for the bits of any dtype of its width."""
    return pointee is element if pointee.is_float else pointee.itemsize in (1, element.itemsize)
