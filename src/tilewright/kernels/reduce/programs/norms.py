"""Softmax, LayerNorm and RMSNorm, and their gradients."""

from collections.abc import Callable
from typing import Any

from tilewright.kernels.reduce.reducers import SUM, exponentials, moments
from tilewright.kernels.reduce.row import Row, widened
from tilewright.lang import math


def softmax(row: Row, x: Any, out: Any) -> None:
    top, total = row.reduce(exponentials(row.exp), lambda x: x, x)
    share = 1 / total
    row.write(out, lambda x: row.exp(x - top) * share if row.coarse else row.exp(x - top) / total, x)


def log_softmax(row: Row, x: Any, out: Any) -> None:
    top, total = row.reduce(exponentials(row.exp), lambda x: x, x)
    log_total = math.log(total)
    row.write(out, lambda x: x - top - log_total, x)


def softmax_backward(row: Row, y: Any, grad: Any, out: Any) -> None:
    (total,) = row.reduce(SUM, lambda y, grad: y * grad, y, grad)
    row.write(out, lambda y, grad: y * (grad - total), y, grad)


def log_softmax_backward(row: Row, y: Any, grad: Any, out: Any) -> None:
    (total,) = row.reduce(SUM, lambda _, grad: grad, y, grad)  # naming y starts its loads too
    row.write(out, lambda y, grad: grad - row.exp(y) * total, y, grad)


def _affine(x: Any, weight: Any, bias: Any = None) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _centred(x: Any, mean: Any) -> Any:
    return x if mean is None else x - mean


def _rstd(row: Row, squares: Any, eps: Any) -> Any:
    variance = squares * (1 / row.size.to(squares.dtype)) + eps  # the division is done while the loads are under way
    return math.coarse_rsqrt(variance) if row.coarse else math.rsqrt(variance)


def layer_norm(row: Row, x: Any, weight: Any, bias: Any, eps: Any, out: Any, means: Any, rstds: Any) -> None:
    _, mean, squares = row.reduce(moments(corrected=not row.coarse), lambda x: x, x)
    rstd = _rstd(row, squares, eps)
    row.write(out, lambda x, weight, bias: _affine((x - mean) * rstd, weight, bias), x, weight, bias)
    row.put(means, mean)
    row.put(rstds, rstd)


def add_rms_norm(row: Row, x: Any, residual: Any, weight: Any, eps: Any, out: Any, summed: Any, rstds: Any) -> None:
    """What is normalized is the sum as it is stored."""
    stored = (x if summed is None else summed).dtype

    def added(x: Any, residual: Any) -> Any:
        return x if residual is None else widened((x + residual).to(stored))

    def results(x: Any, residual: Any, weight: Any) -> tuple[Any, Any]:
        return _affine((total := added(x, residual)) * rstd, weight), total

    (squares,) = row.reduce(SUM, lambda x, residual: added(x, residual) ** 2, x, residual)
    rstd = _rstd(row, squares, eps)
    row.write((out, summed), results, x, residual, weight)
    row.put(rstds, rstd)


def rms_norm(row: Row, x: Any, weight: Any, eps: Any, out: Any, rstds: Any) -> None:
    add_rms_norm(row, x, None, weight, eps, out, None, rstds)


def norm_backward(row: Row, x: Any, grad: Any, mean: Any, rstd: Any, weight: Any, more: Any, out: Any) -> None:
    def terms(x: Any, grad: Any, weight: Any) -> tuple[Any, ...]:
        grad = _affine(grad, weight)
        return (grad * _centred(x, mean), grad)[: 1 + (mean is not None)]

    def result(x: Any, grad: Any, weight: Any, more: Any) -> Any:
        return _affine(_centred(_affine(grad, weight), drift) - _centred(x, mean) * slope, rstd, more)

    totals = row.reduce(SUM, terms, x, grad, weight)
    slope, drift = totals[0] / row.size * rstd * rstd, None if mean is None else totals[1] / row.size
    row.write(out, result, x, grad, weight, more)


def norm_parameters_backward(row: Row, x: Any, grad: Any, mean: Any, rstd: Any, out: Any, bias: Any) -> None:
    def terms(x: Any, grad: Any, mean: Any, rstd: Any) -> tuple[Any, ...]:
        return (_centred(x, mean) * rstd * grad, grad)[: 1 + (bias is not None)]

    for output, total in zip((out, bias), row.reduce(SUM, terms, x, grad, mean, rstd), strict=False):
        row.put(output, total)


PROGRAMS: dict[str, Callable[..., None]] = {
    program.__name__: program
    for program in (
        softmax,
        log_softmax,
        softmax_backward,
        log_softmax_backward,
        layer_norm,
        rms_norm,
        add_rms_norm,
        norm_backward,
        norm_parameters_backward,
    )
}
