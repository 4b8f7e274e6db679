"""The arguments that `compare_kernels.py` compiles for. They use only public names, which later commits keep."""

from collections.abc import Callable
from typing import Any

import tilewright as tw

FLOAT8 = "float8_e4m3fn"
ROW, BLOCK_ROW, BLOCK = (1, -1), (1, 128), (128, 128)


def array(*shape: int, dtype: str = "bfloat16") -> tw.ArraySpec:
    return tw.ArraySpec(shape, dtype)


def channels_last(n: int, c: int, h: int, w: int) -> tw.ArraySpec:
    return tw.ArraySpec((n, c, h, w), "bfloat16", (h * w * c, 1, w * c, c))


def quantized(shape: tuple[int, ...], dtype: str, block: Any, zero_points: bool = False) -> tw.Quantized:
    fmt = tw.QuantFormat(dtype, block, zero_points=zero_points)
    values, scales = array(*fmt.values_shape(shape), dtype=fmt.storage.name), fmt.scales_shape(shape)
    zeros = array(*scales, dtype="uint8") if zero_points else None
    return tw.Quantized(values, array(*scales, dtype="float32"), fmt, zero_points=zeros)


def linear(m: int, n: int, k: int, dtype: str = "bfloat16", out: str | None = None, **fusion: Any) -> Any:
    x, w = array(m, k, dtype=dtype), array(n, k, dtype=dtype)
    return tw.GemmArguments(x, w.T, array(m, n, dtype=out or dtype), **fusion)


def scaled(dtype: str, of_x: Any, of_w: Any, out: Any = None) -> Any:
    x, w = quantized((4096, 4096), dtype, of_x), quantized((4096, 4096), dtype, of_w)
    return tw.GemmArguments(x, w.mT, out or SQUARE)


def weight_only(m: int, dtype: str, block: Any, zero_points: bool = False) -> Any:
    return tw.GemmArguments(array(m, 4096), quantized((14336, 4096), dtype, block, zero_points).mT, array(m, 14336))


def grouped(x: Any, w: Any) -> Any:
    return tw.GroupedArguments(x, w.mT, array(w.shape[0], dtype="int32"), array(x.shape[0], w.shape[1]))


def conv(layout: Callable[..., tw.ArraySpec], channels: int, filters: int, size: int, **fusion: Any) -> Any:
    x, out = layout(128, channels, size, size), layout(128, filters, size, size)
    return tw.ConvArguments(x, layout(filters, channels, 3, 3), out, padding=1, **fusion)


def rows(function: str, count: int, size: int, **inputs: Any) -> Any:
    return tw.ReductionArguments(function, array(count, size), array(count, size), axis=-1, **inputs)


def attention(batch: int, queries: int, keys: int, size: int, dtype: str = "bfloat16", **rules: Any) -> Any:
    q, k = array(batch, 32, queries, size, dtype=dtype), array(batch, 8, keys, size, dtype=dtype)
    return tw.AttentionArguments(q, k, k, q, **rules)


def paged(batch: int, pages: int) -> Any:
    q, cache = array(batch, 32, 1, 128), array(batch * pages, 8, 16, 128)
    lengths, table = array(batch, dtype="int32"), array(batch, pages, dtype="int32")
    return tw.AttentionArguments(q, cache, cache, q, kv_lengths=lengths, block_table=table)


def same_document(b: Any, h: Any, i: Any, j: Any, documents: Any) -> Any:
    return documents[i] == documents[j]


def residual(acc: Any, x: Any, factor: Any) -> Any:
    return tw.math.silu(acc) * factor + x


SQUARE, ODD = array(4096, 4096), array(4096, 50257)

