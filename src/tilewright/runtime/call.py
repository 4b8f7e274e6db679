"""The values of one call, read into views and scalars."""

import copy
import ctypes
import math
import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import BY_DLPACK, DType, uint8
from tilewright.arrays.frameworks import framework_of, known
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.frameworks.placeholders import PLACEHOLDERS, UNREAD_HOST
from tilewright.arrays.quantized import Quantized
from tilewright.arrays.view import HOST, Device, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime import rehearsals, simulation
from tilewright.runtime.plans import Range
from tilewright.runtime.specs import Scalar

MAX_RANK = 16

_REGULAR_ELEMENTS = 1 << 30
NUMBERS = frozenset((bool, int, float))
_PACKED = [struct.Struct(f"<QiiiBB?x{2 * rank}q").pack for rank in range(MAX_RANK + 1)]


class Allocation(NamedTuple):
    """An array to be made. `order` has its axes as they lie in memory, and None is row-major."""

    shape: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...] | None = None

    def make(self, framework: Framework, like: Any) -> Any:
        shape, dtype, order = self
        if order is None:
            return framework.empty(shape, dtype, like)
        return framework.empty_in_order(shape, dtype, like, order)


class Scratch(Allocation):
    """An array that the user never sees."""

    def make(self, framework: Framework, like: Any) -> Any:
        return framework.temporary(self.shape, self.dtype, like)


class Call:
    """Checks what every operation needs: arrays of one library on one device, whose memory can be read.

    `items` has a `View` for each array, a `Scalar` for each number and None for each None. `plain` is the position of
    an array whose library has passed all the values directly, if one has. `default` serves a call with no array.
    If the launcher has seen so, `apart` says that no two arrays share memory, and `regular` that all are small and
    aligned throughout. With `temporary`, the user will never see the results that it allocates. A
    planner that has checked the values of integers adds to `ranges` those for which its plan holds.
    A call that has a stand-in among its values has a `rehearsal`, and is never launched.
    """

    rehearsal: rehearsals.Rehearsal | None = None

    def __init__(
        self,
        values: Sequence[Any],
        names: Sequence[str],
        stream: int | None,
        default: Device | None,
        plain: int | None = None,
    ) -> None:
        self.values, self.names = list(values), names
        self.allocations: list[Allocation] = []
        self.scratch: Allocation | None = None
        self.ranges: list[Range] = []
        self.apart = self.regular = self.temporary = False
        frameworks = list(map(framework_of, values))
        if (like := rehearsals.first_stand_in(values)) is not None:
            self.rehearsal = rehearsals.active.get()
        self.like = like = (self._leader(frameworks) if plain is None else plain) if like is None else like
        self.framework = (frameworks[like] if like >= 0 else None) or FOREIGN
        if self.rehearsal is not None:
            place = self.rehearsal.place
        elif like >= 0:
            place = self.framework.device(values[like], names[like])
        elif default is not None:
            place = default
        else:
            raise ArgumentTypeError(f"{names[0]} is {describe(values[0])}; it must be an array")
        self.place = self.device = place  # The arrays lie on the first, and the second runs the kernel.
        if place.kind == "cuda":
            self.stream = self.framework.stream(place) if stream is None else stream
        else:
            self.stream = 0
            if (running := simulation.active.get()) is not None:
                self.device = running.device
            elif place is UNREAD_HOST:
                self.device = HOST
        self.items: list[Any] = []
        for slot, framework in enumerate(frameworks):
            if framework is None:
                self.items.append(self._other(slot))
            else:
                self.items.append(self._view(framework.view if plain is None else framework.direct_view, slot))

    @classmethod
    def described(
        cls, values: Sequence[Any], names: Sequence[str], stream: int | None, leader: int, description: bytes
    ) -> "Call":
        """The call that the launcher has read and checked already: see `Describe` in csrc/call.h."""
        self = object.__new__(cls)
        self.values, self.names, self.like, self.allocations, self.scratch = list(values), names, leader, [], None
        self.framework = framework = known[type(values[leader])] or FOREIGN
        self.place = self.device = place = framework.device(values[leader], names[leader])
        self.stream = 0 if place.kind != "cuda" else framework.stream(place) if stream is None else stream
        self.items, self.ranges, self.apart, self.temporary = (items := []), [], True, False
        numbers, end = struct.unpack(f"{len(description) >> 3}q", description), 1
        self.regular = numbers[0] == 1
        for slot, value in enumerate(values):
            if value is None or type(value) in NUMBERS:
                items.append(self._other(slot))
                continue
            address, code, bits, rank = numbers[end : end + 4]
            middle = end + 4 + rank
            shape, strides, end = numbers[end + 4 : middle], numbers[middle : middle + rank], middle + rank
            if (dtype := BY_DLPACK.get((code, bits))) is None:
                return cls(values, names, stream, None, leader)
            items.append(View(address, shape, strides, dtype, place, False, value, slot))
        return self

    def allocate(self, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...] | None = None) -> View:
        """Adds a result. The first takes the place of the call's last value, which is None."""
        if not self.allocations:
            del self.values[-1], self.items[-1]
        self.allocations.append(allocation := (Scratch if self.temporary else Allocation)(shape, dtype, order))
        self.regular &= order is None and bool(shape) and shape[-1] % 16 == 0 and math.prod(shape) < _REGULAR_ELEMENTS
        return self.append(allocation)

    def lend(self, nbytes: int) -> View:
        """Adds scratch memory, after any results."""
        self.scratch = Scratch((nbytes,), uint8)
        return self.append(self.scratch)

    def append(self, allocation: Allocation) -> View:
        """Adds a new array of the call's library to its values."""
        self.values.append(array := allocation.make(self.framework, self.values[self.like]))
        self.names = [*self.names, "out"][: len(self.values)]
        self.items.append(view := self._view((framework_of(array) or FOREIGN).view, len(self.items)))
        view.readonly = False  # Even an immutable array is ours until we return it.
        return view

    @property
    def is_dry(self) -> bool:
        """Whether only the checks and the results' forms are wanted, so that a planner need choose no kernel."""
        return self.framework is PLACEHOLDERS and self.values[self.like].recording.is_dry

    def require_memory(self) -> None:
        """Refuses a call that is only being recorded, for a kernel that cannot describe its launch."""
        if self.framework is PLACEHOLDERS or self.rehearsal is not None:
            raise ArgumentError("the kernel launches itself from Python, so it cannot be part of a compiled program")

    def is_on_another_stream(self) -> bool:
        """Whether the call's stream is not the current one of its library."""
        return self.place.kind == "cuda" and self.stream != self.framework.stream(self.place)

    def packed(self) -> list[Any]:
        """The values in a form that the native launcher reads whatever their library."""
        return [pack(x) if type(x) is View else x and x.value for x in self.items]

    def _leader(self, frameworks: list[Framework | None]) -> int:
        """The position of the array that decides the library, or -1."""
        leader = -1
        for slot, framework in enumerate(frameworks):
            if framework is None or (leader >= 0 and framework in (FOREIGN, frameworks[leader])):
                continue
            if leader >= 0 and (first := frameworks[leader]) is not None and first is not FOREIGN:
                raise ArgumentTypeError(
                    f"{self.names[slot]} is from {framework.name} and {self.names[leader]} from {first.name}; "
                    "the arrays of a call must come from one library"
                )
            leader = slot
        return leader

    def _view(self, read: Callable[[Any, str, int], View], slot: int) -> View:
        name = self.names[slot]
        view = (read if self.rehearsal is None else self.rehearsal.view)(self.values[slot], name, self.stream)
        view.slot = slot
        if view.device != self.place:
            raise ArgumentError(f"{name} is on {view.device} and {self.names[self.like]} on {self.place}")
        if view.address % view.dtype.itemsize:
            raise ArgumentError(f"{name} is not aligned to the size of its {view.dtype} elements")
        if not view.address and 0 not in view.shape:
            raise ArgumentError(f"{name} has no memory")
        if len(view.shape) > MAX_RANK:
            raise ArgumentError(f"{name} has {len(view.shape)} axes; the limit is {MAX_RANK}")
        return view

    def _other(self, slot: int) -> View | Scalar | None:
        value = self.values[slot]
        if value is None:
            return None
        if type(value) is View:  # It is behind a tensor map, which has been checked against the device.
            return View(value.address, value.shape, value.strides, value.dtype, self.place, value.readonly, value, slot)
        if type(value) is Quantized:
            raise ArgumentTypeError(
                f"{self.names[slot]} is a Quantized, and must be a plain array here; dequantize() gives one, and "
                "quantize= asks for a quantized result"
            )
        number = self.values[slot] = value if type(value) in NUMBERS else as_number(value)
        if number is None:
            raise ArgumentTypeError(f"{self.names[slot]} is {describe(value)}, which is neither an array nor a number")
        if type(number) is int and not -(2**63) <= number < 2**63:
            raise ArgumentError(f"{self.names[slot]} is {number}, which does not fit in int64")
        return Scalar(number, slot)


