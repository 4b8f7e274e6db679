"""What the arguments of all operations share."""

import abc
import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType
from typing import Any, ClassVar, Self

from tilewright.arrays import dtypes
from tilewright.arrays.frameworks.base import Repeater
from tilewright.arrays.view import View
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.base.options import options
from tilewright.catalog.arguments.functions import UNREPEATABLE
from tilewright.catalog.arguments.outputs import OutDtype
from tilewright.catalog.arguments.stand_ins import ArraySpec, ImaginedCall, as_stand_in, stand_in_view
from tilewright.catalog.machine import Machine, imagined, machine_of, operation_names
from tilewright.catalog.metadata import TensorAttributes
from tilewright.lang.digest import Traced, digest_of
from tilewright.lang.keys import Opaque, key_of, never_changes, sealed_code
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import Launched

Stated = int | Mapping[str, int] | None

_REPEATS = 32  # A function that tosses a coin may well give the same code twice.
_repeatable: BoundedDict[object, None] = BoundedDict(4096)  # These keys and functions have passed that test.


class Arguments(abc.ABC):
    """The checked values of one operation.

    Attributes:
        operands: The arrays that a kernel's metadata describes, by name. Each has `shape`, `strides` in elements,
            `dtype` and `address`.
        function: What is applied to each element, in the kernel language; None if nothing is.
        machine: Where the arrays are, with its `vendor`, `units` and `policy`.
    """

    name: ClassVar[str]  # Defining a subclass with a name registers the operation.
    tunable: ClassVar[bool] = False  # A tunable operation defines `tuning_class`.

    operands: dict[str, View]
    function: Any
    machine: Machine

    # A subclass sets these before `_read`.
    fixed_function: Fixed  # This is `function` as the language takes it. Its key covers all that a trace depends on.
    user_function: Any = None  # It may be any callable.
    user_key: Hashable = None
    builtin_function = ""  # This names the part of the function that is Tilewright's own.
    out_dtype: OutDtype = None  # The caller asks for the results to be converted to this.
    input_count: int  # So many of the call's values come before the outputs.
    # `_read` sets these.
    kind: Hashable  # It holds all that `generate_kernels` may depend on.
    size_class: Hashable = None  # Tilewright's own cost models do not tell apart the sizes of one class.
    output_slots: Sequence[int]
    is_empty: bool
    # This class sets the rest, and all but `call` only on arguments that a user has built.
    call: Call  # The arguments were read from this call.
    has_stand_ins = False
    given_values: tuple[Any, ...]
    value_names: Sequence[str]
    leading_slot: int  # The array at this slot decides the library.
    repeater: Repeater | None  # It is set if the launcher can read the values itself.
    settings_token: Hashable
    stated_attributes: tuple[tuple[str, TensorAttributes], ...] = ()
    may_change = False  # This says whether the function refers to anything that can be changed.
    _sealed_code: CodeType | None = None  # This is the function's code, if it refers to nothing else.
    _statements: tuple[Stated, Stated] = None, None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            operation_names.add(cls.name)

    @abc.abstractmethod
    def _read(self, call: Call, count: int) -> None:
        """Checks the call's first `count` values, of which the last ones are outputs."""

    def _require_values(self, call: Call) -> None:  # noqa: B027
        """Refuses a call that is about to run if it would wrap or lose a value."""

    def _build(self, values: Sequence[Any], names: Sequence[str], divisibility: Stated, alignment: Stated) -> None:
        self.given_values, self.value_names, self._statements = tuple(values), names, (divisibility, alignment)
        stand_ins = list(map(as_stand_in, values))
        self.has_stand_ins = any(stand_ins)
        call = ImaginedCall(values, names, stand_ins) if self.has_stand_ins else Call(values, names, None, None)
        self._take(call)
        self.leading_slot, self.repeater = max(call.like, 0), None
        if not self.has_stand_ins and call.framework.passes_directly(values):
            outputs = tuple(values[slot] for slot in self.output_slots)
            # The first and the last value stand for the stream and the workspace.
            self.repeater = call.framework.repeater((None, *values, None), outputs, Launched)
        self.may_change = self.user_function is not None and not never_changes(self.user_function)
        self._sealed_code = sealed_code(self.user_function)
        self._note_settings()
        if not options.use_tvm_ffi:  # There is no launcher that would check later.
            for name, attributes in self.stated_attributes:
                if reason := attributes.refusal(name, self.operands[name]):
                    raise ArgumentError(reason)

    def _note_settings(self) -> None:
        settings = type(self), self._settings_key(), tuple(self.value_names), self.stated_attributes, self.out_dtype
        self.settings_token = _token(settings)

    def _settings_key(self) -> Hashable:
        """All that a plan depends on beside the values."""
        key: Hashable = self.fixed_function.key
        return key

    def _bind(self, call: Call) -> None:
        self.call, self.machine = call, imagined(HOPPER) if call.device is None else machine_of(call.device)

    def _take(self, call: Call) -> None:
        self._bind(call)
        self._read(call, len(self.given_values))
        if self._statements != (None, None):
            self.stated_attributes = tuple(_stated(self.operands, *self._statements))

    def reread(self, call: Call) -> Self:
        """These arguments as their arrays are now."""
        fresh = copy.copy(self)
        fresh._take(call)
        fresh._require_values(call)
        return fresh

    def on_machine(self, machine: Machine | None) -> Self:
        """These arguments as stand-ins on another machine or, with None, on their own as the options now have it."""
        moved = copy.copy(self)
        if machine is not None:
            moved.machine, moved.has_stand_ins = machine, True
        elif self.machine.device is not None:
            moved.machine = machine_of(self.machine.device)
        else:
            moved.machine = imagined(self.machine.target.capability or HOPPER)
        return moved

    def require_arrays(self) -> None:
        if self.has_stand_ins:
            raise ArgumentError("these arguments hold stand-ins, which serve only to choose and compile kernels")

    def _traced_code(self) -> tuple[Any, ...]:
        """The `code` in the signature of the user's function."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Brings the function's key up to date with what the function refers to now."""
        if not self.may_change or (self._sealed_code and self.user_function.__code__ is self._sealed_code):
            return
        key = key_of(self.user_function, "the function")
        if key != self.user_key:
            fresh = copy.copy(self)  # Other threads may run these arguments, and must never see half of the change.
            fresh._sealed_code = None
            fresh._replace_key(fresh.user_key, key)
            fresh.resolve_key()
            fresh._note_settings()
            vars(self).update(vars(fresh))

    def resolve_key(self) -> None:
        """Gives an opaque function the key of its trace, by which the caches of compiled kernels know it."""
        if type(self.user_key) is not Opaque:
            return
        key = Traced(digest_of(*self._traced_code()))
        # The kernel is stored under this key and traces the function anew, so every trace must give the same code.
        checked = key, getattr(self.user_function, "__code__", type(self.user_function))
        if checked not in _repeatable:
            for _ in range(_REPEATS):
                self._replace_key(self.user_key, Opaque())
                if key.digest != digest_of(*self._traced_code()):
                    raise CompileError(f"{self.function_name} {UNREPEATABLE}")
            _repeatable[checked] = None
        self._replace_key(self.user_key, key)

    def _replace_key(self, old: Hashable, new: Hashable) -> None:
        self.fixed_function, self.user_key = self.fixed_function.rekeyed(old, new), new

    def stand_in_workspace(self, nbytes: int) -> View:
        return stand_in_view(ArraySpec((nbytes,), dtypes.uint8), 30)

    @property
    def function_name(self) -> str:
        functions = self.user_function if type(self.user_function) is tuple else (self.user_function,)
        name = " and ".join(getattr(x, "__name__", type(x).__name__) for x in functions if x is not None)
        return " and ".join(filter(None, (self.builtin_function, name and f"the function {name}"))) or "no function"

    # Tuning asks these of a tunable operation. All but the first are asked of the copy that `for_trial` gives.

    def tuning_class(self) -> list[str]:
        """The parts of the name under which the tuning file keeps the winner for calls like this one."""
        raise NotImplementedError

    def for_trial(self, call: Call, count: int) -> Self:
        """These arguments on the first `count` values of `call`, which are scratch arrays that are not yet filled."""
        trial = copy.copy(self)
        trial.call = call
        trial._read(call, count)
        return trial

    def trial_values(self, slot: int) -> range | list[int]:
        """What an input holds in a trial: random integers from a range, or a vector's very elements as a list."""
        return range(1, 4)  # These are safe to divide by.

    def trial_slack(self, slot: int) -> float:
        """By how much two right results may differ in an output, beyond the rounding of its dtype."""
        return 0.0

    def passes_spot_check(self, on_host: Callable[[View], Any]) -> bool:
        """False if the host can tell that a trial's result is wrong. `on_host` gives an operand as a NumPy array."""
        return True

    def __repr__(self) -> str:
        parts = (f"{name}={view.dtype}{list(view.shape)}" for name, view in self.operands.items())
        return f"{type(self).__name__}({', '.join(parts)})"


