"""Tilewright inside Hugging Face's models. Importing this registers "tilewright" for attention and for experts."""

from tilewright.base.errors import SetupError

try:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise SetupError(
        f"tilewright.transformers needs PyTorch and transformers ({error}); run: pip install 'tilewright[transformers]'"
    ) from error

from tilewright.transformers.attention import attention_forward
from tilewright.transformers.blocks.experts import experts_forward
from tilewright.transformers.masks import make_mask
from tilewright.transformers.optimize import optimize_, restore_
from tilewright.transformers.report import Report

__all__ = ["Report", "optimize_", "restore_"]

AttentionInterface.register("tilewright", attention_forward)
AttentionMaskInterface.register("tilewright", make_mask)
ExpertsInterface.register("tilewright", experts_forward)
