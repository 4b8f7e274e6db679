"""PyTorch's operators taken over, quantized linear layers, and gradients and compilation for the array functions."""

from tilewright.torch.quantization.swap import quantize_
from tilewright.torch.takeover.report import Report
from tilewright.torch.takeover.switch import disable, enable, use
from tilewright.torch.takeover.watching import MismatchError

__all__ = ["MismatchError", "Report", "disable", "enable", "quantize_", "use"]
