"""Lays a proved layer out as chains of fused stages, between the few steps that PyTorch or the model must run.

The values have names. "x" is the residual stream, "y" a branch's result, and "q", "k" and "v" are the heads.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.ops.attention.base import AttentionSettings
from tilewright.torch.blocks import decoding, float8, stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.attend import Attend
from tilewright.torch.blocks.cached import AttendCached
from tilewright.torch.blocks.chain import Chain, Link, Names, Replayed
from tilewright.torch.blocks.heads import Heads, Rotary
from tilewright.torch.blocks.rows import MoveRows
from tilewright.torch.blocks.tape import Stage, Tensors, run
from tilewright.transformers.proofs.leaves import Getter, LinearAt, NormAt
from tilewright.transformers.proofs.structure import AttentionAt, Branch, MlpAt, ModuleAt

# A call gives these tensors beside the layer's parameters.
TABLES, MASKS, ROWS = ("cos", "sin"), ("mask", "boundaries"), ("indices", "inverse")
CACHE = "keys", "values", "positions"
_GIVEN = *TABLES, *MASKS, *ROWS, *CACHE
_NOTHING = "nothing"  # No step gives a value of this name, so a stage that takes it gets None.


class Form(NamedTuple):
    """What decides the steps of a call.

    Attributes:
        in_float8: The first linear layer of each stage that runs in FP8.
        drops_padding: Whether the call has `ROWS`.
        attends: Whether attention is a fused stage, with `MASKS`.
        returns_heads: Whether "k" and "v" are results too, for a cache that is still empty.
        decodes: Whether it is a decoding step, with a `CACHE` of our own.
    """

    branches: tuple[Branch, ...]
    in_float8: frozenset[LinearAt]
    drops_padding: bool
    attends: bool
    returns_heads: bool
    decodes: bool = False


class Settings(NamedTuple):
    """What the stages of a call depend on beside its tensors.

    Attributes:
        shape: The input's leading axes.
        batch: How many rows of a batch attention sees.
        dtypes: The dtype of each norm's result that is stored, as pairs.
    """

    shape: tuple[int, ...]
    batch: int
    attention: AttentionSettings | None
    dtypes: tuple[tuple[NormAt, Any], ...]


class Fused(NamedTuple):
    """One stage. It is made from the tensors that `held` names, and from masks for the adapters of `linears`."""

    make: Callable[[Getter, Settings], Stage]
    inputs: Names
    outputs: Names
    held: Names = ()
    linears: Sequence[LinearAt] = ()


class Unfused(NamedTuple):
    """A step that autograd follows: attention, a child module, or dropout with this probability.

    In a decoding step the child is a mixture of experts, whose second input is any residual.
    """

    what: AttentionAt | ModuleAt | float
    inputs: Names
    outputs: Names


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive stages, as one chain. Layers that are alike share it, and so their recorded passes.

    Attributes:
        held: The paths of the parameters.
        given: The names of the call's own tensors, which follow the chain's inputs.
        masks: The name, the width and the probability of each adapter's dropout. These come last.
    """

    steps: Sequence[Fused]
    inputs: Names
    outputs: Names
    held: Names
    given: Names
    masks: Sequence[tuple[str, int, float]]

    def run(
        self, settings: Settings, dtype: Any, tensors: dict[str, Any], inputs: Tensors, masks: Tensors = ()
    ) -> tuple[Any, ...]:
        """Returns the `outputs`, with matmuls in `dtype`. `tensors` has those that are `held` or `given`."""
        stage = Replayed((self, settings), functools.partial(self._build, settings), [tensors[x] for x in self.held])
        return run(stage, dtype, *inputs, *[tensors[x] for x in self.given], *masks)

    def _build(self, settings: Settings, held: Tensors, inputs: Tensors) -> Stage:
        names = *self.inputs, *self.given, *(name for name, _, _ in self.masks)
        get = (dict(zip(self.held, held, strict=True)) | dict(zip(names, inputs, strict=False))).get
        return Chain([Link(x.make(get, settings), x.inputs, x.outputs) for x in self.steps], names, self.outputs)


@functools.lru_cache(256)
def segments_of(form: Form) -> list[Segment | Unfused]:
    """Returns the steps from "x" to "x"."""
    found: list[Segment | Unfused] = []
    live = {"x", "k", "v"} if form.returns_heads else {"x"}
    for kind, group in itertools.groupby(reversed(list(_steps(form))), type):
        steps: list[Any] = list(group)
        made, needed, before = {name for x in steps for name in x.outputs}, set[str](), live
        for step in steps:
            needed, live = _live_before(step, needed), _live_before(step, live)
        if kind is Unfused:
            found += steps
            continue
        steps.reverse()
        given = tuple(name for name in _GIVEN if any(name in x.held for x in steps))
        masks = [(x.mask, y.inputs, x.dropout) for step in steps for y in step.linears for x in y.adapters if x.dropout]
        found.append(
            Segment(steps, tuple(sorted(needed)), tuple(sorted(made & before)), _parameters(steps), given, masks)
        )
    return found[::-1]


def _live_before(step: Fused | Unfused, live: set[str]) -> set[str]:
    """Takes the values that are still read after a step."""
    return (live - set(step.outputs)) | (set(step.inputs) - {_NOTHING})


