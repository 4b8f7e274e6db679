"""The ways to speed a Hugging Face model up, and a process that takes a model's steps in one of them.

Each such process runs this module.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.bench import models
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.children import serve
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS
from tilewright.runtime import builds

COMPILED, TORCHAO, TAKEOVER, LIGER = "torch.compile", "torchao", "takeover", "Liger"
FLOAT8 = "-float8"  # This ends the name of a case that runs its matmuls in FP8.

_SAMPLED = 8191
_MOST_COMPILES = 64  # The cases of one process share functions, which must not fall back to eager.


def is_installed(contestant: str) -> bool:
    """Says whether the package of torchao or of Liger is there."""
    return importlib.util.find_spec({TORCHAO: "torchao", LIGER: "liger_kernel"}[contestant]) is not None


def equip(library: PyTorch, model: Any, contestant: str, float8: bool = False, backend: str = "inductor") -> bool:
    """Changes the model, and for our own contestants also the process. It is false if Liger lacks the model."""
    torch, base = library.torch, model.get_base_model() if hasattr(model, "peft_config") else model
    if contestant == LIGER:
        liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
        if (apply := liger.MODEL_TYPE_TO_APPLY_LIGER_FN.get(base.config.model_type)) is not None:
            apply(model=base)
        return apply is not None
    if contestant == TORCHAO:
        convert = importlib.import_module("torchao.float8").convert_to_float8_training
        convert(model, module_filter_fn=lambda _, name: name != "lm_head")
    if contestant in (COMPILED, TORCHAO):
        torch.compiler.config.recompile_limit = _MOST_COMPILES
        # To compile the whole model is slower, because transformers then gives attention a dense mask.
        for layer in next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList)):
            layer.compile(backend=backend, dynamic=False)
        base.loss_function = torch.compile(base.loss_function, backend=backend, dynamic=False)
        return True
    if contestant == OURS:
        importlib.import_module("tilewright.transformers").optimize_(model, float8=float8)
    # On the host the takeover would decline toy sizes.
    importlib.import_module("tilewright.torch").enable(device=library.device, force=not library.on_gpu)
    return True


class Contestant:
    """One case under one contestant. A suite calls the public methods from its own process, in their order here."""

    def __init__(self, device: str, case: str, name: str, backend: str = "inductor") -> None:
        self._library, self._name, self._float8, self._backend = PyTorch(device), name, case.endswith(FLOAT8), backend
        self._family, _, self._mode = case.removesuffix(FLOAT8).partition("-")
        self.step: Any = None
        models.model_class(self._family)

    def compile(self) -> bool:
        """Steps through a shallow model, which needs the same kernels in less memory. It is false for no contest."""
        with contextlib.suppress(self._library.out_of_memory):  # The whole model's first step then does the rest.
            if not self._build(shallow=True):
                return False
            self.step()
        self.leave()
        return True

    def start(self, steps: int) -> list[float]:
        """Builds the model and takes its first steps. Returns a sample of the first one's gradients or logits."""
        self._build(shallow=False)
        results = [self.step()]
        sample = self._sample(self.step.mean_gradients() if self._mode == "train" else results)
        del results
        builds.finish()  # Substitutes run until the best kernels are compiled.
        for _ in range(steps - 1):
            self.step()
        gc.collect()
        self._library.synchronize()
        if self._library.on_gpu:
            self._library.torch.cuda.reset_peak_memory_stats()
        return sample

    def turn(self, steps: int) -> float:
        """Returns the microseconds for each of these steps."""
        return models.microseconds_per_step(self._library, self.step, steps)

    def peak_bytes(self) -> int:
        """Returns the most of the GPU's memory that PyTorch had allocated during the turns."""
        return int(self._library.torch.cuda.max_memory_allocated())

    def losses(self) -> list[float]:
        """Returns the loss of each step, or none for inference."""
        return [float(x) for x in self.step.losses] if self._mode == "train" else []

    def leave(self) -> None:
        """Frees the model's memory."""
        builds.finish()
        self.step = None
        gc.collect()
        self._library.torch.cuda.empty_cache()

    def _build(self, shallow: bool) -> bool:
        if self._name in (OURS, TAKEOVER):
            importlib.import_module("tilewright.torch").disable()  # All contestants must start from the same weights.
        model, batch = models.build(self._library, self._family, shallow)
        takes_part = equip(self._library, model, self._name, self._float8, self._backend)
        self.step = models.STEPS[self._mode](self._library.torch, model, batch)
        return takes_part

    def _sample(self, tensors: Sequence[Any]) -> list[float]:
        stride = sum(x.numel() for x in tensors) // _SAMPLED | 1
        return list(self._library.torch.cat([x.flatten()[::stride].float() for x in tensors]).tolist())


class Worker:
    """Passes requests on to the contestant of the case that it has entered. A fault ends only that case."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make, self._title = make, ""
        self._contestant: Any = None

    def enter(self, case: str, name: str, *others: Any) -> None:
        """Leaves the present case, and makes the contestant of another."""
        self.leave()
        self._title = f"{case}, {name}"
        with self._titled_errors():
            self._contestant = self._make(case, name, *others)

    def stay_in(self, case: str, name: str) -> None:
        """Enters the case unless it is the present one."""
        if self._contestant is None or self._title != f"{case}, {name}":
            self.enter(case, name)

    def leave(self) -> None:
        """Has the contestant free what it holds."""
        if self._contestant is not None:
            self._contestant.leave()
        self._contestant = None

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            with self._titled_errors():
                return getattr(self._contestant, method)(*arguments)

        return call

    @contextlib.contextmanager
    def _titled_errors(self) -> Iterator[None]:
        try:
            yield
        except WrongResultError:
            raise
        except Exception:
            raise WrongResultError(f"{self._title}: {traceback.format_exc(limit=-6)}") from None


if __name__ == "__main__":
    serve(Worker(functools.partial(Contestant, sys.argv[1])))
