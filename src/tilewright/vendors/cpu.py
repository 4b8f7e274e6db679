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
    # A block is one thread, with enough work to be worth handing to another core.
    policies={name: {"threads": 1, "unroll": 1, "rounds": 4096} for name in ("elementwise", "fill")},
)
