"""A pass of an operator as a function from arrays to arrays, which is what a primitive of JAX's carries.

A task runs on placeholders twice. A dry run makes the operator's checks and finds the forms of the results while JAX
traces. A second run records the launches when JAX lowers the program for a device.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.frameworks.placeholders import PLACEHOLDERS, Placeholder, Recording
from tilewright.arrays.quantized import REAL_DTYPES, Quantized
from tilewright.base.errors import ArgumentError, GradientError
from tilewright.base.options import options, overridden
from tilewright.jax.inputs import closed_among
from tilewright.ops.operator import Backward, Inputs, Operator
from tilewright.ops.pointwise.writes import dense_copy
from tilewright.runtime.call import Allocation

_NUMERICS = "allow_tf32", "batch_invariant"  # These options hold as they were when the call was traced.


class Task:
    """Two tasks are equal if they record the same launches.

    Attributes:
        operands, results: The shape and dtype of each array that it takes and gives.
    """

    operator: Operator[Any]
    numerics: dict[str, bool]
    operands: Sequence[Allocation]
    results: Sequence[Allocation]
    _key: object

    def run(self, arrays: Sequence[Placeholder]) -> Sequence[Placeholder]:
        """Calls the operator, and so adds to the recording of the `arrays`."""
        with self._as_traced():
            self.operator.require_unchanged("JAX traced the call")
            return self._run(arrays)

    def _run(self, arrays: Sequence[Placeholder]) -> Sequence[Placeholder]:
        raise NotImplementedError

    def _finish(self, *key: Any) -> None:
        """Makes the dry run. `key` is all else that the launches depend on."""
        self.results = [Allocation(x.shape, x.dtype) for x in self.run(_dry_arrays(self.operands))]
        self._key = type(self), *key
        try:
            hash(self._key)
        except TypeError:
            self._key = object()

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        with overridden(**{name: x for name, x in self.numerics.items() if getattr(options, name) != x}):
            yield

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._key == other._key


class Forward(Task):
    """A call of a bound operator. Its operands are the arrays among the leaves of `inputs`.

    Attributes:
        needed: Which inputs need a gradient, or None if none does. The results then end with what the backward pass
            reads.
        owners, names: For each operand, its position among the inputs, and what errors call it.
        result_tree: The structure of what the caller gets.
    """

    def __init__(self, operator: Operator[Any], inputs: Inputs, settings: Any) -> None:
        self.operator, self.numerics = operator, {name: getattr(options, name) for name in _NUMERICS}
        self.needed: tuple[bool, ...] | None = None
        self._read(inputs, settings)

    def on(self, inputs: Inputs, settings: Any) -> "Forward":
        """Returns the same pass on other inputs."""
        other = copy.copy(self)
        other._read(inputs, settings)
        return other

    def for_training(self, needed: Sequence[bool]) -> "Forward":
        """Returns the pass that also gives what the backward pass reads."""
        other = copy.copy(self)
        other.needed, other.settings = tuple(needed), self.operator.for_gradients(self.settings, needed)
        other._describe()
        return other

    def inputs_of(self, arrays: Sequence[Any]) -> Inputs:
        """Returns the operator's inputs, with `arrays` for the operands."""
        remaining = iter(arrays)
        return tuple(self._tree.unflatten([next(remaining) if x is None else x for x in self._constants]))

    def _read(self, inputs: Inputs, settings: Any) -> None:
        named, self._tree = jax.tree.flatten_with_path(inputs, closed_among(inputs))
        self.settings, arrays = settings, [(path, x) for path, x in named if isinstance(x, jax.Array)]
        self._constants = [None if isinstance(x, jax.Array) else x for _, x in named]
        self.owners, names = [path[0].idx for path, _ in arrays], self.operator.input_names(settings, len(inputs))
        self.names = [f"{names[path[0].idx]}{jax.tree_util.keystr(path[1:])}" for path, _ in arrays]
        self.operands = [_form_of(x, name) for name, (_, x) in zip(self.names, arrays, strict=True)]
        self._describe()

    def _describe(self) -> None:
        operator, numbers = self.operator, tuple(map(repr, self._constants))  # 1, 1.0 and True differ, as do 0 and -0.
        is_named = isinstance(getattr(self.settings, "kernel", None), str | None)  # A kernel object may have state.
        settings = tuple(tuple(x) if type(x) is list else x for x in self.settings) if is_named else object()
        call = operator.name, operator.key, self._tree, tuple(self.operands), numbers, settings
        self._finish(call, self.needed, *self.numerics.values())

    def _run(self, arrays: Sequence[Placeholder]) -> Sequence[Placeholder]:
        inputs = self.inputs_of(arrays)
        if self.needed is not None:
            return self.operator.forward(inputs, self.settings, True)
        results, self.result_tree = jax.tree.flatten(self.operator.evaluate(inputs, None, self.settings))
        return list(results)

    def __repr__(self) -> str:
        return self.operator.name if self.needed is None else f"{self.operator.name}_for_training"


