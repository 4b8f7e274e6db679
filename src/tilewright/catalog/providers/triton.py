"""Kernels for the catalog that are written in Triton. Nothing imports Triton until one of them is compiled."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentTypeError, SetupError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers.external import ExternalKernel
from tilewright.catalog.providers.parameters import first_misfit, flattened, normalized
from tilewright.catalog.providers.triton_compiler import compile_triton
from tilewright.catalog.providers.triton_launcher import OwnLauncher, active_backend, is_interpreted, is_interpreting
from tilewright.catalog.providers.triton_signature import Signature, triton_module
from tilewright.lang.parameters import VECTOR_BYTES

_NO_BINARY = {"launcher": "triton"}


class TritonKernel(ExternalKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `@triton.jit` function.

    The function is compiled for its `tl.constexpr` arguments and for the alignment that the metadata promises, so one
    artifact serves every size. On an NVIDIA GPU the native launcher runs it. Triton's own does in the interpreter,
    which serves host arrays, and on a vendor's target.
    """

    def build(
        self,
        args: A,
        function: Any,
        *,
        divisibility: Mapping[str, int] | None = None,
        vendor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Artifact:
        """Compiles `function` with Triton's `options`, such as `num_warps` and `num_stages`.

        Args:
            divisibility: What integer parameters are multiples of, by name. Each launch is checked against it.
            vendor_options: Options that only the Triton of a vendor's own target is given.
        """
        if not is_interpreted(function) and type(function) is not triton_module().JITFunction:
            raise ArgumentTypeError(f"function is {function!r}; it must be made by @triton.jit, and by nothing more")
        for name, mapping in (("divisibility", divisibility), ("vendor_options", vendor_options)):
            if not isinstance(mapping, Mapping | None):
                raise ArgumentTypeError(f"{name} is {mapping!r}; it must be a dictionary with names as keys")
        arguments, target = normalized(self._launch_to_compile(args).arguments), self._target(args)
        signature = Signature(function, arguments, functools.partial(self._alignment, args), divisibility or {})
        if reason := first_misfit(signature.parameters, list(flattened(arguments)), signature.narrow):
            self._refuse(reason)
        if not is_interpreted(function):
            if target.kind == "cuda":
                return compile_triton(function, signature, options, target).artifact()
            if target.kind == "cpu":
                raise SetupError(f"{function.__name__} was defined before TRITON_INTERPRET was set; set it first")
            if active_backend() == target.name:
                options |= vendor_options or {}
        artifact = Artifact(b"", dict(_NO_BINARY))
        artifact.live_form = OwnLauncher(function, signature, options, args.machine.units)
        return artifact

    def _alignment(self, args: A, view: View) -> int:
        """The alignment that the view has in every call, as far as Triton cares."""
        for name, attributes in self._attributes:
            if ((operand := args.operands[name]).slot, operand.address) == (view.slot, view.address):
                return min(attributes.alignment, VECTOR_BYTES)
        return VECTOR_BYTES if self._is_workspace(args, view) else 1

    def _program(self, artifact: Artifact, args: A, arguments: Sequence[Any]) -> Any:
        if artifact.live_form is None and artifact.details == _NO_BINARY:
            return self._specialized(args, arguments)
        return super()._program(artifact, args, arguments)

    def machine_refusal(self, machine: Machine) -> str | None:
        if reason := super().machine_refusal(machine):
            return reason
        if machine.target.kind == "simulator":
            return "it is Triton, which the simulator does not run"
        if machine.target.kind == "cpu" and not is_interpreting():
            return "it is Triton, which runs on the host only with TRITON_INTERPRET=1"
        return None
