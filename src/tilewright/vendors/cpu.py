"""The host's processors."""

import os
import platform

from tilewright.catalog.vendor import Vendor
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments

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