# A case's name starts with that of its family.
CASES: dict[str, Callable[[], Any]] = {
    "gemm/large": lambda: linear(8192, 8192, 8192),
    "gemm/middle": lambda: linear(1024, 1024, 1024, "float16"),
    "gemm/decode": lambda: linear(16, 6144, 4096),
    "gemm/nn": lambda: tw.GemmArguments(SQUARE, SQUARE, SQUARE),
    "gemm/tn": lambda: tw.GemmArguments(SQUARE.T, SQUARE, SQUARE),
    "gemm/odd-output": lambda: linear(16384, 50257, 768),
    "gemm/odd-input": lambda: linear(16384, 768, 50257),
    "gemm/batched": lambda: tw.GemmArguments(array(64, 1024, 128), array(64, 1024, 128).mT, array(64, 1024, 1024)),
    "gemm/float32": lambda: linear(4096, 4096, 4096, "float32"),
    "gemm/int8": lambda: linear(4096, 4096, 4096, "int8", "int32"),
    "gemm/gelu": lambda: linear(8192, 3072, 768, bias=array(3072), activation="gelu"),
    "gemm/swiglu": lambda: tw.GemmArguments(SQUARE, array(8192, 4096).T, SQUARE, activation="swiglu"),
    "gemm/epilogue": lambda: linear(4096, 4096, 4096, epilogue=residual, epilogue_args=(SQUARE, 0.5)),
    "scaled/float8-blocks": lambda: scaled(FLOAT8, BLOCK_ROW, BLOCK),
    "scaled/float8-rows": lambda: scaled(FLOAT8, ROW, ROW),
    "scaled/float8-result": lambda: scaled(FLOAT8, BLOCK_ROW, BLOCK, quantized((4096, 4096), FLOAT8, BLOCK_ROW)),
    "scaled/int8-rows": lambda: scaled("int8", ROW, ROW),
    "weights/int4": lambda: weight_only(16, "int4", BLOCK_ROW),
    "weights/int4-zero-points": lambda: weight_only(256, "int4", BLOCK_ROW, zero_points=True),
    "weights/int8": lambda: weight_only(16, "int8", ROW),
    "grouped/large": lambda: grouped(array(16384, 4096), array(32, 2048, 4096)),
    "grouped/decode": lambda: grouped(array(1024, 4096), array(256, 512, 4096)),
    "grouped/float8": lambda: grouped(
        quantized((16384, 4096), FLOAT8, BLOCK_ROW), quantized((32, 2048, 4096), FLOAT8, BLOCK)
    ),
    "conv/wide": lambda: conv(channels_last, 64, 64, 56),
    "conv/relu": lambda: conv(channels_last, 256, 256, 14, bias=array(256), activation="relu"),
    "conv/channels-first": lambda: conv(array, 3, 64, 56),
    "attention/causal": lambda: attention(4, 4096, 4096, 128, causal=True),
    "attention/small-heads": lambda: attention(16, 1024, 1024, 64, "float16"),
    "attention/soft-cap": lambda: attention(2, 4096, 4096, 256, causal=True, window=(1023, 0), softcap=50.0),
    "attention/dense-mask": lambda: attention(4, 4096, 4096, 128, mask=array(4096, 4096, dtype="bool")),
    "attention/documents": lambda: attention(
        1, 8192, 8192, 128, mask=same_document, score_args=(array(8192, dtype="int32"),)
    ),
    "attention/decode": lambda: attention(8, 1, 8192, 128),
    "attention/paged": lambda: paged(64, 256),
    "attention/float32": lambda: attention(4, 1024, 1024, 64, "float32", causal=True),
    "reduce/rows": lambda: tw.ReductionArguments("sum", SQUARE, array(4096), axis=1),
    "reduce/columns": lambda: tw.ReductionArguments("sum", SQUARE, array(4096), axis=0),
    "reduce/argmax": lambda: tw.ReductionArguments("argmax", ODD, array(4096, dtype="int64"), axis=1),
    "reduce/softmax": lambda: rows("softmax", 32768, 4096),
    "reduce/softmax-long": lambda: rows("softmax", 1024, 131072),
    "reduce/softmax-odd": lambda: rows("softmax", 4096, 50257),
    "reduce/rms-norm": lambda: rows("rms_norm", 32768, 4096, weight=array(4096), eps=1e-6),
    "reduce/layer-norm": lambda: rows("layer_norm", 131072, 768, weight=array(768), bias=array(768), eps=1e-5),
    "reduce/cross-entropy": lambda: tw.ReductionArguments(
        "cross_entropy", array(2048, 128256), array(2048), axis=1, target=array(2048, dtype="int64"), ignore_index=-100
    ),
    "quantize/float8": lambda: tw.QuantizeArguments(SQUARE, quantized(SQUARE.shape, FLOAT8, BLOCK_ROW)),
    "quantize/blocks": lambda: tw.QuantizeArguments(SQUARE, quantized(SQUARE.shape, FLOAT8, BLOCK)),
    "quantize/int4": lambda: tw.QuantizeArguments(SQUARE, quantized(SQUARE.shape, "int4", BLOCK_ROW, True)),
    "quantize/rms-norm": lambda: tw.QuantizeArguments(
        SQUARE, quantized(SQUARE.shape, "int8", ROW), norm="rms_norm", weight=array(4096), eps=1e-6
    ),
    "quantize/dequantize": lambda: tw.QuantizeArguments(quantized(SQUARE.shape, "int4", BLOCK_ROW), SQUARE),
    "pointwise/add": lambda: tw.ElementwiseArguments(SQUARE, SQUARE, SQUARE),
    "pointwise/add-row": lambda: tw.ElementwiseArguments(SQUARE, array(4096), SQUARE),
    "pointwise/gelu": lambda: tw.ElementwiseArguments(array(1 << 27), out=array(1 << 27), function=tw.math.gelu),
    "pointwise/transpose": lambda: tw.ElementwiseArguments(SQUARE.T, out=SQUARE),
    "pointwise/fill": lambda: tw.FillArguments(array(1 << 32), 1.5),
}
