"""The host's processors."""

import os
import platform

from tilewright.catalog.vendor import Vendor

CPU = Vendor(
    name="cpu",
    detect=lambda: True,
    device_name="cpu",
    dispatch_key="CPU",
    compute_units=lambda _: len(os.sched_getaffinity(0)),
    target="cpu",
    architecture=lambda _: platform.machine(),
    policies={name: {"patch": 1 << 15} for name in ("elementwise", "fill")},  # elements worth handing to a core
)
