"""The base of the matmuls with a quantized operand."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright import lang
from tilewright.catalog.providers.builtin import format_trait
from tilewright.kernels.common import is_constant
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.dense import BuiltinGemm
from tilewright.kernels.gemm.epilogue import PerRow
from tilewright.kernels.gemm.kernel import ComposedGemm
from tilewright.kernels.gemm.mainloops.promoted import ScaledAccumulator
from tilewright.kernels.gemm.quantized.arguments import ScaledGemmArguments
from tilewright.kernels.gemm.quantized.scales import DequantizingReader, ScalePair, Scales
from tilewright.kernels.gemm.quantized.store import QuantizingStore
from tilewright.kernels.tile.loaders import Reader


class ScaledGemm(BuiltinGemm):
    """Brings each operand's scales to the component that applies them.

    That is the accumulator if it is a `ScaledAccumulator`, and otherwise the reader. The reader also unpacks int4 and
    subtracts zero points, unless the tiled MMA does. `codings` are those of the composition's A and B.
    """

    operation = ScaledGemmArguments

    def __init__(
        self, args: Any, composition: Composition, name: str, invariant: bool = False, **keywords: Any
    ) -> None:
        super().__init__(args, composition, name, invariant, **keywords)
        self.codings = args.codings[::-1] if self.swapped else args.codings
        self._scaled = composition.accumulator if issubclass(composition.accumulator, ScaledAccumulator) else None
        self._out_format = composition.store.format if isinstance(composition.store, QuantizingStore) else None
        self.quantizes = self._out_format is not None

    def operand_refusal(self, args: Any, natively: bool = False) -> str | None:
        if args.out_format != self._out_format:
            return f"it does not give a result in {args.out_format}" if args.out_format else "it quantizes its result"
        if args.codings != (self.codings[::-1] if self.swapped else self.codings):
            return "it was found for operands of other formats"
        return super().operand_refusal(args, natively)

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        named = super()._auxiliaries(args)
        for name, scaling in zip("ba" if self.swapped else "ab", args.scalings, strict=True):
            if scaling is not None:
                named[f"{name}_scales"] = scaling.scales
                named |= {} if scaling.zero_points is None else {f"{name}_zero_points": scaling.zero_points}
        return named | ({"out_scales": args.out_scales} if self._out_format else {})

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition = super()._bound(auxiliaries)
        if not isinstance(store := composition.store, QuantizingStore):
            return composition
        return dataclasses.replace(composition, store=dataclasses.replace(store, scales=auxiliaries["out_scales"]))

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        readers = list(super()._readers(a, b, auxiliaries))
        for role, (values, scales) in enumerate(zip((a, b), self._scales_of(auxiliaries), strict=True)):
            if self._decodes(role):
                k_major, coding = self.operands[role].k_major, self.codings[role]
                readers[role] = DequantizingReader(values, k_major, coding, scales, not self._scaled)
        return readers[0], readers[1]

    def _scales(self, auxiliaries: dict[str, Any]) -> ScalePair | None:
        return self._scales_of(auxiliaries) if self._scaled else None

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        return [PerRow(x) if isinstance(x, lang.Tensor) and is_constant(x.strides[-1], 0) else x for x in extras]

    def _scales_of(self, auxiliaries: dict[str, Any]) -> ScalePair:
        a, b = (
            x.block and Scales(auxiliaries[f"{name}_scales"], x.block, auxiliaries.get(f"{name}_zero_points"))
            for name, x in zip("ab", self.codings, strict=True)
        )
        return a, b

    def _decodes(self, role: int) -> bool:
        """Returns whether an operand needs a `DequantizingReader`."""
        coding = self.codings[role]
        unpacks = coding.packed is not None and self.composition.tile.packing(bool(role)) == 1
        return unpacks or (coding.block is not None and not self._scaled)

    def _kind_refusal(self) -> str | None:
        composition, names = self.composition, "ba" if self.swapped else "ab"
        for role, (strategy, coding) in enumerate(zip((composition.a, composition.b), self.codings, strict=True)):
            name, depth = names[role], composition.block[2]
            if self._decodes(role) and (strategy.kind != "sync" or composition.stage_dtype is None):
                return f"to unpack or scale {name} as it is loaded needs a synchronous strategy and a stage_dtype"
            if composition.tile.packing(bool(role)) > 1 and coding.packed != "k":
                return f"it needs {name} to be int4, packed along K"
            if self._scaled and coding.block and coding.block[1] % depth and not self._scaled.spans_blocks:
                return f"a step of {depth} would span two of {name}'s blocks of {coding.block[1]} along K"
        return ComposedGemm._kind_refusal(self)  # `BuiltinGemm`'s shortcut does not hold for these.

    def _trace_key(self) -> Hashable:
        return super()._trace_key(), self.codings

    def _traits(self, args: Any) -> dict[str, str]:
        a, b = (format_trait(scheme and scheme.format) for scheme in args.schemes)
        return {"format of a": a, "format of b": b, "format of out": format_trait(args.out_format)}