def part_of(call: Call, *items: View | Any) -> Call:
    """The call as an arguments class is to read it: with just these items, whose overlap has been checked."""
    part = copy.copy(call)
    part.items, part.apart, part.regular = list(items), True, False
    part.names = [*call.names, *["out"] * (len(items) - len(call.names))]
    return part


def array_at(call: Call, slot: int) -> View:
    """The view of a value that must be an array."""
    if type(view := call.items[slot]) is not View:
        raise ArgumentTypeError(f"{call.names[slot]} is {describe(call.values[slot])}; it must be an array")
    return view


def lone_view(array: Any, name: str) -> View:
    """The view of an array outside any launch."""
    return array_at(Call((array,), (name,), None, None), 0)


def host_integers(view: View) -> list[int]:
    """The elements of an integer vector or 0-d array in the host's memory."""
    size, step, signed = view.dtype.itemsize, view.strides[0] if view.shape else 0, view.dtype.kind == "int"
    places = (view.address + i * step * size for i in range(math.prod(view.shape)))
    return [int.from_bytes(ctypes.string_at(place, size), "little", signed=signed) for place in places]


def host_number(view: View) -> float:
    """The element of a 0-d array in the host's memory."""
    import numpy

    from tilewright.arrays.frameworks.numpy import numpy_dtype

    element = numpy.frombuffer(ctypes.string_at(view.address, view.dtype.itemsize), numpy_dtype(view.dtype))
    return element.item()  # type: ignore[no-any-return]


def as_number(value: Any) -> float | None:
    """`value` as a Python bool, int or float, or None if it is no real number."""
    if type(value) in NUMBERS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item") and framework_of(value) is None:
        return as_number(value.item())  # NumPy's bool, and the scalars of ml_dtypes
    return None


def describe(value: Any) -> str:
    """What to call a value of the wrong type in an error."""
    return "None" if value is None else f"of type {type(value).__name__}"


def pack(view: View) -> bytes:
    """A view as csrc/packed_array.h reads it."""
    rank, dtype, (kind, ordinal) = len(view.shape), view.dtype, view.device
    header = view.address, 2 if kind == "cuda" else 1, ordinal, rank, dtype.dlpack_code, dtype.bits, view.readonly
    return _PACKED[rank](*header, *view.shape, *view.strides)
