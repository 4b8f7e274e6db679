"""What every operator owes: refusals that write nothing, no leak, few compiles, and PyTorch's bookkeeping."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.base.bounded import forget_choices

from support.matmuls import options, refused
from support.operators import OPERATORS
from support.placement import Layout, Placed
from support.trials import SIZES, Trial, flat, operators


@pytest.mark.parametrize("shift", [0, 16], ids=["same address", "shifted"])
@operators()
def test_an_output_over_another_array_is_right_or_refused(everywhere, name, shift):
    """The same layouts have run apart before."""
    names = list(Trial(name, everywhere).given())
    for first, second in itertools.combinations(names, 2):
        trial = Trial(name, everywhere)
        if second not in trial.outputs:
            continue
        trial.call()
        expected, arrays = trial.expected(), trial.inputs | trial.outputs
        memory = torch.zeros(sum(len(arrays[x].memory) for x in (first, second)), dtype=torch.uint8, device=everywhere)
        memory = memory[: len(memory) // 8 * 8]
        for x, offset in ((first, 0), (second, shift)):
            layout = Layout(offset=offset // arrays[x].tensor.itemsize * (arrays[first].tensor.nbytes > offset))
            moved = Placed(arrays[x].tensor, everywhere, layout, None, memory)
            (trial.inputs if x in trial.inputs else trial.outputs)[x] = moved
        if first in trial.inputs:
            trial.inputs[first].write(arrays[first].read())
        before = memory.clone()
        try:
            trial.call()
        except tw.Error as error:
            assert isinstance(error, ValueError) and "overlaps" in str(error)
            assert torch.equal(memory, before)
        else:
            trial.check(expected=expected)


@operators()
def test_an_expanded_output_is_refused(everywhere, name):
    trial = Trial(name, everywhere)
    for part, x in trial.outputs.items():
        if x.tensor.numel() > 1:
            with refused(ValueError, "has elements that overlap each other"):
                trial.call(trial.given() | {part: x.tensor.as_strided(x.tensor.shape, (0,) * x.tensor.ndim)})
    trial.assert_untouched()


def read_only(x):
    x.flags.writeable = False
    return x


DISGUISES = {
    "gradient": ("torch", lambda x: x.requires_grad_(), RuntimeError, "gradient"),
    "negated": ("torch", torch._neg_view, ValueError, "lazily negated"),
    "meta": ("torch", lambda x: x.to("meta"), ValueError, "is on meta"),
    "masked": ("numpy", np.ma.asarray, TypeError, "masked array"),
    "read-only": ("numpy", read_only, ValueError, "read-only"),
}
POSITIONS = "argmax", "argmin", "sample"


@pytest.mark.parametrize(
    ("name", "disguise"),
    [x for x in itertools.product(OPERATORS, DISGUISES) if x[0] not in POSITIONS or x[1] != "gradient"],
)
def test_an_array_that_is_more_than_its_memory_is_refused_on_a_warm_call(name, disguise):
    """A position has no gradient to lose."""
    trial, (library, change, builtin, words) = Trial(name, "cpu"), DISGUISES[disguise]
    trial.call(trial.given(library))
    trial.clear()
    for part, x in (trial.outputs if disguise == "read-only" else trial.inputs | trial.outputs).items():
        if x.tensor.is_floating_point() or disguise != "gradient":
            array = x.given(library)
            with refused(builtin, words):
                trial.call(trial.given(library) | {part: change(array.detach() if library == "torch" else array)})
    trial.assert_untouched()


@operators(gpu=None)
def test_inputs_may_be_read_only(everywhere, name):
    trial = Trial(name, everywhere)
    trial.call({part: read_only(x) if part in trial.inputs else x for part, x in trial.given("numpy").items()})
    trial.check()


@operators(lambda entry: entry.function not in (tw.zero_, tw.fill_), cpu=None)
def test_arrays_on_two_devices_are_refused(everywhere, name):
    trial = Trial(name, everywhere)
    trial.call()
    trial.clear()
    for part, x in trial.given().items():
        with refused(ValueError, "is on (cpu|cuda).* and .* on (cpu|cuda)"):
            trial.call(trial.given() | {part: x.cpu()})
    trial.assert_untouched()


@operators()
def test_a_write_fails_the_backward_pass_that_saved_the_output(everywhere, name):
    trial = Trial(name, everywhere)
    forget_choices()
    for _ in ("cold", "warm"):
        arrays = trial.given()
        before = {part: x._version for part, x in arrays.items()}
        saved = arrays[next(iter(trial.outputs))]
        loss = Saving.apply(torch.ones((), requires_grad=True), saved)
        trial.call(arrays)
        assert [x._version - before[part] for part, x in arrays.items()] == [part in trial.outputs for part in arrays]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(context, x, saved):
        context.save_for_backward(saved)
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * len(context.saved_tensors), None


@pytest.mark.parametrize("library", ["torch", "numpy"])
@operators(gpu="all")
def test_arrays_are_freed_at_once(everywhere, name, library):
    trial = Trial(name, "cpu" if library == "numpy" else everywhere)
    forget_choices()
    gc.disable()
    try:
        for new in (True, False, True, False):
            arrays = {part: x[...] for part, x in trial.given(library).items()}
            references = [weakref.ref(x) for x in (*arrays.values(), *flat(trial.call(arrays, new)))]
            del arrays
            assert not [x() for x in references if x() is not None]
    finally:
        gc.enable()


@operators()
def test_four_threads_make_the_first_call_at_once_and_a_new_thread_a_warm_one(everywhere, name):
    trials, barrier = [Trial(name, everywhere) for _ in range(5)], threading.Barrier(4)
    forget_choices()

    def work(trial):
        barrier.wait()
        trial.call()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, trials[:4]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trials[4].call).result()
    for trial in trials:
        trial.check()


def hidden(trial):
    """Zeroes the inputs, and returns what queues putting them back and clearing the outputs."""
    kept = [(x.memory, x.memory.clone()) for x in trial.inputs.values()]
    for memory, _ in kept:
        memory.zero_()
    torch.cuda.synchronize()
    return lambda: ([memory.copy_(saved) for memory, saved in kept], trial.clear())


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATORS)
def test_a_call_follows_the_work_on_the_current_stream(name):
    trial, side = Trial(name, "cuda"), torch.cuda.Stream()
    for new in (False, True):
        trial.call(new=new)  # or the compiler would outlast the pause
        restore = hidden(trial)
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            restore()
            result = trial.call(new=new)
        torch.cuda.synchronize()
        trial.check(result if new else None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATORS)
def test_a_captured_call_runs_only_when_replayed(name):
    trial = Trial(name, "cuda")
    for new in (False, True):
        restore, graph = hidden(trial), torch.cuda.CUDAGraph()
        trial.clear()
        forget_choices()
        with torch.cuda.graph(graph):
            result = trial.call(new=new)
        trial.assert_untouched()
        restore()
        graph.replay()
        trial.check(result if new else None)


@operators(cpu="exhaustive")
def test_every_number_of_rows_shares_a_few_kernels(everywhere, name, tmp_path):
    trials = [Trial(name, everywhere, (m, 32, 64)) for m in range(1, 601)]
    with options(cache_dir=tmp_path):
        for policy in ("allow", "error"):
            with options(on_compile=policy):
                forget_choices()
                for trial in trials:
                    trial.call()
    assert len(list(tmp_path.rglob("*.bin"))) <= 16
    for trial in trials[::7]:
        trial.check()


@operators(cpu="exhaustive")
def test_tuning_changes_no_result(everywhere, name, tmp_path):
    """An epilogue's argument is the output, so each extra launch on it would show."""
    trial = Trial(name, everywhere)
    if "skip" in trial.inputs:
        trial.outputs["out[0]"] = trial.inputs["skip"]
    with options(tuning_file=tmp_path / "tuning.json", autotune=True):
        for _ in range(2):
            expected = trial.expected()
            trial.call()
            trial.check(expected=expected)


@operators(lambda entry: entry.allocates, cpu="exhaustive")
def test_torch_compile_gives_eagers_results_and_strides(everywhere, name):
    torch.compiler.reset()
    entry = OPERATORS[name]
    compiled = torch.compile(
        lambda named: (entry.call or entry.function)(**named, out=None),
        backend="aot_eager",
        fullgraph=entry.traces,
        dynamic=True,
    )
    for rows in (SIZES[0], 40):
        trial = Trial(name, everywhere, (rows, *SIZES[1:]))
        trial.check(result := compiled(trial.arguments(trial.given())))
        assert [x.stride() for x in flat(result)] == [x.stride() for x in flat(trial.call(new=True))]
