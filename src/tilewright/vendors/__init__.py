"""The vendors that Tilewright knows. Importing this package registers them, the most ordinary first."""

import os
import platform

from tilewright import driver
from tilewright.catalog.machine import Vendor, register_vendor
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments
from tilewright.vendors.kunlunxin import KUNLUNXIN

_PATCH = 1 << 15  # So many elements are worth handing to a core.

CPU = Vendor(
    name="cpu",
    detect=lambda: True,
    device_name="cpu",
    dispatch_key="CPU",
    compute_units=lambda _: len(os.sched_getaffinity(0)),
    target="cpu",
    architecture=lambda _: platform.machine(),
    policies={operation.name: {"patch": _PATCH} for operation in (ElementwiseArguments, FillArguments)},
)
NVIDIA = Vendor(
    name="nvidia",
    detect=lambda: driver.device_count() > 0,
    device_name="cuda",
    dispatch_key="CUDA",
    compute_units=lambda ordinal: driver.Device(ordinal).multiprocessors,
    target="cuda",
    architecture=lambda ordinal: "sm_{}{}".format(*driver.Device(ordinal).compute_capability),
)

for _vendor in (CPU, NVIDIA, KUNLUNXIN):
    register_vendor(_vendor)
