"""A linear layer whose weight is quantized."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import PARTS, REAL_DTYPES, Quantized, assemble
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.ops.matmul.dense import linear
from tilewright.ops.matmul.straight_through import quantizing_linear
from tilewright.ops.operator import bridge_for
from tilewright.ops.quantize.conversions import quantize

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_REMEDY = "call its layer instead, or name that layer in the exclude of quantize_"
_MARK = b"quantized by tilewright.torch.quantize_"


def _as_json(fmt: QuantFormat | None) -> Any:
    return None if fmt is None else vars(fmt) | {"block": fmt.block and list(fmt.block)}


class QuantizedWeight(torch.nn.Module):  # type: ignore[misc]
    """The arrays of a `Quantized`, as buffers. Layers whose weights were tied share one, and so stay tied."""

    activations: QuantFormat | None = None  # Its layers set this, since a state is right only for the same format.

    def __init__(self, parts: list[torch.Tensor], fmt: QuantFormat, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__()
        self.format, self.shape, self._real = fmt, shape, as_dtype(dtype)
        for name, x in zip(PARTS, (*parts, None), strict=False):
            self.register_buffer(name, x)

    def quantized(self) -> Quantized:
        """The weight, over the same memory."""
        parts = self._buffers
        return assemble(parts["values"], parts["scales"], parts["zero_points"], self.format, self.shape, self._real)

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.format}"

    def get_extra_state(self) -> torch.Tensor:
        """The formats and their version, as a tensor so that safetensors can hold them."""
        from tilewright.arrays.quantized_file import description_of

        description = description_of(self.format, self.shape, activations=_as_json(self.activations))
        return torch.tensor(list(description.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """There is nothing to set, and `_mismatch` has checked it before any array was changed."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if mismatch := self._mismatch(state, prefix):
            others[-1].append(mismatch)  # `load_state_dict` raises these errors together.
        else:
            super()._load_from_state_dict(state, prefix, *others)

    def _mismatch(self, state: dict[str, Any], prefix: str) -> str | None:
        """Why the state is not that of such a weight. PyTorch would convert its dtypes, and ignore its format."""
        from tilewright.arrays.quantized_file import read_description

        name = prefix.removesuffix(".")
        if (description := state.get(f"{prefix}_extra_state")) is not None:
            if getattr(description, "dtype", None) != torch.uint8:
                return f"{name} is damaged: its _extra_state is not a tensor of uint8"
            try:
                fields = read_description(bytes(description.flatten().tolist()), name)
            except ArgumentError as error:
                return str(error)
            if (fields["shape"], fields["format"]) != (self.shape, self.format):
                return f"{name} was saved as {fields['shape']}, {fields['format']}, and is {self.extra_repr()}"
            wanted = _as_json(self.activations)
            if (saved := fields.get("activations", wanted)) != wanted:  # The earliest states do not record them.
                return f"{name} was saved with activations={saved}, and the model has activations={wanted}"
        for part, ours in self.named_buffers():
            if (dtype := getattr(state.get(prefix + part), "dtype", ours.dtype)) != ours.dtype:
                return f"{prefix}{part} was saved as {dtype}, and is {ours.dtype}"
        return None

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The arrays follow a model's device and not its dtype, so they travel as integers."""
        probe = function(self._buffers["values"].new_empty(0, dtype=getattr(torch, self._real.name)))
        self._real = next((x for x in REAL_DTYPES if getattr(torch, x.name) is probe.dtype), self._real)
        for name, x in list(self.named_buffers()):
            if (moved := function(bits := x.view(_BITS[x.itemsize]))).dtype != bits.dtype:
                moved = bits.to(moved.device)
            self._buffers[name] = x if moved is bits else moved.view(x.dtype)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Having one also turns off the fast path of `nn.TransformerEncoder`, which reads its layers' weights."""
        name = getattr(function, "__name__", function)
        raise ArgumentTypeError(f"a quantized weight has been passed to {name}; {_REMEDY}")

    def __matmul__(self, other: Any) -> NoReturn:
        raise ArgumentTypeError(f"a quantized weight has been passed to matmul; {_REMEDY}")

    __rmatmul__ = __matmul__

    def __getattr__(self, name: str) -> Any:
        if name not in PARTS and not name.startswith("_") and hasattr(torch.Tensor, name):
            raise AttributeError(f"a quantized weight is not a tensor, and has no {name}; {_REMEDY}")
        return super().__getattr__(name)


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`tw.linear` with a quantized weight. With a format for the `activations`, each call quantizes them first."""

    def __init__(self, weight: QuantizedWeight, bias: torch.Tensor, activations: QuantFormat | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight
        self.activations = weight.activations = activations
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.is_floating_point():
            raise ArgumentTypeError(f"input is {input.dtype}; a quantized layer takes floats")
        if bridge := bridge_for((input,)):
            input = bridge.lowered(input)
        weight, bias = self._modules["weight"].quantized(), self._parameters["bias"]
        if self.activations is not None and input.requires_grad and torch.is_grad_enabled():
            return quantizing_linear(input, weight, bias, self.activations)
        x = input if self.activations is None else quantize(input, self.activations)
        return linear(x, weight, bias, out_dtype=input.dtype)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, activations={self.activations}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, QuantizedWeight):
            raise ArgumentTypeError(
                "a quantized layer's weight cannot be replaced by a tensor, or tied to one; "
                "name that layer in the exclude of quantize_"
            )
        super().__setattr__(name, value)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A lenient loader leaves a plain layer random if its weight is missing, but refuses one of the wrong shape."""
        state[f"{prefix}weight"] = torch.tensor(list(_MARK), dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        weight = state.pop(f"{prefix}weight", None)  # The state is PyTorch's own copy.
        if weight is not None and getattr(weight, "shape", None) != (len(_MARK),):
            others[-1].append(f"{prefix}weight is not quantized; load it before calling quantize_")
        else:
            super()._load_from_state_dict(state, prefix, *others)
