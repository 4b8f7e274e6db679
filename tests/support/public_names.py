"""Describes the public surface, a line for each name. Run it to print the list that `test_public_names.py` checks."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import textwrap

import typer

import tilewright as tw
from tilewright import catalog, cli, driver, lang
from tilewright.arrays.view import View
from tilewright.base.options import _Option
from tilewright.catalog.arguments.base import Arguments
from tilewright.driver.resource import Resource
from tilewright.kernels import gemm
from tilewright.kernels.gemm.grouped.arguments import RaggedArguments
from tilewright.kernels.pointwise.arguments import PointwiseArguments
from tilewright.runtime.kernel import KernelFunction
from tilewright.torch import Report

MODULES = ["", ".catalog", ".driver", ".kernels.gemm", ".lang", ".math", ".tma", ".torch", ".transformers"]
# Classes that users never name, but whose instances they are handed.
HANDED_OUT = [
    "arrays.view.View",
    "base.options.Options",
    "catalog.machine.Machine",
    "catalog.metadata.Status",
    "catalog.selection.Explanation",
    "ops.pointwise.elementwise.ElementwiseFunction",
    "runtime.kernel.KernelFunction",
]
# The methods of the other matmul components are only how they talk to each other.
OPEN_COMPONENTS = {gemm.ComposedGemm, gemm.Composition, gemm.Operand, gemm.Reader, gemm.StageReader, gemm.Strategy}
# Exported for annotations and `isinstance`: only Tilewright makes them.
NOT_CALLED = {Report, driver.Function, lang.Constant, lang.MBarrier, lang.Tensor, lang.TensorMap, lang.Value}
# Attributes that only the package itself reads.
INTERNAL = {
    View: {"address", "broadcast_to", "device", "extent", "owner", "readonly", "slot", "with_axis"},
    driver.Device: {"call", "handle"},
    Resource: {"is_closed"},
    KernelFunction: {"bind", "specialized"},
    tw.TensorMapDescriptor: {"array", "spec", "usable_on", "view"},
    lang.Value: {"block", "ctype", "hint", "serial", "text", "used"},
    lang.Tensor: {"address_to_read", "memory", "offset", "rebased"},
    lang.TensorMap: {"memory"},
    lang.MBarrier: {"doze"},
    tw.QuantFormat: {"logical_shape"},
    gemm.Composition: {"accumulates_in_int32", "load_config", "multiply_under", "refusal_under", "widened"},
    gemm.ComposedGemm: {"block", "gating", "mainloop_gating", "operands", "pdl", "swapped"},
    tw.Artifact: {
        *("code_digests", "code_watches", "function_key", "is_stale", "kernel_design", "live_form", "made_for"),
        "warned_of_migration",
    },
    tw.TensorAttributes: {"first_fault", "refusal"},
    catalog.Launch: {"next_launch"},
    catalog.Kernel: {
        *("bound_to_machine", "costs_by_size_class", "machine_refusal", "operand_refusal", "plan_supported"),
        *("is_ready", "prepare", "require_support", "summation_order", "varies_with_batch_size"),
    },
    # The interface between each family's arguments, its kernels and the catalog.
    Arguments: {
        *("builtin_function", "fixed_function", "from_call", "function_name", "given_values", "has_stand_ins"),
        *("input_count", "is_empty", "kind", "leading_slot", "on_machine", "out_dtype", "output_slots", "refresh"),
        *("repeater", "require_arrays", "require_results", "reread", "resolve_key", "settings_token", "size_class"),
        *("stand_in_workspace", "stated_attributes", "user_function", "user_key", "value_names"),
        *("call", "for_trial", "may_change", "passes_spot_check", "trial_slack", "trial_values", "tunable"),
        "tuning_class",
    },
    tw.GemmArguments: {
        *("accumulator_dtype", "contiguous_axes", "gating", "has_heavy_epilogue", "is_regular", "quantized_class"),
        *("epilogue_bytes", "staged_extras"),
        *("b_columns", "rounded_m", "row_alignments", "trailing_inputs", "unsplit_b"),
    },
    RaggedArguments: {"gathered", "indices", "source"},
    tw.GroupedArguments: {"sums", "sums_rows"},
    tw.ConvArguments: {"conv_params", "has_inner_channels"},
    PointwiseArguments: {"broadcasts", "contiguous_axes", "inner_axis", "merged", "result_dtypes", "size"},
    tw.QuantizeArguments: {"conversion", "has_unit_strides", "signature", "vectorized_operands"},
    tw.ReductionArguments: {"line_axis", "line_strides", "lines_span_rows", "roles", "shape", "signature"},
}
INCIDENTAL = re.compile(r"__(init|new|post_init|init_subclass|repr|eq|hash|(deep)?copy|reduce|del|(set|del)attr)__")


class Default:
    """A default's text, which holds no address, and stays the same when its class gains a field."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        value = self.value
        if inspect.isclass(value) or inspect.isroutine(value):
            return value.__name__
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if is_component(type(value)):
            changed = [x.name for x in dataclasses.fields(value) if getattr(value, x.name) != x.default]
            return f"{type(value).__name__}({', '.join(f'{x}={Default(getattr(value, x))}' for x in changed)})"
        return re.sub(r"<.* at 0x\w+>", "...", repr(value))


