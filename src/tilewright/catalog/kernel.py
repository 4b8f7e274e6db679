"""The base of every kernel in the catalog, and the workspace of a run."""

import abc
import copy
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Generic, Self, TypeVar

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.overlap import overlap
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.bounded import BoundedDict, Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.options import options
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.artifact import Artifact, check_metadata, check_purpose, stamp
from tilewright.catalog.machine import Machine
from tilewright.catalog.metadata import SUPPORTED, KernelMetadata, Status
from tilewright.driver.stream import handle_of
from tilewright.runtime import builds, dynamo, native, simulation
from tilewright.runtime.call import Call, array_at
from tilewright.runtime.dispatch import UNEXPORTED, Dispatcher, Launched, Miss
from tilewright.runtime.plans import Plan
from tilewright.targets.target import Target

A = TypeVar("A", bound=Arguments)

_simulation = simulation.active.get
WORKSPACE_ALIGNMENT = 16


class _Loan:
    """Orders a run on another stream against the library's current one, whose allocator lends the workspace.

    That allocator may hand out memory that its stream is still using, and hands ours out again once it is dropped.
    """

    def __init__(self, call: Call) -> None:
        self._call, device = call, driver.Device(call.place.ordinal)  # The call keeps the workspace alive.
        self._ours = driver.Stream.from_handle(call.stream, device)
        self._theirs = driver.Stream.from_handle(call.framework.stream(call.place), device)
        self._ours.wait(self._theirs)

    def repay(self) -> None:
        """Comes after the launch."""
        self._theirs.wait(self._ours)


