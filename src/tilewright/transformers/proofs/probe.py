"""Finds out what a module computes by running a copy of it on the host, on a few random numbers.

The parts that are known already are stubs in the copy, which record their inputs and return random results. The code
between them may only move, add and multiply tensors. It is then a polynomial in those results, and a formula that
agrees with it at one random point agrees everywhere. No weight is read, so the model may be sharded or on any device.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tilewright.arrays.frameworks.pytorch_private import (
    BUFFERS,
    CHILDREN,
    COMPILED_CALL,
    HOOKS,
    PARAMETERS,
    without_autocast,
)
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.modules import Module, captured_output, hooks_of, original_class, settings_of

Block = Callable[..., Any]  # It takes the module and its arguments, and may leave a call by returning NotImplemented.
Stubber = Callable[[str, Module], Callable[..., Any] | None]

_TOLERANCE = 1e-5
_DESCRIBING = {"__get__", "dim", "size", "numel", "__len__", "is_floating_point", "stride", "is_contiguous"}
_POLYNOMIAL = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "expand"),
    *("__getitem__", "split", "chunk", "unbind", "narrow", "cat", "concat", "stack", "contiguous", "clone"),
    *("to", "type", "type_as", "float", "neg", "add", "add_", "sub", "mul", "mul_"),
    *("__neg__", "__add__", "__radd__", "__iadd__", "__sub__", "__mul__", "__rmul__", "__imul__"),
}
_CASTING = {"to", "type", "type_as", "float"}
_ACTIVATING = {F.gelu, F.relu, F.silu}

_may_draw = functools.cache(re.compile("rand|bernoulli|dropout|normal|uniform|nomial|gumbel|rrelu|exponential").search)


class Unproved(Exception):
    """A module is not known to be some kind of block. The message is the reason that the report gives."""


class Crashed(Unproved):
    """The module did not take the probe's arguments."""


class _Undrawing(TorchFunctionMode):  # type: ignore[misc]
    """Puts back the random numbers that a module draws. Other threads share the generator, so no more is rewound."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(getattr(function, "__name__", "")) or (kwargs or {}).get("generator") is not None:
            return function(*args, **kwargs or {})
        with torch.random.fork_rng(devices=[]):
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Gives a proof the same conditions wherever it runs, and turns any error of the module's into `Crashed`."""
    with torch.no_grad(), without_autocast(), torch.device("cpu"), _Undrawing():
        try:
            yield
        except Unproved:
            raise
        except Exception as error:
            raise Crashed(f"a small probe raises {type(error).__name__}: {str(error).partition(chr(10))[0]}") from error


def copy_of(module: Module, stubber: Stubber = lambda *_: None, path: str = "") -> Module:
    """Returns a copy of the module tree, with attributes of its own and no hooks. It shares the tensors and configs.

    `stubber(path, descendant)` gives the forward function of a descendant, or None to have it copied in the same way.
    """
    twin: Module = object.__new__(original_class(module))
    attributes, given = vars(twin), vars(module)
    attributes |= vars(torch.nn.Module()) | {k: x for k, x in given.items() if torch.is_tensor(x)} | settings_of(module)
    attributes |= {name: dict(given[name]) for name in (PARAMETERS, BUFFERS)} | {name: {} for name in HOOKS}
    for name in ("forward", COMPILED_CALL):
        attributes.pop(name, None)
    if "gradient_checkpointing" in attributes:
        twin.gradient_checkpointing = False
    for name, child in given[CHILDREN].items():
        if child is not None:
            where = f"{path}.{name}" if path else name
            if (forward := stubber(where, child)) is None:
                require_plain(child, where)
            child = copy_of(child, stubber if forward is None else lambda *_: _never, where)
            if forward is not None:
                vars(child)["forward"] = forward
        attributes[CHILDREN][name] = child
    return twin


def _never(*_: Any, **__: Any) -> Any:
    raise Unproved("it calls a module from inside one of its parts")


def require_plain(module: Module, path: str) -> None:
    """Refuses a module that a fusion could not skip."""
    if "forward" in vars(module):
        raise Unproved(f"{path} has a forward of its own")
    if not all(map(captured_output, hooks_of(module))):
        raise Unproved(f"{path} has a hook")


def agree(found: Any, expected: Tensor) -> bool:
    """Says whether `found` has the expected elements in the same order, whatever its leading axes."""
    if type(found) is not torch.Tensor or found.shape[-1:] != expected.shape[-1:] or found.numel() != expected.numel():
        return False
    return bool(torch.allclose(found.reshape(expected.shape).to(expected.dtype), expected, _TOLERANCE, _TOLERANCE))


class Call(NamedTuple):
    """A call of a stub. `part` describes what it stands for."""

    kind: str
    part: Any
    input: Tensor
    output: Tensor


