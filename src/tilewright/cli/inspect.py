"""`tilewright inspect`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from tilewright import driver
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.fusion import ACTIVATIONS
from tilewright.cli.our_kernels import LAYOUTS, Product, catalogue, compile_our_kernel
from tilewright.cli.output import fact_line, print_facts, print_table
from tilewright.cli.resources import resource_facts
from tilewright.cli.user_kernels import compile_user_kernel
from tilewright.driver import nvrtc
from tilewright.lang.threads import HOPPER
from tilewright.targets.cuda import OLDEST, Cuda, cuda_target

_KERNEL = "A name from the catalogue, FILE.py:KERNEL or MODULE:KERNEL. Leave it out to list the catalogue."
_ARGUMENTS = "Your kernel's arguments, such as 2.0 'float32[1024]' 'tensor_map(float16[512,512],(64,64))'."
_ARCH = "The compute capability, such as 8.0 or sm_90. By default the GPU's, or else 9.0."
_LAYOUT = f"Catalogue: one of {', '.join(LAYOUTS)}; t is a transposed operand. By default {Product().layout}."
_SHAPE = f"Catalogue: the product's sizes. By default {','.join(map(str, Product().shape))}."


def inspect(
    kernel: Annotated[str | None, Argument(help=_KERNEL, show_default=False)] = None,
    arguments: Annotated[list[str] | None, Argument(help=_ARGUMENTS)] = None,
    arch: Annotated[str | None, Option(metavar="X.Y", help=_ARCH)] = None,
    source: Annotated[bool, Option("--source", help="Print the generated CUDA C++.")] = False,
    ptx: Annotated[bool, Option("--ptx", help="Print the PTX.")] = False,
    dtype: Annotated[str | None, Option(help=f"Catalogue: the operands' dtype. By default {Product().dtype}.")] = None,
    shape: Annotated[str | None, Option(metavar="M,N,K", help=_SHAPE)] = None,
    layout: Annotated[str | None, Option(help=_LAYOUT)] = None,
    bias: Annotated[bool, Option("--bias", help="Catalogue: fuse a bias.")] = False,
    activation: Annotated[str | None, Option(help=f"Catalogue: fuse one of {', '.join(ACTIVATIONS)}.")] = None,
    block: Annotated[str | None, Option(metavar="X[,Y,Z]", help="Your kernel: the threads of a block.")] = None,
    cluster: Annotated[str | None, Option(metavar="X[,Y,Z]", help="Your kernel: the blocks of a cluster.")] = None,
) -> None:
    """Show a kernel's registers, spills, shared memory and occupancy. It needs no GPU."""
    target = _target(arch)
    for_ours = _given(dtype=dtype, shape=shape, layout=layout, bias=bias or None, activation=activation)
    for_theirs = _given(block=block, cluster=cluster)
    if kernel is None:
        _refuse(for_ours | for_theirs | _given(source=source or None, ptx=ptx or None), "needs a KERNEL")
        _list(target)
        return
    if ":" in kernel:
        _refuse(for_ours, "is for the catalogue's kernels; describe your kernel's arguments after its name")
        if block is None:
            raise ArgumentError("a kernel is compiled for its block size; give it, as in --block 256")
        shapes = _sizes(block, "--block"), (1,) if cluster is None else _sizes(cluster, "--cluster")
        compiled, case = compile_user_kernel(kernel, arguments or (), *shapes, target), ", ".join(arguments or ())
    else:
        _require_in_catalogue(kernel, target)
        _refuse(for_theirs, "is for your own kernels; the catalogue's have theirs built in")
        if arguments:
            raise ArgumentError(f"{kernel} takes no arguments; describe the product with --dtype, --shape and --layout")
        if shape is not None:
            for_ours["shape"] = _sizes(shape, "--shape")
        product = Product(**for_ours)
        compiled, case = compile_our_kernel(kernel, product, target), str(product)

    facts = [("Kernel", kernel), ("Arguments", case or "none"), *resource_facts(compiled, target)]
    if not (source or ptx):
        print_facts(facts)
        return
    # As comments, so that the output can be saved and compiled.
    print(*(f"// {fact_line(name, ' '.join(value.split()))}" for name, value in facts), sep="\n")
    assert compiled.source is not None  # only a loaded artifact has none
    if source:
        print(compiled.source.text)
    if ptx:
        print(nvrtc.compile_source(compiled.source.text, f"{compiled.source.entry}.cu", target.flags).ptx)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: Mapping[str, Any], reason: str) -> None:
    if options:
        raise ArgumentError(f"--{next(iter(options))} {reason}")


def _target(arch: str | None) -> Cuda:
    if arch is None:
        return cuda_target(driver.Device(0).compute_capability if driver.device_count() else HOPPER)
    if not (match := re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])a?", arch)):
        raise ArgumentError(f"--arch is {arch!r}; it must be a compute capability, such as 9.0 or sm_90")
    if (capability := (int(match[1]), int(match[2]))) < OLDEST:
        raise ArgumentError(f"--arch is {arch}; the oldest supported is {OLDEST[0]}.{OLDEST[1]}")
    return cuda_target(capability)


def _sizes(text: str, flag: str) -> tuple[int, ...]:
    parts = [part.strip() for part in re.split("[,x]", text)]
    if not all(re.fullmatch("[0-9]{1,18}", part) and int(part) for part in parts):
        raise ArgumentError(f"{flag} is {text!r}; it must be positive integers with commas between them")
    return tuple(map(int, parts))


def _require_in_catalogue(name: str, target: Cuda) -> None:
    if name not in (names := [metadata.name for metadata in catalogue(target)]):
        raise ArgumentError(
            f"the catalogue has no kernel {name!r} for {target.name}; it has {', '.join(names)}. "
            "Name your own as FILE.py:KERNEL or MODULE:KERNEL"
        )


def _list(target: Cuda) -> None:
    designs = {metadata.name: metadata.design for metadata in catalogue(target)}
    rows = [(name, " x ".join(map(str, x.tile)), str(x.cluster), str(x.stages)) for name, x in designs.items()]
    print_table((f"Kernels for {target.name}", "Tile (M x N x K)", "Cluster", "Stages"), rows)
