"""Decides whether a served call's results are PyTorch's, but for rounding."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright.torch.takeover.originals import Original

_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-16, torch.float64: 2**-40}


def first_difference(original: Original, returned: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """How `returned` differs from what PyTorch makes of the arguments, which it may write to. None if it does not."""

    def evaluate(change: Callable[[Any], Any]) -> tuple[Any, ...]:
        changed = {name: _each_tensor(change, x) for name, x in kwargs.items()}
        return _as_tuple(original.hand_back(None, tuple(_each_tensor(change, list(args))), changed))

    given = [x for x in (*args[:1], *kwargs.values()) if isinstance(x, torch.Tensor)]
    spare = {id(x): x.clone() for x in given if original.writes}
    try:
        expected = evaluate(lambda x: spare.get(id(x), x))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"PyTorch refuses the call ({error})"
    for number, (ours, theirs) in enumerate(zip(_as_tuple(returned), expected, strict=True)):
        name = f"result {number}" if len(expected) > 1 else "the result"
        if (mine := _layout(ours, original.writes)) != (wanted := _layout(theirs, original.writes)):
            return f"{name} is {mine}, not {wanted}"
        if ours is None or not (wrong := _beyond_rounding(ours, theirs)).any():
            continue
        if ours.is_floating_point():
            wrong &= _beyond_conditioning(ours, evaluate, number)
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} are off, "
                f"and at {index} it has {ours[index].item()}, not {theirs[index].item()}"
            )
    return None


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _each_tensor(change: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list):
        return [_each_tensor(change, item) for item in x]
    return change(x) if isinstance(x, torch.Tensor) else x


def _layout(x: Any, is_given: bool) -> str:
    if x is None:
        return "None"
    return f"{x.dtype} of shape {tuple(x.shape)}" + ("" if is_given else f" and strides {x.stride()}")


def _beyond_rounding(ours: Any, theirs: Any, slack: Any = 0) -> Any:
    """An element may be off by a few roundings of itself, or of a typical one."""
    if not ours.is_floating_point():
        return ours != theirs
    tolerance, floor = _TOLERANCES[ours.dtype], torch.finfo(ours.dtype).tiny
    ours, theirs = ours.double(), theirs.double()
    size = theirs.abs().nan_to_num(0, 0)
    close = (ours - theirs).abs() <= tolerance * (size + size.median() + floor) + slack
    return ~(close | (ours == theirs) | (ours.isnan() & theirs.isnan()))


def _beyond_conditioning(ours: Any, evaluate: Callable[..., tuple[Any, ...]], number: int) -> Any:
    """Where terms cancel, two right answers can be far apart. So see how far float64 moves when its inputs do."""
    generator = torch.Generator(ours.device).manual_seed(0)
    tolerance = _TOLERANCES[torch.float64 if ours.dtype is torch.float64 else torch.float32]

    def shaken(by: float) -> Any:
        def change(x: Any) -> Any:
            if not x.is_floating_point():
                return x.clone()
            return x.double() * (
                1 + by * torch.randn(x.shape, generator=generator, dtype=torch.float64, device=x.device)
            )

        return evaluate(change)[number].double()

    try:
        exact = shaken(0)
    except RuntimeError:  # the other arguments tie the call to its dtypes
        return True
    moved = torch.stack([(shaken(tolerance) - exact).abs() for _ in range(3)]).amax(0)
    return _beyond_rounding(ours, exact, moved.nan_to_num(0, 0))
