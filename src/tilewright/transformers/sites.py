"""Puts a fused block in the place of a module's `forward`, for one instance alone.

The instance gets a subclass of its own class, under the same name. So copies, pickles, replicas, hooks, checkpointing
and the signature of `forward` all work as they did.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.torch.selecting import ORIGINAL
from tilewright.transformers.deferred.masks import for_model
from tilewright.transformers.modules import SITE, Module, original_class
from tilewright.transformers.proofs.guard import Guard
from tilewright.transformers.proofs.probe import Block, Unproved

_MOST_KNOWN = 8
_MOST_PROOFS, _CALLS_FOR_A_PROOF = 16, 256  # A proof takes as long as very many calls save.


class Site:
    """Keeps a module's block, and proves it again whenever the module is in a state that it has not lately had.

    A module that keeps changing runs out of proofs, and then mostly runs its own code.

    Attributes:
        reason: Why the last proof failed.
    """

    def __init__(self, recognize: Callable[[Module], Any]) -> None:
        self._recognize, self.reason, self._proofs = recognize, "", float(_MOST_PROOFS)
        self._known: list[tuple[Guard, Block | None, str]] = []  # The latest comes first.
        self._choices = WeakIdKeyDictionary()  # This has the block, or None, that served each living input.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._recognize,)

    def block(self, module: Module) -> Block | None:
        self._proofs, known = min(self._proofs + 1 / _CALLS_FOR_A_PROOF, _MOST_PROOFS), self._known
        for i, (guard, block, reason) in enumerate(known):
            if guard.holds(module):
                if i:
                    self._known, self.reason = [known[i], *known[:i], *known[i + 1 :]], reason
                return block
        if self._proofs < 1:
            self.reason = "it keeps changing"
            return None
        self._proofs, guard, block = self._proofs - 1, Guard(module), None
        try:
            block = self._recognize(module)
        except Unproved as reason:
            self.reason = str(reason)
        self._known = [(guard, block, self.reason), *known[: _MOST_KNOWN - 1]]
        return block

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        x = args[0] if args else next(iter(keywords.values()), None)
        may_repeat = type(x) is torch.Tensor and torch.is_grad_enabled()
        if may_repeat and private.backward_pass_id() >= 0 and x in self._choices:
            block = self._choices[x]  # A checkpoint must save again just what it saved before.
        else:
            block = self.block(module) if is_plain_eager() else None
        result = NotImplemented if block is None else block(module, *args, **keywords)
        if may_repeat:
            self._choices[x] = None if result is NotImplemented else block
        return result


def install(module: Module, site: Block) -> None:
    """Has `site` see the module's calls first."""
    module.__dict__[SITE] = site
    if not hasattr(type(module), ORIGINAL):
        module.__class__ = _subclass(module.__class__)


def uninstall(module: Module) -> None:
    """Reverses `install`. Where another library has subclassed ours since, the class stays, and does nothing."""
    module.__dict__.pop(SITE, None)
    if ORIGINAL in vars(type(module)):
        module.__class__ = original_class(module)


def subclass_of(kind: type, members: dict[str, Any]) -> type:
    """Returns a subclass that is called what `kind` is, since transformers knows classes by their names."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, (kind,), names | members)


@functools.cache
def _subclass(kind: Any) -> type:
    @functools.wraps(kind.forward)
    def forward(self: Module, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            site = vars(self).get(SITE)
            if site is not None and (result := site(self, *args, **keywords)) is not NotImplemented:
                return result
        return kind.forward(self, *map(for_model, args), **{name: for_model(x) for name, x in keywords.items()})

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not made:
            return kind.__reduce_ex__(self, protocol)
        return _new, (kind,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, ORIGINAL: kind}
    made = subclass_of(kind, members | (_generating(kind) if issubclass(kind, GenerationMixin) else {}))
    return made


def _generating(kind: Any) -> dict[str, Any]:
    """Returns the methods through which a model's `Generation` sees each loop of `generate`, and each move."""

    def generation_of(model: Module) -> Any:
        return getattr(vars(model).get(SITE), "generation", None)

    def wrapped(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(kind, name))
        def loop(self: Module, *args: Any, **keywords: Any) -> Any:
            generation = None if torch.compiler.is_compiling() else generation_of(self)
            result = NotImplemented if generation is None else generation(self, name, *args, **keywords)
            return getattr(kind, name)(self, *args, **keywords) if result is NotImplemented else result

        return loop

    def move(self: Module, *args: Any, **keywords: Any) -> Any:
        if (generation := generation_of(self)) is not None:
            generation.pool.clear()
        return getattr(kind, private.APPLY)(self, *args, **keywords)

    loops = {name: wrapped(name) for name in GENERATION_MODES_MAPPING.values() if hasattr(kind, name)}
    return loops | {private.APPLY: move}


def _new(kind: type) -> Module:
    return object.__new__(_subclass(kind))


def is_plain_eager() -> bool:
    """Tracers, transforms and global hooks must see the model's own operators and modules."""
    if private.dispatch_modes() or private.in_functorch() or private.is_jit_tracing():
        return False
    return not private.has_global_hooks() and private.forward_ad_level() < 0