class Kernel(abc.ABC, Generic[A]):
    """One way to carry out an operation. A subclass gives `generate_kernels`, `compile` and `execute`.

    Attributes:
        operation: The arguments class of the operation.
        fuses: Whether the kernel applies whatever `args.function` is.
        implements: If not, the one `args.function` that it computes. None is the operation with nothing fused.
    """

    operation: ClassVar[type[Arguments]]
    fuses: ClassVar[bool] = False
    implements: ClassVar[Any] = None
    costs_by_size_class: ClassVar[bool] = False  # True says that `cost` reads no sizes beyond `args.size_class`.
    varies_with_batch_size = True  # It is False only if the kernel is known to honor `options.batch_invariant`.
    summation_order: Hashable = None  # Kernels that have the same one, other than None, give the same bits.

    def __init__(self, metadata: KernelMetadata) -> None:
        if not isinstance(metadata, KernelMetadata):
            raise ArgumentTypeError(f"metadata is of type {type(metadata).__name__}; it must be a KernelMetadata")
        self.metadata = metadata
        self._machine: Machine | None = None
        self._attributes = tuple(metadata.operands.items())
        self._artifacts: BoundedDict[Any, Artifact] = BoundedDict(256)
        self._dispatchers: Choices[Any, Dispatcher] = Choices(256)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not {"_stamps", "__isabstractmethod__"} & vars(cls.compile).keys():  # It may come from a mixin.
            cls.compile = _stamping(cls.compile)  # type: ignore[method-assign]

    @classmethod
    @abc.abstractmethod
    def generate_kernels(cls, args: A) -> Iterable[Self]:
        """The class's kernels for arguments of this kind. The answer is kept, so it must not depend on sizes."""

    @abc.abstractmethod
    def compile(self, args: A) -> Artifact:
        """The artifact for the class of these arguments. It needs no GPU."""

    @abc.abstractmethod
    def execute(self, args: A, artifact: Artifact, stream: int, workspace: Any) -> None:
        """Starts the work on arguments that are supported. `stream` is a handle, and `workspace` an array or None."""

    def refusal(self, args: A) -> str | None:
        """Why the kernel cannot take arguments that its metadata allows, or None."""
        return None

    def cost(self, args: A) -> float:
        """The estimated cycles of the device. The default of 0 puts a kernel before all of Tilewright's own."""
        return 0.0

    def workspace_bytes(self, args: A) -> int:
        """How much scratch memory a run needs."""
        return 0

    def supports(self, args: A) -> Status:
        """True if the kernel can run `args`. Otherwise false, with the reason."""
        reason = self._why_not(args, natively=False)
        return SUPPORTED if reason is None else Status(reason)

    def run(
        self,
        args: A,
        artifact: Artifact | None = None,
        *,
        stream: Any = None,
        workspace: Any = None,
        assume_supported_args: bool = False,
    ) -> None:
        """Runs the kernel on the arrays of `args`. Without an artifact, it compiles one and keeps it.

        `stream` defaults to the current one of the arrays' library, and `workspace` to a new array of that library.
        `assume_supported_args` skips `supports`; the launcher still refuses what would fault.
        """
        if dynamo.MODULE in sys.modules and dynamo.is_tracing():
            keywords = {"stream": stream, "workspace": workspace, "assume_supported_args": assume_supported_args}
            dynamo.untraced(self.run, args, artifact, **keywords)
            return
        if getattr(args, "may_change", False):
            args.refresh()
        try:
            dispatcher = self._dispatchers[args.settings_token, artifact, assume_supported_args, stream is None]
        except (AttributeError, KeyError, TypeError):
            dispatcher = self._new_dispatcher(args, artifact)
            self._dispatchers[args.settings_token, artifact, assume_supported_args, stream is None] = dispatcher
        if stream is workspace is None and (repeat := args.repeater) is not None and _simulation() is None:
            try:
                if type(outcome := repeat(dispatcher.run)) is Launched:
                    return
            except UNEXPORTED:
                outcome = None
            if type(outcome) is int:
                native.raise_status(outcome)
        values, handle = (*args.given_values, workspace), None if stream is None else handle_of(stream)
        if type(miss := dispatcher.warm(values, handle)) is Miss:
            self._run_cold(dispatcher, miss, values, args, artifact, assume_supported_args, handle)

    def __repr__(self) -> str:
        return f"<kernel {self.metadata.name}>"

    # The catalog calls the methods below. None of them is promised to users.

    def bound_to_machine(self, machine: Machine) -> Self:
        """The kernel as the catalog offers it on one machine."""
        if not hasattr(self, "_machine"):
            raise ArgumentTypeError(f"{type(self).__name__}.__init__ must call super().__init__(metadata)")
        kernel = self
        if self._machine not in (None, machine):
            Kernel.__init__(kernel := copy.copy(self), self.metadata)
        kernel._machine = machine
        return kernel

    def _target(self, args: Arguments) -> Target:
        return (self._machine or args.machine).target

    def machine_refusal(self, machine: Machine) -> str | None:
        """Why the kernel cannot run on `machine` whatever the arguments, or None."""
        metadata, target, vendor = self.metadata, machine.target, machine.vendor
        if self.operation.name in vendor.lacks:
            return f"the vendor {vendor.name} lacks {self.operation.name}"
        if metadata.vendor not in (None, vendor.name) or metadata.architecture not in (None, machine.architecture):
            here = " ".join(filter(None, (vendor.name, machine.architecture)))
            return f"it is for {' '.join(filter(None, (metadata.vendor, metadata.architecture)))}, not {here}"
        if target.kind not in metadata.targets and target.name not in metadata.targets:
            return f"it runs on {' and '.join(metadata.targets)}, not on {target.name}"
        if target.capability is not None and target.capability < metadata.min_cc:
            return f"it needs compute capability {'.'.join(map(str, metadata.min_cc))}, not {target.name}"
        return None

    def _why_not(self, args: A, natively: bool) -> str | None:
        if type(args) is not self.operation:
            return f"it takes {self.operation.__name__}, not {type(args).__name__}"
        # Stand-ins lie on no device, so they suit the one that the kernel was found for.
        machine = self._machine if self._machine is not None and args.has_stand_ins else args.machine
        if machine.target is not self._target(args):
            return f"it was found for {self._target(args).name}, and the arrays are on {machine.target.name}"
        if reason := self.machine_refusal(machine):
            return reason
        return self.operand_refusal(args, natively)

    def operand_refusal(self, args: A, natively: bool = False) -> str | None:
        """Why the kernel cannot take the operands or the function, if the operation and the machine suit."""
        if not self.fuses and args.function != type(self).implements:
            return f"it cannot apply {args.function_name}"
        operands = args.operands
        if self._attributes and self.metadata.operands.keys() != operands.keys():
            return f"it takes the arrays {', '.join(self.metadata.operands)}, not {', '.join(operands)}"
        for name, attributes in self._attributes + args.stated_attributes:
            if (natively or attributes.first_fault(operands[name])) and (
                reason := attributes.refusal(name, operands[name], natively)
            ):
                return reason
        return self.refusal(args)

    def require_support(self, status: Status) -> None:
        """Raises the reason of a false status."""
        if not status:
            raise ArgumentError(f"the kernel {self.metadata.name} cannot run these arguments: {status}")

    def _require_arguments(self, args: object) -> None:
        if not isinstance(args, Arguments):
            raise ArgumentTypeError(f"args is of type {type(args).__name__}; it must be a {self.operation.__name__}")

    def _new_dispatcher(self, args: A, artifact: object) -> Dispatcher:
        self._require_arguments(args)
        if not isinstance(artifact, Artifact | None):
            raise ArgumentTypeError(f"artifact is of type {type(artifact).__name__}; it must be an Artifact or None")
        return Dispatcher([*args.value_names, "workspace"], args.leading_slot)

    def _run_cold(
        self, dispatcher: Dispatcher, miss: Miss, values: Any, args: A, artifact: Any, assumed: bool, stream: int | None
    ) -> None:
        args.require_arrays()
        loans: list[_Loan] = []
        try:
            dispatcher.cold(
                miss, values, functools.partial(self._plan_run, args, artifact, assumed, stream, loans), stream
            )
        finally:
            for loan in loans:
                loan.repay()

    def _plan_run(
        self, given: A, artifact: Artifact | None, assumed: bool, stream: int | None, loans: list[_Loan], call: Call
    ) -> Plan:
        args = given.reread(call)
        self.require_support(Status(self._why_not(args, options.use_tvm_ffi)) if assumed else self.supports(args))
        if artifact is not None:
            check_purpose(artifact, self.metadata.name, self._target(args), args)
            self._check_class(artifact, args)
        workspace = None if call.items[-1] is None else array_at(call, -1)
        if workspace is None and call.is_on_another_stream() and self.workspace_bytes(args):
            loans.append(_Loan(call))
        plan = self.plan_supported(args, call, artifact, workspace)
        return plan if stream is None or call.scratch is None else plan._replace(reusable=False)  # It may need a loan.

    def is_ready(self, args: A) -> bool:
        """Whether this process holds the kernel's binary for the function of `args`."""
        return False

    def prepare(self, args: A) -> None:
        """Loads the kernel for arguments that are supported, or else starts to compile it in the background."""
        raise NotImplementedError

    def plan_supported(
        self, args: A, call: Call, artifact: Artifact | None = None, workspace: View | None = None
    ) -> Plan:
        """The plan for arguments that are supported."""
        if args.is_empty:
            return Plan()
        if not (nbytes := self.workspace_bytes(args)):
            return self._plan(args, call, artifact, None)
        if workspace is not None:
            return self._plan(args, call, artifact, _checked_workspace(workspace, nbytes, call))
        return self._plan(args, call, artifact, call.lend(nbytes))

    def _plan(self, args: A, call: Call, artifact: Artifact | None, workspace: View | None) -> Plan:
        """Does the work at once. A provider that can describe its launch gives a reusable plan instead."""
        call.require_memory()
        artifact = artifact or self._compiled(args, args.kind)
        self.execute(args, artifact, call.stream, workspace and call.values[workspace.slot])
        return Plan(b"", args.output_slots, reusable=False)

    def _compiled(self, args: A, of_class: Hashable) -> Artifact:
        key = of_class, args.fixed_function.key, args.machine
        if (artifact := self._artifacts.get(key)) is None or artifact.is_stale():
            with builds.side_by_side():
                artifact = self.compile(args)
            self._artifacts[key] = artifact
        return artifact

    def _check_class(self, artifact: Artifact, args: A) -> None:
        """Refuses an artifact of this kernel's name that is for other operands."""
        check_metadata(artifact, self.metadata)

    def _traits(self, args: A) -> dict[str, str]:
        """Facts of the arguments that are compiled in, and that the metadata does not show. Artifacts store them."""
        return {}


