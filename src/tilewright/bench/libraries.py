"""The array libraries that make the inputs, and whose own operators are the peers."""

import abc
import contextlib
import importlib
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright import driver
from tilewright.base.errors import SetupError

INSTALL_CUDA_TORCH = "install a CUDA build of PyTorch (pip install 'torch>=2.11')"


class Library(abc.ABC):
    """One library on one device, with the dtype that is measured there."""

    name: str
    device: str
    dtype: str
    blas_name: str  # this names what computes the library's own matmuls
    mm: Callable[..., Any]
    add: Callable[..., Any]
    _module: Any
    out_of_memory: type[Exception] = MemoryError

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @abc.abstractmethod
    def with_dtype(self, dtype: str | None) -> "Library":
        """Returns the library on the same device, making arrays of another dtype. None keeps this one."""

    @contextlib.contextmanager
    def on_every_core(self) -> Iterator[None]:
        """Gives the library as many threads as Tilewright has, if it can be told."""
        yield

    @abc.abstractmethod
    def seed(self, label: str) -> None:
        """Restarts the random numbers. No two labels share data, so a stale result is never a right one."""

    @abc.abstractmethod
    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        """Returns a new array of normally distributed numbers."""

    @abc.abstractmethod
    def unwritten(self, *shape: int) -> Any:
        """Returns a new array of NaNs."""

    @abc.abstractmethod
    def widen(self, array: Any) -> Any:
        """Returns the array in float64, unless it holds indices."""

    def join(self, arrays: Sequence[Any]) -> Any:
        """Returns the rows of all the arrays."""
        return self._module.concatenate(list(arrays))

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        """Returns the linear layer, by the library's own operator if it has one."""
        return x @ weight.T + bias

    @abc.abstractmethod
    def gelu(self, x: Any, tanh: bool) -> Any:
        """Returns GELU in its tanh or its erf form."""

    @abc.abstractmethod
    def swiglu(self, x: Any) -> Any:
        """Returns SiLU of the left half of the columns, times the right half."""

    @abc.abstractmethod
    def copy(self, destination: Any, source: Any) -> Any:
        """Writes to `destination`, and returns it."""

    @abc.abstractmethod
    def zero(self, array: Any) -> Any:
        """Clears the array, and returns it."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the device."""

    def layer(self, m: int, n: int, k: int) -> tuple[Any, Any, Any]:
        """Returns an input, a weight and a bias, scaled so that the layer's output is of order one."""
        return self.normal(m, k), self.normal(n, k, scale=k**-0.5), self.normal(n)


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self, device: str, dtype: str | None = None) -> None:
        self.torch: Any = importlib.import_module("torch")
        self.device, self.mm, self.out_of_memory = device, self.torch.mm, self.torch.cuda.OutOfMemoryError
        self.dtype, self.blas_name = ("bfloat16", "cuBLAS") if self.on_gpu else ("float32", self.name)
        self.dtype = dtype or self.dtype
        self._generator = self.torch.Generator(device)
        self._kind = {"dtype": getattr(self.torch, self.dtype), "device": device}
        self._module, self.add, self.functional = self.torch, self.torch.add, self.torch.nn.functional

    def with_dtype(self, dtype: str | None) -> Library:
        return PyTorch(self.device, dtype or self.dtype)

    @contextlib.contextmanager
    def on_every_core(self) -> Iterator[None]:
        before = self.torch.get_num_threads()
        self.torch.set_num_threads(len(os.sched_getaffinity(0)))
        try:
            yield
        finally:
            self.torch.set_num_threads(before)

    def seed(self, label: str) -> None:
        self._generator.manual_seed(zlib.crc32(label.encode()))

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        return self.torch.empty(shape, **self._kind).normal_(0.0, scale, generator=self._generator)

    def indices(self, limit: int, *shape: int) -> Any:
        """Returns a new array of random integers below `limit`."""
        return self.torch.randint(limit, shape, generator=self._generator, device=self.device)

    def unwritten(self, *shape: int) -> Any:
        return self.torch.full(shape, math.nan, **self._kind)

    def widen(self, array: Any) -> Any:
        return array.double() if array.is_floating_point() else array

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.functional.linear(x, weight, bias)

    def gelu(self, x: Any, tanh: bool) -> Any:
        return self.functional.gelu(x, approximate="tanh" if tanh else "none")

    def swiglu(self, x: Any) -> Any:
        gate, up = x.chunk(2, dim=-1)
        return self.functional.silu(gate) * up

    def copy(self, destination: Any, source: Any) -> Any:
        return destination.copy_(source)

    def zero(self, array: Any) -> Any:
        return array.zero_()

    def synchronize(self) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize()


class NumPy(Library):
    name = blas_name = "NumPy"
    device, dtype = "cpu", "float32"

    def __init__(self) -> None:
        self.numpy: Any = importlib.import_module("numpy")
        self._module, self.mm, self.add = self.numpy, self.numpy.matmul, self.numpy.add
        self.seed("")

    def with_dtype(self, dtype: str | None) -> Library:
        if dtype not in (None, self.dtype):
            raise SetupError(f"NumPy is a peer only in {self.dtype}; for {dtype}, run: pip install 'torch>=2.11'")
        return self

    def seed(self, label: str) -> None:
        self._generator = self.numpy.random.default_rng(zlib.crc32(label.encode()))

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        return self._generator.standard_normal(shape, self.dtype) * scale

    def unwritten(self, *shape: int) -> Any:
        return self.numpy.full(shape, math.nan, self.dtype)

    def widen(self, array: Any) -> Any:
        return array.astype("float64")

    def gelu(self, x: Any, tanh: bool) -> Any:
        """NumPy has no erf, so that form goes through Python and is fit only for checking."""
        if tanh:
            return 0.5 * x * (1 + self.numpy.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + self.numpy.vectorize(math.erf, otypes=[x.dtype])(x * math.sqrt(0.5)))

    def swiglu(self, x: Any) -> Any:
        gate, up = self.numpy.split(x, 2, axis=-1)
        return gate / (1 + self.numpy.exp(-gate)) * up

    def copy(self, destination: Any, source: Any) -> Any:
        self.numpy.copyto(destination, source)
        return destination

    def zero(self, array: Any) -> Any:
        array.fill(0)
        return array


def library_named(name: str, device: str) -> Library:
    """Returns the library with this `name` and `device`. It leaves Tilewright's driver layer unloaded."""
    return PyTorch(device) if name == PyTorch.name else NumPy()


def cuda_library() -> Library:
    """Returns PyTorch on the first GPU."""
    needs = "on a GPU the peer is cuBLAS through PyTorch"
    instead = "or set CUDA_VISIBLE_DEVICES= to use the host"
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise SetupError(f"{needs}, which cannot be imported ({error}); {INSTALL_CUDA_TORCH}, {instead}") from None
    if not torch.cuda.is_available():
        raise SetupError(f"{needs}, and PyTorch {torch.__version__} sees no GPU; {INSTALL_CUDA_TORCH}, {instead}")
    return PyTorch("cuda")


def best_library() -> Library:
    """Returns PyTorch on the GPU if there is a GPU, and otherwise the host's library."""
    return cuda_library() if driver.device_count() else host_library()


def host_library() -> Library:
    """Returns PyTorch, or else NumPy, on the host."""
    try:
        return PyTorch("cpu")
    except (ImportError, OSError):
        return NumPy()
