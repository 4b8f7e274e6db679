"""The options that describe a machine and an operation. The latter come from the families' registered templates."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from tilewright import driver
from tilewright.arrays.view import HOST, Device
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.machine import Machine, imagined, machine_of
from tilewright.catalog.metadata import capability
from tilewright.catalog.problems import TEMPLATES, Option, Problem, Template, dtype_named, flag_of, sizes
from tilewright.cli.user_kernels import function_named
from tilewright.driver import nvrtc
from tilewright.lang.threads import HOPPER
from tilewright.targets.cuda import OLDEST

Words = Mapping[str, str]  # It has the text of each option that was given, by name. A switch's text is empty.
Command = Callable[..., None]

DEFAULT_OPERATION = "gemm"
OPERATIONS = sorted(TEMPLATES, key=lambda name: (name != DEFAULT_OPERATION, name))

_ARCH = "A compute capability, as 8.0 or sm_90, or cpu. By default the GPU's, or else 9.0."
Arch = Annotated[str | None, typer.Option(metavar="X.Y", help=_ARCH)]


def template_of(operation: str) -> Template:
    """Refuses an unknown name."""
    if operation not in TEMPLATES:
        raise ArgumentError(f"there is no operation {operation!r}; the operations are {', '.join(OPERATIONS)}")
    return TEMPLATES[operation]


def arguments_for(operation: str, words: Words, machine: Machine, batch: tuple[int, ...] = ()) -> Arguments:
    """The arguments as the array functions would put them, for aligned arrays on `machine`."""
    device = "cpu" if machine.target.kind == "cpu" else "cuda"
    problem = Problem(_completed(operation, words), device, function_named, batch)
    return TEMPLATES[operation].build(problem).on_machine(machine)


def summary(operation: str, words: Words) -> str:
    """One line that says what the options and the operation's defaults describe."""
    words, options = _completed(operation, words), TEMPLATES[operation].options
    parts = [" to ".join(words.pop(name) for name in ("dtype", "out_dtype") if name in words)]
    parts.append(" x ".join(map(str, sizes(words.pop("shape"), "--shape"))))
    for name, text in words.items():
        parts.append(f"{name.replace('_', ' ')} {text}".strip() if options[name].labeled else text)
    return ", ".join(parts)


def _completed(operation: str, words: Words) -> dict[str, str]:
    """Adds the operation's defaults, and refuses an option that it has no use for."""
    options = template_of(operation).options
    for name in words:
        if name not in options:
            raise ArgumentError(f"{flag_of(name)} is not for {operation}")
    whole = {name: text for name, x in options.items() if (text := words.get(name, x.default)) is not None}
    whole |= {name: dtype_named(whole[name], flag_of(name)).name for name in ("dtype", "out_dtype") if name in whole}
    return whole | {"layout": whole["layout"].lower()}


def with_options(operations: Iterable[str] = OPERATIONS, skipped: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command the options of `operations`. It receives those that were given as its keyword `words`."""
    users: dict[str, dict[Option, list[str]]] = {}
    for operation in operations:
        for name, option in TEMPLATES[operation].options.items():
            if name not in skipped:
                users.setdefault(name, {}).setdefault(option, []).append(operation)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**keywords: Any) -> None:
            given = {name: keywords.pop(name) for name in users}
            words = {name: "" if x is True else x for name, x in given.items() if x not in (None, False)}
            command(**keywords, words=words)

        parameters = [x for x in signature(command).parameters.values() if x.name != "words"]
        parameters += [_parameter(name, meanings) for name, meanings in users.items()]
        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {x.name: x.annotation for x in parameters}
        return run

    return decorate


def _parameter(name: str, meanings: Mapping[Option, list[str]]) -> Parameter:
    """What Typer makes an option of. `meanings` has the operations that give it each meaning."""
    sentences = (
        f"{', '.join(operations)}: {x.help}{f'; by default {x.default}' if x.default else ''}."
        for x, operations in meanings.items()
    )
    metavar = next(iter(meanings)).metavar
    option = typer.Option(flag_of(name), metavar=metavar, help=" ".join(sentences))
    if metavar is None:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option])
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option])


def machine_for(arch: str | None) -> Machine:
    """The host for "cpu", or a GPU of that compute capability. By default the first GPU, or else a Hopper."""
    if arch is None:
        return machine_of(Device("cuda", 0)) if driver.device_count() else imagined(HOPPER)
    if arch.strip().lower() == "cpu":
        return machine_of(HOST)
    if (wanted := capability(arch, "--arch")) < OLDEST:
        raise ArgumentError(f"--arch is {arch}; the oldest supported is {_dotted(OLDEST)}")
    if wanted not in (known := [x for x in nvrtc.architectures() if x >= OLDEST]):
        raise ArgumentError(f"--arch is {arch}; NVRTC {nvrtc.version()} compiles for {', '.join(map(_dotted, known))}")
    return imagined(wanted)


def _dotted(cc: tuple[int, int]) -> str:
    return f"{cc[0]}.{cc[1]}"
