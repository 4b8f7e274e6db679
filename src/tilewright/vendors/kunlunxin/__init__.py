"""Kunlunxin's XPUs, which PyTorch calls CUDA devices and which run a Triton of their own."""

import importlib.util
import os

from tilewright.catalog import Vendor, register
from tilewright.vendors.kunlunxin.fill import Fill

_CONTROL_DEVICE = "/dev/xpuctrl"


def _detect() -> bool:
    """Without the vendor's PyTorch plug-in, "cuda" still means NVIDIA on a machine that has both chips."""
    return os.path.exists(_CONTROL_DEVICE) and importlib.util.find_spec("torch_xmlir") is not None


KUNLUNXIN = Vendor(
    name="kunlunxin", detect=_detect, device_name="cuda", dispatch_key="CUDA", compute_units=12, target="xpu"
)

register(Fill)