def is_component(owner):
    return owner.__module__.startswith("tilewright.kernels.") and not issubclass(owner, Arguments)


def signature(function, skipped=0):
    """The parameters' names, kinds and defaults."""
    parameters = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else Default(x.default))
        for x in list(inspect.signature(function).parameters.values())[skipped:]
        if not x.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def own_members(owner):
    """The names that a class's body defines, or that its methods assign to `self`."""
    (body,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    stores = [x for x in ast.walk(body) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    names = {*vars(owner), *inspect.get_annotations(owner), *(x.attr for x in stores if ast.unparse(x.value) == "self")}
    special = {x for x, value in vars(owner).items() if x.endswith("__") and inspect.isfunction(value)}
    if issubclass(owner, tuple) or dataclasses.is_dataclass(owner):  # whose others vary with Python's version
        special &= {x.name for x in body.body if isinstance(x, ast.FunctionDef)}
    return {x for x in names if not x.startswith("_")} | {x for x in special if not INCIDENTAL.fullmatch(x)}


def member(owner, name):
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, classmethod | staticmethod):
        return signature(getattr(owner, name))
    if inspect.isfunction(value) and (name == "__call__" or not name.startswith("_")):
        return signature(value, skipped=1)
    return " (settable)" if isinstance(value, _Option) or (isinstance(value, property) and value.fset) else ""


def constructor(owner):
    if issubclass(owner, BaseException | enum.Enum | gemm.PlainAccumulator) or owner in NOT_CALLED:
        return ""
    return signature(owner.__init__, skipped=1) if inspect.isfunction(owner.__init__) else signature(owner)


def of_members(name, owner, bases=()):
    """Those of `bases` are listed there."""
    if is_component(owner) and owner not in OPEN_COMPONENTS:
        return
    ours = [x for x in owner.__mro__ if x.__module__.startswith("tilewright")]
    inherited = {name for x in ours if any(issubclass(base, x) for base in bases) for name in own_members(x)}
    internal = {name for x in ours for name in INTERNAL.get(x, ())}
    names = set().union(*map(own_members, ours)) - inherited - internal
    yield from (f"{name}.{x}{member(owner, x)}" for x in sorted(names))


def of_class(name, owner, exported):
    bases = [x for x in owner.__mro__[1:] if x in exported and (x in OPEN_COMPONENTS or not is_component(x))]
    builtin = [x for x in owner.__mro__[1:] if x.__module__ == "builtins" and x not in (object, BaseException)]
    kinds = ", ".join(x.__name__ for x in bases + builtin)
    yield name + constructor(owner) + (f" is {kinds}" if kinds else "")
    yield from of_members(name, owner, bases)


def of_modules(modules):
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    exported, first_names = {x for x in things.values() if inspect.isclass(x)}, {}
    for name, thing in things.items():
        if not inspect.isclass(thing):
            yield name + (signature(thing) if callable(thing) else "")
        elif (first := first_names.setdefault(thing, name)) == name:
            yield from of_class(name, thing, exported)
        else:
            yield f"{name} = {first}"


def of_command(name, command):
    yield name
    for x in command.params:
        default = f" = {getattr(x.default, 'value', x.default)}" if x.default else ""
        yield f"{name} {' '.join(x.opts + x.secondary_opts)}{' (required)' * x.required}{default}"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from of_command(f"{name} {word}", inner)


def surface():
    yield from of_modules([importlib.import_module(f"tilewright{x}") for x in MODULES])
    for path in HANDED_OUT:
        module, name = path.rsplit(".", 1)
        yield from of_members(name, getattr(importlib.import_module(f"tilewright.{module}"), name))
    yield from of_command("$ tilewright", typer.main.get_command(cli._app))


if __name__ == "__main__":
    print(*surface(), sep="\n")