@functools.lru_cache(1024)
def _token(settings: Hashable) -> object:
    """Stands for the settings in a key, and hashes faster."""
    return object()


def _stated(operands: dict[str, View], divisibility: Stated, alignment: Stated) -> list[tuple[str, TensorAttributes]]:
    """What the caller says of each operand, as attributes around its own unit stride."""
    for what, statement in (("divisibility", divisibility), ("alignment", alignment)):
        if isinstance(statement, Mapping) and (unknown := statement.keys() - operands.keys()):
            raise ArgumentError(f"{what} names {', '.join(map(repr, unknown))}; the operands are {', '.join(operands)}")
        if not isinstance(statement, Mapping | None) and not hasattr(statement, "__index__"):
            raise ArgumentTypeError(f"{what} is {statement!r}; it must be an integer, or a mapping of names to them")
    stated = []
    for name, view in operands.items():
        elements, nbytes = (x.get(name) if isinstance(x, Mapping) else x for x in (divisibility, alignment))
        units = [axis for axis, stride in enumerate(view.strides) if stride == 1 and view.shape[axis] > 1]
        pattern = tuple(int([axis] == units[-1:]) for axis in range(len(view.shape)))
        stated.append((name, TensorAttributes(view.dtype, pattern, 1 if elements is None else elements, nbytes)))
    return stated