class Pullback:
    """What a call keeps for its backward pass. It refuses a gradient that the operator cannot give.

    Attributes:
        forward: The pass for training.
        perturbed: The positions of the operands that need a gradient.
        kept: The positions of the arrays to keep, among the operands and then the results of `forward`.
    """

    def __init__(self, task: Task, perturbed: Sequence[int]) -> None:
        if not isinstance(task, Forward) or task.needed is not None:
            raise GradientError(f"{task.operator.name} has no second derivative")
        inputs = task.inputs_of(_dry_arrays(task.operands))
        for position in perturbed:
            if obstacle := _obstacle(task, inputs, position):
                name = task.names[position]
                raise GradientError(
                    f"{name} needs a gradient, and {obstacle} has none; pass jax.lax.stop_gradient({name})"
                )
        owners = {task.owners[position] for position in perturbed}
        self.forward = task.for_training([slot in owners for slot in range(len(inputs))])
        self.perturbed = tuple(perturbed)

        arrays = _dry_arrays(self.forms)
        saved = jax.tree.leaves(list(self.saved_from(arrays)))
        touched = itertools.chain(saved, *(call.values for _, call in arrays[0].recording.steps))
        buffers = {x.buffer for x in touched if type(x) is Placeholder}
        self.kept = tuple(position for position, x in enumerate(arrays) if x.buffer in buffers)

    @property
    def forms(self) -> Sequence[Allocation]:
        """The forms of the arrays that `kept` chooses among."""
        return [*self.forward.operands, *self.forward.results]

    def saved_from(self, arrays: Sequence[Placeholder]) -> Sequence[Any]:
        """Returns what the operator saves of arrays of those `forms`."""
        task, count = self.forward, len(self.forward.operands)
        assert task.needed is not None
        return task.operator.save(task.needed, task.inputs_of(arrays[:count]), tuple(arrays[count:]), task.settings)

    def __repr__(self) -> str:
        return self.forward.operator.name


class Gradients(Task):
    """A backward pass. It takes the kept arrays, and the gradients of those results that are `used`.

    Attributes:
        sources: For each perturbed operand, the position of its gradient among the operands and then the results. A
            residual's gradient is that of the result, and costs no copy.
    """

    def __init__(self, pullback: Pullback, used: Sequence[bool]) -> None:
        self._pullback, self._used, forward = pullback, tuple(used), pullback.forward
        self.operator, self.numerics = forward.operator, forward.numerics
        kept = [pullback.forms[position] for position in pullback.kept]
        self.operands = [*kept, *itertools.compress(forward.results, used)]
        self.sources: list[int] = []
        self._finish(forward, self._used)

    def _run(self, arrays: Sequence[Placeholder]) -> Sequence[Placeholder]:
        found = self._vjp(dict(zip(self._pullback.kept, arrays, strict=False)), arrays[len(self._pullback.kept) :])
        if not self.sources:
            distinct = list(dict.fromkeys([*arrays, *found]))
            self.sources = [distinct.index(x) for x in found]
        return [found[self.sources.index(source)] for source in sorted(set(self.sources)) if source >= len(arrays)]

    def _vjp(self, kept: Mapping[int, Placeholder], given: Sequence[Placeholder]) -> list[Placeholder]:
        pullback, operator, forward = self._pullback, self.operator, self._pullback.forward
        known = [kept.get(position) or _in_place_of(form, given) for position, form in enumerate(pullback.forms)]
        inputs, slots = forward.inputs_of(known), [forward.owners[position] for position in pullback.perturbed]
        if operator.shares_first_gradient and slots[:2] == [0, 1] and inputs[0].dtype is inputs[1].dtype:
            slots[1] = 0
        wanted = [
            Allocation(x.shape, x.dtype, operator.gradient_order(x.strides)) if slot in slots else None
            for slot, x in enumerate(inputs)
        ]
        numbers = tuple(None if isinstance(x, Placeholder | Quantized) else x for x in inputs)
        gradients = [given[sum(self._used[:i])] if is_used else None for i, is_used in enumerate(self._used)]
        saved = pullback.saved_from(known)
        found = operator.vjp(Backward(wanted, gradients, saved, numbers, forward.settings, PLACEHOLDERS))
        pairs = ((found[slot], inputs[slot].dtype) for slot in slots)
        return [x if x.dtype is dtype else dense_copy(PLACEHOLDERS, x, dtype) for x, dtype in pairs]

    def __repr__(self) -> str:
        return f"{self.operator.name}_backward"


def _form_of(x: Any, name: str) -> Allocation:
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ArgumentError(f"{name} has the symbolic shape {x.shape}, and a launch is planned for fixed sizes")
    return Allocation(tuple(map(int, x.shape)), as_dtype(x.dtype, f"the dtype of {name}"))


def _in_place_of(form: Allocation, gradients: Sequence[Placeholder]) -> Placeholder:
    """Stands for an array that was not kept. It lies in memory as a gradient of its shape does, if there is one."""
    order = next((x.stored_order() for x in gradients if x.shape == form.shape), None)
    x: Placeholder = form._replace(order=order).make(PLACEHOLDERS, gradients[0])
    return x


def _obstacle(task: Forward, inputs: Inputs, position: int) -> str | None:
    """Returns what stands in the way of the gradient of the operand at that position."""
    operator, operand = task.operator, task.operands[position]
    if (obstacle := operator.obstacle(inputs, task.settings)) is not None:
        return obstacle
    if operator.function is not None and not operator.differentiates_functions:
        return "a call with an epilogue"
    if isinstance(inputs[task.owners[position]], Quantized):
        return "a Quantized"
    if operand.dtype not in REAL_DTYPES:
        return f"an array of {operand.dtype}"
    if isinstance(task.result_tree.unflatten(_dry_arrays(task.results)), Quantized):
        return "a quantized result"
    return next((f"a result of {x.dtype}" for x in task.results if x.dtype.is_float and x.dtype.bits == 8), None)


def _dry_arrays(forms: Sequence[Allocation]) -> list[Placeholder]:
    recording = Recording(is_dry=True)
    return [recording.array(x.shape, x.dtype, readonly=True) for x in forms]
