"""PyTorch's operators taken over, quantized linear layers, and gradients and compilation for the array functions."""

import tilewright.torch.bridge.calls  # noqa: F401  (defines `torch.ops.tilewright`)
from tilewright.torch.quantization.swap import quantize_
from tilewright.torch.takeover.report import Report
from tilewright.torch.takeover.switch import disable, enable, use
from tilewright.torch.takeover.watching import MismatchError

__all__ = ["MismatchError", "Report", "disable", "enable", "quantize_", "use"]
