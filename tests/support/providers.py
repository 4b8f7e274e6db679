"""Kernel classes and vendors that exist for one test."""

import contextlib
import os
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright import catalog
from tilewright.base.bounded import forget_choices
from tilewright.catalog import machine

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

# Triton chooses its interpreter when it is imported, so `in_interpreter` runs these tests again in another process.
where_triton_runs = pytest.mark.parametrize(
    "place", [pytest.param("cpu", id="interpreted") if INTERPRETING else pytest.param("cuda", marks=pytest.mark.gpu)]
)


def run_tests(*arguments, **variables):
    """Runs pytest in another process, where every test must pass."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    environment = os.environ | {"PYTEST_ADDOPTS": ""} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout, result.stdout


def in_interpreter(path):
    run_tests(path, "-k", "interpreted", TRITON_INTERPRET="1")


def kernel_class(base, operation, build, launch, *, name="mine", attributes=None, members=None, **metadata):
    """A class with one kernel. `build(kernel, args)` compiles, and `launch(args, workspace)` gives the launch."""

    class Mine(base):
        @classmethod
        def generate_kernels(cls, args):
            operands = {
                operand: tw.TensorAttributes(x.dtype, (0,) * len(x.shape), **attributes or {})
                for operand, x in args.operands.items()
            }
            yield cls(tw.KernelMetadata(name, cls, operands, **metadata))

        def compile(self, args):
            return build(self, args)

        def launch(self, args, workspace):
            return launch(args, workspace)

    Mine.operation = operation
    for member, value in (members or {}).items():
        setattr(Mine, member, value)
    return Mine


def only_kernel(cls, args):
    (kernel,) = cls.generate_kernels(args)
    return kernel


@contextlib.contextmanager
def registered(*things):
    """Puts kernel classes and vendors in the catalog for a while."""
    with contextlib.ExitStack() as undo:
        undo.callback(forget_choices)
        for thing in things:
            if isinstance(thing, catalog.Vendor):
                undo.callback(machine.vendors().pop, catalog.register_vendor(thing).name)
            else:
                undo.callback(catalog.unregister, catalog.register(thing))
        yield


def host_vendor(name="acme", **fields):
    """A vendor of host processors that is detected."""
    usual = {"detect": lambda: True, "device_name": "cpu", "dispatch_key": "CPU", "compute_units": 3, "target": "cpu"}
    return catalog.Vendor(name=name, **usual | fields)
