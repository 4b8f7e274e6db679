"""The portable kernels as the catalog has them: their configs, their scratch memory and their launches.

A config follows from the dtype and the head sizes alone. So a new length compiles nothing, and a row has the same bits
in any batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from tilewright.arrays.view import View
from tilewright.catalog import KernelDesign, KernelMetadata, Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.attention import sinks
from tilewright.kernels.attention.arguments import (
    AttentionArguments,
    AttentionBackwardArguments,
    BaseArguments,
    constant,
    sum_names,
)
from tilewright.kernels.attention.kernel import A, AttentionKernel, Scratch
from tilewright.kernels.attention.portable.backward import ROW_NUMBERS, sum_dk_dv, sum_dq
from tilewright.kernels.attention.portable.block import Config
from tilewright.kernels.attention.portable.forward import attend_portably
from tilewright.kernels.attention.portable.fragments import FmaFragments, HostFragments, MmaFragments
from tilewright.kernels.attention.tiling import CLASSIFY_THREADS, classify
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.lang.parameters import VECTOR_BYTES, Fixed
from tilewright.runtime.kernel import KernelFunction
from tilewright.targets.cpu import CPU

SHARED_BYTES = 99 * 1024  # A block may have this much on every GPU of compute capability 8.0 or later.
_SUM_BYTES = 512  # A thread's sums may take this much of its registers.
_MAX_BLOCKS = (1 << 31) - 1
_COSTED_KEYS = _COSTED_COLUMNS = 128


class PortableKernel(AttentionKernel[A]):
    """On a GPU there are two for each pass: one copies aligned rows with cp.async, and one takes any strides."""

    varies_with_batch_size = False
    label: ClassVar[str]

    def __init__(self, args: A, is_aligned: bool) -> None:
        self.configs = [_config(args, results, is_aligned) for results in self._results(args)]
        fragments, on_host = self.configs[0].fragments, args.machine.target is CPU
        self._classifies = args.has_mask and not on_host
        name = "ampere" if isinstance(fragments, MmaFragments) else "portable"
        name = f"{name}_{self.label}_{fragments.outer}x{fragments.inner}{'' if is_aligned or on_host else '_any'}"
        design = KernelDesign((fragments.outer, fragments.inner), stages=self.configs[0].buffers)
        operands, targets = self._attributes_of(args, is_aligned), ("cpu",) if on_host else ("cuda", "simulator")
        super().__init__(KernelMetadata(name, type(self), operands, design=design, targets=targets))

    @classmethod
    def generate_kernels(cls, args: A) -> Iterator[Self]:
        lanes = VECTOR_BYTES // args.operands["q"].dtype.itemsize
        if args.machine.target is not CPU and args.traits.dim % lanes == 0 == args.traits.value_dim % lanes:
            yield cls(args, is_aligned=True)
        yield cls(args, is_aligned=False)

    def refusal(self, args: A) -> str | None:
        if any(x.tiling.slots(args) * max(args.heads, args.kv_heads) > _MAX_BLOCKS for x in self.configs):
            return "the number of blocks may not fit in 32 bits"
        return super().refusal(args)

    def cost(self, args: A) -> float:
        """It takes no credit for packed or narrow heads or short sequences, so that it never beats a Hopper kernel."""
        config, steps = self.configs[0], ceil_div(args.keys, _COSTED_KEYS) + 2
        waves = max(ceil_div(config.tiling.slots(args) * args.heads, args.machine.units), 1)
        per_cycle = (128 if isinstance(config.fragments, MmaFragments) else 32) // (1 if config.is_aligned else 2)
        products = config.fragments.outer * _COSTED_KEYS * max(args.traits.dim + args.traits.value_dim, _COSTED_COLUMNS)
        return float(len(self.configs) * waves * steps * products / per_cycle)

    def _results(self, args: A) -> Sequence[tuple[str, ...]]:
        """Returns what each kernel of the chain sums."""
        raise NotImplementedError

    def _function(self, config: Config) -> KernelFunction:
        raise NotImplementedError

    def _arrays(self, config: Config) -> Sequence[str]:
        """Returns the names of the arrays that `_function` takes."""
        raise NotImplementedError

    def _steps(self, args: A) -> list[Step]:
        first: list[Step] = [(classify, CLASSIFY_THREADS, 1)] if self._classifies else []
        steps = [step for x in self.configs for step in (*first, (self._function(x), x.fragments.threads, 1))]
        return steps + sinks.steps(args)

    def _scratch(self, args: A) -> Scratch:
        return {f"{x.results[0]} classes": x.tiling.classes_form(args) for x in self.configs if self._classifies}

    def _launches(self, args: A, scratch: Mapping[str, View]) -> Sequence[Launch]:
        arrays: dict[str, Any] = {**args.operands, **scratch}
        problem, launches = args.problem(), []
        for config in self.configs:
            slots, classes = config.tiling.slots(args), scratch.get(f"{config.results[0]} classes", ABSENT)
            if self._classifies:
                launches.append(config.tiling.classify_launch(args, classes, problem))
            heads, packed = arrays[config.results[0]].shape[1], _packed_heads(args, config)
            given = [arrays.get(name, ABSENT) for name in self._arrays(config)]
            arguments = *given, constant(slots), constant(packed), classes, *problem
            launches.append(Launch(Fixed(config, config), *arguments, grid=slots * heads // packed))
        return launches + sinks.launches(args, scratch)


class PortableForward(PortableKernel[AttentionArguments]):
    operation = AttentionArguments
    label = "attention"

    def _results(self, args: AttentionArguments) -> Sequence[tuple[str, ...]]:
        return [("out",)]

    def _function(self, config: Config) -> KernelFunction:
        return attend_portably

    def _arrays(self, config: Config) -> Sequence[str]:
        return "q", "k", "v", "out", "lse", "stats"


class PortableBackward(PortableKernel[AttentionBackwardArguments]):
    operation = AttentionBackwardArguments
    label = "attention_backward"

    def _results(self, args: AttentionBackwardArguments) -> Sequence[tuple[str, ...]]:
        both = "dk", "dv"
        return [("dq",), both] if next(_fitting(args, both, False), None) else [("dq",), ("dk",), ("dv",)]

    def _function(self, config: Config) -> KernelFunction:
        return sum_dk_dv if config.of_keys else sum_dq

    def _arrays(self, config: Config) -> Sequence[str]:
        others = (
            ("dk", "dv") if config.of_keys else ("dq", "out", "stats", "d_lse", "sink_terms", *sum_names(config.sums))
        )
        return "q", "k", "v", "d_out", "rows", *others

    def _scratch(self, args: AttentionBackwardArguments) -> Scratch:
        rows = (args.batch, args.heads, args.queries, ROW_NUMBERS), args.working_dtype
        return {**super()._scratch(args), **sinks.scratch(args), "rows": rows}


def _config(args: BaseArguments, results: tuple[str, ...], is_aligned: bool) -> Config:
    config = next(_fitting(args, results, is_aligned))
    has_sums = isinstance(args, AttentionBackwardArguments) and args.sums and results == ("dq",)
    return config._replace(sums=1 + len(args.score_args)) if has_sums else config


def _fitting(args: BaseArguments, results: tuple[str, ...], is_aligned: bool) -> Iterator[Config]:
    """Yields the configs that fit in shared memory and in registers, best first. Alignment changes no tile's shape."""
    dtype, sizes = args.operands["q"].dtype, (args.traits.dim, args.traits.value_dim)
    if args.machine.target is CPU:
        yield Config(HostFragments(dtype, 64, 64), results)
        return
    if dtype.bits == 16:
        shapes: list[Any] = [MmaFragments(dtype, 64, 64 if max(sizes) <= 64 else 32)]
    else:
        shapes = [FmaFragments(dtype, *x) for x in ((64, 32), (64, 16), (32, 32), (32, 16), (16, 16), (16, 8))]
    for fragments in shapes:
        columns = sum(fragments.padded(sizes[name in ("out", "dv")]) for name in results)
        if fragments.outer * columns * args.working_dtype.itemsize <= _SUM_BYTES * fragments.threads:
            configs = [Config(fragments, results, buffers, is_aligned) for buffers in ((2, 1) if is_aligned else (1,))]
            yield from (x for x in configs if _shared_bytes(x, sizes) <= SHARED_BYTES)


def _shared_bytes(config: Config, sizes: tuple[int, int]) -> int:
    fragments = config.fragments
    outer = sizes[:1] if config.results in (("out",), ("dv",)) else sizes
    stages = [fragments.staged(x, is_outer=True) for x in outer] + [fragments.staged_weights()]
    stages += [fragments.staged(x, is_outer=False) for x in sizes] * config.buffers
    numbers = config.buffers * fragments.inner * ROW_NUMBERS * fragments.working_dtype.itemsize
    return sum(stage[0].buffer_bytes(stage[1]) for stage in stages if stage) + numbers


def _packed_heads(args: BaseArguments, config: Config) -> int:
    """Returns how many query heads share a tile, and so its loads of K and V."""
    if config.of_keys or args.mask_varies[1]:
        return 1
    group, most = args.heads // args.kv_heads, config.fragments.outer // max(args.queries, 1)
    return next((x for x in range(min(group, most), 1, -1) if group % x == 0), 1)