def _stamping(compile: Callable[..., Any]) -> Any:
    """Makes a class's `compile` check its arguments, and note in the artifact what it was made for."""

    @functools.wraps(compile)
    def stamped(self: Kernel[Any], args: Arguments) -> Artifact:
        self._require_arguments(args)
        args.refresh()
        args = args.on_machine(self._machine) if args.machine.target is not self._target(args) else args
        self.require_support(self.supports(args))
        if not isinstance(artifact := compile(self, args), Artifact):
            raise ArgumentTypeError(f"{type(self).__name__}.compile gave {artifact!r}; it must give an Artifact")
        stamp(artifact, self.metadata, self._target(args), args, self._traits(args))
        return artifact

    vars(stamped)["_stamps"] = True
    return stamped


def _checked_workspace(view: View, nbytes: int, call: Call) -> View:
    """The first `nbytes` of the caller's workspace, as uint8."""
    start, end = view.extent()
    if end - start < nbytes:
        raise ArgumentError(f"workspace has {end - start} bytes, and the kernel needs {nbytes}")
    axes = zip(view.shape, view.strides, contiguous_strides(view.shape), strict=True)
    if (
        view.readonly
        or view.address % WORKSPACE_ALIGNMENT
        or any(size > 1 and stride != dense for size, stride, dense in axes)
    ):
        raise ArgumentError(f"workspace must be writable, contiguous and aligned to {WORKSPACE_ALIGNMENT} bytes")
    for item in call.items[:-1]:
        if type(item) is View and overlap(item, view):
            raise ArgumentError(f"workspace overlaps {call.names[item.slot]} in memory")
    return View(view.address, (nbytes,), (1,), dtypes.uint8, view.device, False, view.owner, view.slot)
