"""The vendors that Tilewright knows. Importing this package registers them, the most ordinary first."""

from tilewright.catalog.vendor import register_vendor
from tilewright.vendors.cpu import CPU
from tilewright.vendors.kunlunxin import KUNLUNXIN
from tilewright.vendors.nvidia import NVIDIA

for _vendor in (CPU, NVIDIA, KUNLUNXIN):
    register_vendor(_vendor)