class Probe(TorchFunctionMode):  # type: ignore[misc]
    """Runs a copy of a module, and keeps the calls of its stubs until a formula has taken each.

    `F.dropout` is a stub of the kind "dropout", whose part is the probability. The functional forms of the usual
    activations are stubs of the kind "activation", whose part is `activation_of(function)`.

    Attributes:
        asked_dtype: Whether the code between the stubs has read a tensor's dtype, and so may branch on it.
        pretended_dtype: If this is set, every float tensor claims to have it, and casts do nothing.
    """

    def __init__(self, activation_of: Callable[[Callable[..., Any]], Any]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.held: dict[int, str] = {}  # This has the path of each of the copy's own tensors, by its id.
        self.asked_dtype, self.pretended_dtype = False, None
        self._activation_of, self._is_watching = activation_of, False
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def stub(self, kind: str, part: Any, width: int | None = None) -> Callable[..., Tensor]:
        """Returns a function of one tensor, whose result is like that tensor or has `width` columns."""

        def forward(*args: Any, **keywords: Any) -> Tensor:
            if len(given := (*args, *keywords.values())) != 1:
                raise Unproved(f"it passes {len(given)} arguments to a part that is known to take one")
            with self.unwatched():
                x, output = given[0], self.random(*given[0].shape[:-1], width or given[0].shape[-1])
                self.calls.append(Call(kind, part, x.clone(), output))
                return output.clone()

        return forward

    def disarm(self, twin: Module) -> Module:
        """Replaces the tensors of a copy with random ones, which the code between the stubs may not read."""
        for prefix, module in twin.named_modules():
            attributes = vars(module)
            for table in (attributes, attributes[PARAMETERS], attributes[BUFFERS]):
                for name, x in table.items():
                    if torch.is_tensor(x):
                        is_small = x.dim() < 2
                        table[name] = self.random(*x.shape) if is_small else self.random().expand(x.shape)
                        self.held[id(table[name])] = f"{prefix}.{name}" if prefix else name
        return twin

    def run(self, twin: Module, x: Tensor, **keywords: Any) -> Any:
        """Returns what the copy gives for `x`, and refuses one that changes its input or itself."""
        before, given, self.calls = [dict(vars(module)) for module in twin.modules()], x.clone(), []
        settings = [settings_of(module) for module in twin.modules()]
        self._is_watching = True
        try:
            with self:
                result = twin.forward(given, **keywords)
        finally:
            self._is_watching = False
        if not torch.equal(given, x):
            raise Unproved("it writes to its input")
        for module, attributes, copies in zip(twin.modules(), before, settings, strict=True):
            is_same = vars(module).keys() == attributes.keys() and all(
                attributes[k] is x for k, x in vars(module).items()
            )
            if not is_same or settings_of(module) != copies:
                raise Unproved("it changes its own attributes as it runs")
        return result

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Lets a stub compute as it likes."""
        was, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = was

    def find(self, kind: str, x: Tensor) -> list[Call]:
        """Returns the calls of a kind that had `x` as their input."""
        return [call for call in self.calls if call.kind == kind and agree(call.input, x)]

    def take(self, kind: str, x: Tensor) -> tuple[Any, Tensor]:
        """Accounts for the first such call, and returns its part and its output. Without one, returns None and `x`."""
        for call in self.find(kind, x):
            self.account_for(call)
            return call.part, call.output.reshape(*x.shape[:-1], -1)
        return None, x

    def account_for(self, *taken: Call) -> None:
        self.calls = [call for call in self.calls if not any(call is x for x in taken)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if (
            self._is_watching
            and getattr(function, "__self__", None) is torch.Tensor.dtype
            and args[0].is_floating_point()
        ):
            self.asked_dtype = True
            return self.pretended_dtype or args[0].dtype
        if self._is_watching and self.pretended_dtype and name in _CASTING and args[0].is_floating_point():
            return args[0]
        if not self._is_watching or name in _DESCRIBING:
            return function(*args, **kwargs)
        if function is F.dropout:
            return self._dropout(*args, **kwargs)
        if function in _ACTIVATING:
            with self.unwatched():
                part = self._activation_of(functools.partial(function, **kwargs))
            return self.stub("activation", part)(*args)
        for x in (*args, *kwargs.values()):
            for each in x if isinstance(x, list | tuple) else (x,):
                if id(each) in self.held:
                    raise Unproved(f"it uses {self.held[id(each)]} in a way that no fused block does")
        if name not in _POLYNOMIAL:
            raise Unproved(f"it calls {name.strip('_')}, which no fused block does")
        return function(*args, **kwargs)

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self.stub("dropout", float(p))(input) if p and training else input
