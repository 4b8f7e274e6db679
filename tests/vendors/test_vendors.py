"""Registration, detection, forcing, and the order of architecture, vendor and generic."""

import textwrap

import numpy as np
import pytest

import tilewright as tw
from tilewright import catalog, lang

from support.matmuls import options, refused, run_python
from support.providers import host_vendor, kernel_class, registered


@tw.kernel
def mark(out: lang.Tensor, number: int) -> None:
    out[lang.block_index()] = number


def marker(number, cost=0.0, **metadata):
    """A kernel for `zero_` that writes its own number instead."""
    return kernel_class(
        catalog.LanguageKernel,
        tw.FillArguments,
        lambda kernel, args: kernel.build(args, mark, block=1),
        lambda args, _: catalog.Launch(args.out, number, grid=args.out.shape),
        name=f"mark_{number}",
        members={"cost": lambda self, args: cost},
        **metadata,
    )


def who_zeroes():
    return int(tw.zero_(np.full(1, -1, np.int64))[0])


def host():
    return tw.FillArguments(np.ones(4, np.float32)).machine


def test_architecture_beats_vendor_beats_generic_whatever_the_cost_and_order():
    assert who_zeroes() == 0
    with registered(host_vendor(architecture=lambda _: "second"), marker(4, vendor="acme", architecture="first")):
        with registered(marker(1)):
            assert who_zeroes() == 1
        with registered(marker(2, 1e9, vendor="acme"), marker(1)):
            assert who_zeroes() == 2
        with registered(marker(3, 1e12, vendor="acme", architecture="second"), marker(2, vendor="acme"), marker(1)):
            assert who_zeroes() == 3
            reasons = tw.explain(tw.FillArguments(np.ones(1, np.int64))).reasons
    assert "mark_3 is made for second" in reasons["mark_2"]
    assert reasons["mark_4"] == "it is for acme first, not acme second"
    assert who_zeroes() == 0


def test_policies_are_laid_over_each_other():
    policies, particular = {"fill": {"x": 2, "y": 2}}, {"new": {"fill": {"x": 3}}, "old": {"fill": {"y": 4}}}
    with registered(host_vendor(architecture=lambda _: "new", policies=policies, architecture_policies=particular)):
        assert host().policy("fill", x=1, y=1, z=1) == {"x": 3, "y": 2, "z": 1}
        assert host().policy("gemm", x=1) == {"x": 1}


def test_a_policy_reaches_a_generic_kernel():
    with registered(host_vendor(policies={"fill": {"patch": 64}})):
        x = np.ones(1000, np.float32)
        assert tw.find_kernels(tw.FillArguments(x))[0].metadata.design.tile == (64,)
        assert not tw.zero_(x).any()


def test_a_vendor_may_name_every_operation():
    names = {getattr(tw, name).name for name in tw.__all__ if name.endswith("Arguments")}
    assert len(names) > 3 and host_vendor(lacks=names).lacks == names


def test_an_operation_that_the_vendor_lacks_is_refused():
    x = np.ones((2, 2), np.float32)
    with registered(host_vendor(lacks={"gemm"})):
        with refused(ValueError, "the vendor acme lacks gemm"):
            tw.matmul(x, x)
        assert who_zeroes() == 0


def test_the_latest_detected_vendor_wins_unless_one_is_forced():
    absent = host_vendor("absent", detect=lambda: False, compute_units=7)
    with registered(host_vendor(), absent, marker(1, vendor="acme"), marker(2, vendor="absent")):
        assert (who_zeroes(), host().units) == (1, 3)
        with options(vendor=" Absent"):
            assert (who_zeroes(), host().units) == (2, 7)
        with options(vendor="cpu"):
            assert who_zeroes() == 0
        with options(vendor="acne"), refused(ValueError, "no vendor 'acne'.*cpu, nvidia, kunlunxin, acme, absent"):
            who_zeroes()


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"name": "Acme"}, ValueError, "lower case"),
        ({"name": "nvidia"}, ValueError, "already a vendor named"),
        ({"device_name": "npu"}, ValueError, "'cuda' or 'cpu'"),
        ({"detect": True}, TypeError, "detect of acme is True"),
        ({"architecture": "first"}, TypeError, "architecture of acme is 'first'"),
        ({"lacks": "gemm"}, TypeError, "lacks of acme is 'gemm'"),
        ({"lacks": ["matmul"]}, ValueError, "acme names 'matmul'; the operations are attention, .*gemm, "),
        ({"policies": {"fil": {"threads": 32}}}, ValueError, "acme names 'fil'"),
        ({"architecture_policies": {"first": {"sum": {}}}}, ValueError, "acme names 'sum'"),
        ({"compute_units": 0}, ValueError, "compute_units"),
        ({"target": None}, TypeError, "target of acme is None"),
        ({"target": "cuda"}, ValueError, "cannot run on"),
        ({"policies": {"threads": 3}}, TypeError, "policies of acme"),
        ({"architecture_policies": {"fill": {"threads": 3}}}, TypeError, "architecture_policies of acme"),
    ],
)
def test_a_bad_vendor_is_refused(fields, error, words):
    with refused(error, words):
        catalog.register_vendor(host_vendor(**fields))


def test_a_detector_that_fails_is_passed_over_with_a_warning():
    with registered(host_vendor(detect=lambda: 1 / 0)), pytest.warns(UserWarning, match="acme.*ZeroDivisionError"):
        assert host().vendor.name == "cpu"


PLUGIN = """
import tilewright as tw
from tilewright import catalog

VENDOR = catalog.Vendor(
    name="acme", detect=lambda: False, device_name="cpu", dispatch_key="CPU", compute_units=3, target="cpu"
)

@tw.kernel
def seven(out: tw.lang.Tensor) -> None:
    out[tw.lang.block_index()] = 7

class Seven(catalog.LanguageKernel):
    operation = tw.FillArguments

    @classmethod
    def generate_kernels(cls, args):
        yield cls(tw.KernelMetadata("seven", cls, {}, vendor="acme"))

    def compile(self, args):
        return self.build(args, seven, block=1)

    def launch(self, args, workspace):
        return catalog.Launch(args.out, grid=args.out.shape)
"""
ENTRY_POINTS = """
    [tilewright.vendors]
    acme = acme_plugin:VENDOR
    [tilewright.kernels]
    broken = acme_plugin:Absent
    wrong = acme_plugin:VENDOR
    seven = acme_plugin:Seven
"""


@pytest.mark.parametrize(("forced", "expected"), [("acme", "[7 7]"), ("", "[0 0]")])
def test_a_package_adds_a_vendor_and_a_kernel_by_entry_points(tmp_path, forced, expected):
    (tmp_path / "acme_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "acme_plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(textwrap.dedent(ENTRY_POINTS))
    script = """
        import sys, warnings, numpy as np, tilewright as tw
        assert "acme_plugin" not in sys.modules
        with warnings.catch_warnings(record=True) as caught:
            print(tw.zero_(np.ones(2, np.int32)), *(x.message for x in caught), sep="\\n")
    """
    result, broken, wrong = run_python(script, PYTHONPATH=tmp_path, TILEWRIGHT_VENDOR=forced).splitlines()
    assert result == expected
    assert "broken = acme_plugin:Absent of tilewright.kernels is left out" in broken
    assert "expected a subclass of Kernel" in wrong
