"""NVIDIA's GPUs."""

from tilewright import driver
from tilewright.catalog.vendor import Vendor

NVIDIA = Vendor(
    name="nvidia",
    detect=lambda: driver.device_count() > 0,
    device_name="cuda",
    dispatch_key="CUDA",
    compute_units=lambda ordinal: driver.Device(ordinal).multiprocessors,
    target="cuda",
    architecture=lambda ordinal: "sm_{}{}".format(*driver.Device(ordinal).compute_capability),
)