def _steps(form: Form) -> Iterator[Fused | Unfused]:
    yield Fused(lambda _, settings: stages.Reshape(settings.shape, (-1,)), ("x",), ("x",))
    if form.drops_padding:
        yield Fused(lambda get, _: MoveRows(*map(get, ROWS)), ("x",), ("x",), ROWS)
    for branch in form.branches:
        yield from _branch(form, branch)
    result = ("x",) if form.branches[-1].adds_input else ("y",)
    if form.drops_padding:
        yield Fused(lambda get, _: MoveRows(*map(get, ROWS[::-1])), result, result, ROWS)
    yield Fused(lambda _, settings: stages.Reshape((-1,), settings.shape), result, ("x",))


def _branch(form: Form, branch: Branch) -> Iterator[Fused | Unfused]:
    body = branch.body
    # The last matmul's epilogue adds the residual, unless something comes between.
    is_called = isinstance(body, ModuleAt) and not form.decodes
    is_added = branch.adds_input and not (branch.after or branch.dropout or is_called)
    if isinstance(body, AttentionAt):
        yield from _attention(form, branch.before, body, is_added)
    elif isinstance(body, MlpAt):
        yield _mlp(form, branch.before, body, is_added)
    else:
        if branch.before:
            yield _norm(branch.before, "x", ("y", "x"))
        given = "y" if branch.before else "x"
        yield Unfused(body, (given, "x"), ("x",)) if is_added else Unfused(body, (given,), ("y",))
    if branch.after:
        yield _norm(branch.after, "y", ("y", "_"))
    if branch.dropout:
        yield Unfused(branch.dropout, ("y",), ("y",))
    if branch.adds_input and not is_added:
        yield Fused(lambda *_: stages.Add(), ("x", "y"), ("x",))
    if branch.last:
        yield _norm(branch.last, "x", ("x", "_"))


def _norm(norm: NormAt, name: str, outputs: Names) -> Fused:
    def make(get: Getter, settings: Settings) -> Stage:
        return stages.Normalize(norm.read(get), dict(settings.dtypes)[norm])

    return Fused(make, (name,), outputs, norm.paths)


def _attention(form: Form, norm: NormAt | None, body: AttentionAt, is_added: bool) -> Iterator[Fused | Unfused]:
    def heads(get: Getter) -> Heads:
        q_norm, k_norm = (x and x.read(get) for x in (body.q_norm, body.k_norm))
        rotary = Rotary(get("cos"), get("sin"), body.rotated) if body.rotated else None
        return Heads(*body.heads, q_norm, k_norm, rotary)

    def qkv(get: Getter, settings: Settings) -> Stage:
        entry = _entry(form, get, norm, body.inputs)
        return stages.Output(entry) if form.decodes else stages.Qkv(entry, heads(get), settings.batch)

    def attend_cached(get: Getter, _: Settings) -> Any:
        return AttendCached(heads(get), *body.scale_and_cap, get(body.sinks or ""), *map(get, CACHE))

    def attend(get: Getter, settings: Settings) -> Stage:
        assert settings.attention is not None
        mask, boundaries = map(get, MASKS)
        others = mask, get(body.sinks or ""), boundaries, boundaries, None, None
        return Attend(settings.attention, others, bool(body.rotated or body.q_norm))

    def output(get: Getter, _: Settings) -> Stage:
        return stages.Output(_entry(form, get, None, [body.output]))

    held = *_paths(norm, body.q_norm, body.k_norm, *body.inputs), *(TABLES if body.rotated else ())
    sinks, split = tuple(filter(None, [body.sinks])), ("q", "k", "v")
    if form.decodes:
        yield Fused(qkv, ("x", _NOTHING), ("y",), held, body.inputs)
        yield Fused(attend_cached, ("y",), ("y",), (*CACHE, *sinks))
    else:
        yield Fused(qkv, ("x",), (*split, "x"), held, body.inputs)
        yield Fused(attend, split, ("y",), (*MASKS, *sinks)) if form.attends else Unfused(body, split, ("y",))
    inputs, outputs = (("y", "x"), ("x",)) if is_added else (("y", _NOTHING), ("y",))
    yield Fused(output, inputs, outputs, body.output.paths, [body.output])


def _mlp(form: Form, norm: NormAt | None, body: MlpAt, is_added: bool) -> Fused:
    def make(get: Getter, _: Settings) -> Stage:
        kind, activation = _kind(form, body.inputs), activation_of(body.activation, body.is_gated)
        entry, down = _entry(form, get, norm, body.inputs), kind.Projection([body.output.read(get)])
        return kind.Mlp(entry, activation, down, is_added)  # type: ignore[no-any-return]

    linears = *body.inputs, body.output
    return Fused(make, ("x",), ("x", "_") if is_added else ("y", "x"), _paths(norm, *linears), linears)


def _entry(form: Form, get: Getter, norm: NormAt | None, linears: Sequence[LinearAt]) -> Any:
    kind = _kind(form, linears)
    return kind.Entry(norm and norm.read(get), kind.Projection([linear.read(get) for linear in linears]))


def _kind(form: Form, linears: Sequence[LinearAt]) -> Any:
    return decoding if form.decodes else float8 if linears[0] in form.in_float8 else stages


def _paths(*parts: NormAt | LinearAt | None) -> Names:
    return tuple(path for part in parts if part for path in part.paths)


def parameter_paths(branches: tuple[Branch, ...]) -> Names:
    """Returns the path of each tensor that a layer's stages read from its modules."""
    return _parameters([x for x in _steps(Form(branches, frozenset(), False, True, False)) if type(x) is Fused])


def _parameters(steps: Sequence[Fused]) -> Names:
    return tuple(dict.fromkeys(name for step in steps for name in step.held if name not in _GIVEN))
