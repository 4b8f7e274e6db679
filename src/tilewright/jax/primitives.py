"""The two primitives, and their rules.

`tilewright` runs a task. Its derivative is `tilewright_linearized`, a linear map that is never evaluated: reverse mode
transposes it into the task of the backward pass.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilewright.arrays.frameworks.jax import jax_dtype
from tilewright.base.bounded import Choices
from tilewright.base.errors import GradientError
from tilewright.jax import lowering
from tilewright.jax.folding import folded
from tilewright.jax.tasks import Gradients, Pullback, Task
from tilewright.runtime import simulation
from tilewright.runtime.call import Allocation

_task_p, _linearized_p = Primitive("tilewright"), Primitive("tilewright_linearized")
_task_p.multiple_results = _linearized_p.multiple_results = True

_compiled: Choices[Any, Callable[..., Any]] = Choices(1024)


def staged(task: Task, arrays: Sequence[Any]) -> list[Any]:
    """Returns the results of a task, under whatever transformations are tracing the arrays."""
    return list(_task_p.bind(*arrays, task=task))


def _types_like(first: Any, forms: Sequence[Allocation]) -> list[Any]:
    """Returns the types of arrays that are whole on each device, and that vary over the same axes as `first`."""
    whole = first.sharding.update(spec=jax.P())
    return [first.update(shape=x.shape, dtype=jax_dtype(x.dtype), weak_type=False, sharding=whole) for x in forms]


def _compiled_once(function: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
    """Returns `function` with its first arguments fixed, under one `jit` that later calls outside any `jit` reuse."""
    if (compiled := _compiled.get(key := (function, constants, simulation.active.get()))) is None:
        compiled = _compiled[key] = jax.jit(lambda arrays: function(*constants, arrays), inline=True)
    return compiled


def _run(*arrays: Any, task: Task) -> Any:
    """Outside `jit`, as under a bare `grad`, a task is a program of its own."""
    with jax.disable_jit(False):
        return _compiled_once(staged, task)(arrays)


def _looped(task: Task, mapped: Sequence[int], arrays: Sequence[Any]) -> Any:
    members = {position: arrays[position] for position in mapped}
    return jax.lax.map(lambda member: staged(task, [member.get(i, x) for i, x in enumerate(arrays)]), members)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, task: Task) -> tuple[Sequence[Any], Sequence[int]]:
    """Makes one call for the whole batch if the operator has an axis for it, and otherwise one for each member."""
    arrays = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    mapped = tuple(position for position, axis in enumerate(axes) if axis is not None)
    size = len(arrays[mapped[0]])
    if (whole := folded(task, arrays, mapped, size)) is not None:
        results = [x.reshape(size, *form.shape) for x, form in zip(staged(*whole), task.results, strict=True)]
    else:
        results = _compiled_once(_looped, task, mapped)(arrays)
    return results, [0] * len(results)


def _linearize(primals: Sequence[Any], tangents: Sequence[Any], *, task: Task) -> tuple[Sequence[Any], Sequence[Any]]:
    """A refusal waits until a gradient arrives, since `stop_gradient` may yet follow the call."""
    perturbed = [position for position, x in enumerate(tangents) if type(x) is not ad.Zero]
    floats = tuple(x.dtype.is_float for x in task.results)
    if not any(floats):
        results = staged(task, primals)
        return results, list(map(_no_tangent, results))
    pullback: Pullback | str
    try:
        pullback = Pullback(task, perturbed)
    except GradientError as error:
        pullback = str(error).replace("call it under torch.no_grad()", "use jax.lax.stop_gradient")
        results, kept = staged(task, primals), []
    else:
        outputs = staged(pullback.forward, primals)
        results, kept = outputs[: len(floats)], [(*primals, *outputs)[position] for position in pullback.kept]
    arguments, forms = [*kept, *(tangents[i] for i in perturbed)], tuple(itertools.compress(task.results, floats))
    found = iter(_linearized_p.bind(*arguments, pullback=pullback, forms=forms, floats=floats))
    return results, [next(found) if is_float else _no_tangent(x) for x, is_float in zip(results, floats, strict=True)]


def _no_tangent(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, pullback: Pullback | str, floats: Sequence[bool], **_: Any
) -> Sequence[Any]:
    """`floats` says which results have a cotangent. The arguments are the kept arrays and then the tangents."""
    if not (given := [x for x in cotangents if type(x) is not ad.Zero]):
        return [None] * len(arguments)
    if isinstance(pullback, str):
        raise GradientError(pullback)
    remaining, count = iter(cotangents), len(pullback.kept)
    used = [is_float and type(next(remaining)) is not ad.Zero for is_float in floats]
    task, arrays = Gradients(pullback, used), [*arguments[:count], *given]
    arrays += staged(task, arrays) if task.results else []
    pairs = zip(task.sources, arguments[count:], strict=True)
    return [None] * count + [arrays[source] if ad.is_undefined_primal(x) else None for source, x in pairs]


def _refuse_forward_mode(*_: Any, pullback: Pullback | str, **__: Any) -> NoReturn:
    raise GradientError(
        pullback if isinstance(pullback, str) else f"{pullback} has gradients in reverse mode only, so use grad or vjp"
    )


_task_p.def_impl(_run)
_task_p.def_abstract_eval(lambda first, *_, task: _types_like(first, task.results))
ad.primitive_jvps[_task_p] = _linearize
batching.primitive_batchers[_task_p] = _batch
for _platform in lowering.PLATFORMS:  # The rule looks at what made its operands, so JAX must not reuse its result.
    mlir.register_lowering(_task_p, functools.partial(lowering.lower, _platform), _platform, cacheable=False)

_linearized_p.def_impl(_refuse_forward_mode)
_linearized_p.def_abstract_eval(lambda first, *_, forms, **__: _types_like(first, forms))
ad.primitive_transposes[_linearized_p] = _transpose
ad.primitive_jvps[_linearized_p] = batching.primitive_batchers[_linearized_p] = _refuse_forward_mode
mlir.register_lowering(_linearized_p, _refuse_forward_mode)
