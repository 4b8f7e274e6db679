"""PyTorch's operators taken over, and gradients and compilation for the array functions."""

from tilewright.torch.takeover.switch import disable, enable, use

__all__ = ["disable", "enable", "use"]
