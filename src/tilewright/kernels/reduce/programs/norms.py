"""These programs are softmax, LayerNorm and RMSNorm, and their gradients."""

from collections.abc import Callable

from tilewright.kernels.reduce.reducers import SUM, online_softmax, welford
from tilewright.kernels.reduce.row import Row, upcast
from tilewright.lang import Tensor, Value, math


def softmax(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, row_sum = row.reduce(online_softmax(row.exp), lambda x: x, x)
    inverse = 1 / row_sum
    row.write(out, lambda x: row.exp(x - row_max) * inverse if row.low_precision else row.exp(x - row_max) / row_sum, x)


def log_softmax(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, row_sum = row.reduce(online_softmax(row.exp), lambda x: x, x)
    log_sum = math.log(row_sum)
    row.write(out, lambda x: x - row_max - log_sum, x)


def softmax_backward(row: Row, y: Tensor, grad: Tensor, out: Tensor) -> None:
    (total,) = row.reduce(SUM, lambda y, grad: y * grad, y, grad)
    row.write(out, lambda y, grad: y * (grad - total), y, grad)


def log_softmax_backward(row: Row, y: Tensor, grad: Tensor, out: Tensor) -> None:
    (total,) = row.reduce(SUM, lambda _, grad: grad, y, grad)  # Naming y starts its loads too.
    row.write(out, lambda y, grad: grad - row.exp(y) * total, y, grad)


def _affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _centered(x: Value, mean: Value | None) -> Value:
    return x if mean is None else x - mean


def _rstd(row: Row, squares: Value, eps: Value) -> Value:
    variance = squares * (1 / row.size.to(squares.dtype)) + eps  # The division is done while the loads are in flight.
    return math.coarse_rsqrt(variance) if row.low_precision else math.rsqrt(variance)


def layer_norm(
    row: Row,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Value,
    out: Tensor,
    means: Tensor | None,
    rstds: Tensor | None,
) -> None:
    _, mean, squares = row.reduce(welford(corrected=not row.low_precision), lambda x: x, x)
    rstd = _rstd(row, squares, eps)
    row.write(out, lambda x, weight, bias: _affine((x - mean) * rstd, weight, bias), x, weight, bias)
    row.write_scalar(means, mean)
    row.write_scalar(rstds, rstd)


def add_rms_norm(
    row: Row,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: Value,
    out: Tensor,
    summed: Tensor | None,
    rstds: Tensor | None,
) -> None:
    """What is normalized is the sum as it is stored."""
    stored = (x if summed is None else summed).dtype

    def added(x: Value, residual: Value | None) -> Value:
        return x if residual is None else upcast((x + residual).to(stored))

    def results(x: Value, residual: Value, weight: Value) -> tuple[Value, Value]:
        return _affine((total := added(x, residual)) * rstd, weight), total

    (squares,) = row.reduce(SUM, lambda x, residual: added(x, residual) ** 2, x, residual)
    rstd = _rstd(row, squares, eps)
    row.write((out, summed), results, x, residual, weight)
    row.write_scalar(rstds, rstd)


def rms_norm(row: Row, x: Tensor, weight: Tensor | None, eps: Value, out: Tensor, rstds: Tensor | None) -> None:
    add_rms_norm(row, x, None, weight, eps, out, None, rstds)


def norm_backward(
    row: Row,
    x: Tensor,
    grad: Tensor,
    mean: Value | None,
    rstd: Value,
    weight: Tensor | None,
    more: Tensor | None,
    out: Tensor,
) -> None:
    def terms(x: Value, grad: Value, weight: Value) -> tuple[Value, ...]:
        grad = _affine(grad, weight)
        return (grad * x,) if mean is None else (grad * (x - mean), grad)

    def result(x: Value, grad: Value, weight: Value, more: Value) -> Value:
        return _affine(_centered(_affine(grad, weight), mean_grad) - _centered(x, mean) * slope, rstd, more)

    totals = row.reduce(SUM, terms, x, grad, weight)
    slope, mean_grad = totals[0] / row.size * rstd * rstd, None if mean is None else totals[1] / row.size
    row.write(out, result, x, grad, weight, more)


def norm_parameters_backward(
    row: Row, x: Tensor, grad: Tensor, mean: Tensor | None, rstd: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    def terms(x: Value, grad: Value, mean: Value, rstd: Value) -> tuple[Value, ...]:
        of_weight = _centered(x, mean) * rstd * grad
        return (of_weight,) if bias is None else (of_weight, grad)

    for output, total in zip((out, bias), row.reduce(SUM, terms, x, grad, mean, rstd), strict=False):
        row.write_scalar(output, total)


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
