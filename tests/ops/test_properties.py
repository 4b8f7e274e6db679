"""Every operator against float64, on drawn sizes, dtypes, settings and layouts. The draws are the same in every run."""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from support.operators import OPERATORS
from support.placement import DENSE, LAYOUTS, Layout, bits
from support.trials import Trial, operators

axes = st.sets(st.integers(0, 3), max_size=2).map(lambda x: tuple(sorted(x)))
any_layout = st.builds(
    Layout,
    order=st.permutations(range(4)).map(tuple),
    step=st.sampled_from([1, 1, 2, 3]),
    multiple=st.sampled_from([1, 16]),
    padding=st.sampled_from([0, 1, 8, 16]),
    offset=st.sampled_from([0, 1, 4, 16]),
    flipped=axes,
    repeated=st.just(()) | axes,
    far=st.just(False),  # a dozen such arrays would fill a GPU
)
# The quick kernels need most arrays aligned.
layouts = st.sampled_from([DENSE, LAYOUTS["pitched"]]) | st.sampled_from(list(LAYOUTS.values())) | any_layout
sizes = st.sampled_from([32, 64, 96, 128, 256]) | st.integers(1, 9) | st.integers(1, 260)
batches = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def explore(name, device, examples):
    @seed(name)
    @settings(
        max_examples=examples + 1,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # each step of shrinking would compile
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        shape = data.draw(st.tuples(sizes, sizes, sizes), label="m, n, k")
        dtype, batch = (
            data.draw(st.sampled_from(OPERATORS[name].dtypes), label="dtype"),
            data.draw(batches, label="batch"),
        )
        shared, choices = (
            data.draw(st.none() | layouts, label="all"),
            data.draw(st.none() | st.integers(0, 2**16), label="seed"),
        )
        layout = shared or (lambda array: data.draw(layouts, label=array))
        trial = Trial(name, device, shape, layout=layout, dtype=dtype, batch=batch, seed=choices)
        trial.run(data.draw(st.sampled_from(["torch", "numpy"] if device == "cpu" else ["torch"]), label="library"))

    check()


@operators(cpu="typical", simulator="typical")
def test_a_few_draws(everywhere, name):
    explore(name, everywhere, 2)


@operators(cpu="exhaustive", simulator="exhaustive", gpu="exhaustive")
def test_many_draws(everywhere, name):
    explore(name, everywhere, 20)


@pytest.mark.parametrize("where", ["before", "between", "after", "input"])
def test_a_stray_byte_is_seen(where):
    trial = Trial("copy_", "cpu", layout=LAYOUTS["pitched"])
    trial.call()
    trial.check()
    x = trial.inputs["src"] if where == "input" else trial.outputs["out[0]"]
    start, (rows, columns), pitch = 4 * x.tensor.storage_offset(), x.tensor.shape, x.tensor.stride(0)
    x.memory[start + {"between": 4 * columns, "after": 4 * ((rows - 1) * pitch + columns)}.get(where, -1)] = 0
    with pytest.raises(AssertionError, match="memory around an array has changed"):
        trial.check()


@operators(gpu=None)
def test_one_wrong_or_unwritten_element_is_seen(everywhere, name):
    trial = Trial(name, everywhere)
    for x in trial.outputs.values():
        with pytest.raises(AssertionError):
            trial.check()
        trial.call()
        trial.check()
        values = x.read()
        last = (-1,) * values.ndim
        if values.itemsize == 1 or not values.is_floating_point():
            bits(values)[last] ^= 4
        else:
            values[last] += 1e-4 * values.abs().max() + 1e-4
        x.write(values)
    with pytest.raises(AssertionError):
        trial.check()
