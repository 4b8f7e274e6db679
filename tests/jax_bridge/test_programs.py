"""What reaches XLA under `jit`, and how the recorded launches run on its buffers."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilewright as tw
import tilewright.jax
from tilewright.arrays.frameworks.placeholders import Buffer
from tilewright.runtime.programs import _lodged

from support.catalog_kernels import registered
from support.jax_arrays import assert_trees_close, lowered, normal, operands_of_calls
from support.matmuls import options, refused


def test_views_reach_the_kernels_with_no_copy():
    def attend(attention, qkv):
        q, k, v = jnp.split(qkv.reshape(2, 24, 6, 8).swapaxes(1, 2), 3, axis=1)
        return attention(q, k, v).swapaxes(1, 2).reshape(2, 24, 16)

    def ours(qkv, w):
        return tw.matmul(attend(tw.attention, qkv), w.T)

    qkv, w = normal(2, 24, 48), normal(8, 16)
    expected = attend(lambda q, k, v: jax.nn.softmax(q @ k.mT / 8**0.5) @ v, qkv) @ w.T
    assert_trees_close(jax.jit(ours)(qkv, w), expected)
    of_attention, of_matmul = operands_of_calls(ours, qkv, w)
    assert (of_attention, of_matmul[1]) == (["%arg0"], "%arg1")
    assert f"{of_matmul[0]} = stablehlo.custom_call" in lowered(ours, qkv, w)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1, 4:12, 16:],
        lambda x: x[0, ::2, 3:19],
        lambda x: x[:, :, 5],
        lambda x: x.transpose(1, 0, 2).reshape(32, 32),
        lambda x: x[:, :8].reshape(2, 16, 16)[1].T,
    ],
)
def test_any_view_gives_the_right_elements(view):
    x = normal(2, 16, 32)
    assert_trees_close(jax.jit(lambda x: tw.matmul(view(x), view(x).T))(x), view(x) @ view(x).T)


def test_a_temporary_lies_in_a_result_that_is_not_begun():
    x, early, late, large, small, last = (Buffer(0, nbytes, False) for nbytes in (64, 64, 32, 48, 32, 16))
    steps = [[x, large, small], [large, small, early], [early, last], [last, late]]
    assert _lodged(steps, [x, early, late], [early, late]) == {small: late}


def test_a_result_in_another_memory_order():
    x, w = normal(2, 5, 6, 8), normal(4, 3, 3, 8)
    found = jax.jit(lambda x, w: tw.conv(x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2)))(x, w)
    layouts = "NHWC", "OHWI", "NCHW"
    assert_trees_close(found, jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layouts))


def test_an_epilogue_with_traced_scalars_and_several_results():
    def fused(a, b, scale):
        return tw.matmul(a, b, epilogue=lambda acc, s, t: (acc * s + t, acc > 0), epilogue_args=(scale, 2))

    a, b, compiled = normal(8, 16), normal(16, 8), jax.jit(fused)
    for scale in (0.5, -3.0):
        assert_trees_close(compiled(a, b, scale), (a @ b * scale + 2, a @ b > 0))


def test_a_function_keeps_what_it_captured_when_it_was_called():
    def scaled(a, b):
        results = []
        for factor in (2.0, 3.0):
            results.append(tw.matmul(a, b, epilogue=lambda acc: acc * factor))  # noqa: B023
        return results

    a, b = normal(8, 16), normal(16, 8)
    assert_trees_close(jax.jit(scaled)(a, b), [a @ b * 2, a @ b * 3])


def test_options_hold_as_they_were_when_the_call_was_traced():
    def inside(a):
        with options(allow_tf32=True):
            return tw.linear(a, a)

    def name_of(function):
        with tw.simulate():
            return lowered(function, jax.ShapeDtypeStruct((128, 128), "float32")).split("name0")[1].split("}")[0]

    with options(allow_tf32=True):
        outside = name_of(lambda a: tw.linear(a, a))
    assert name_of(inside) == outside != name_of(lambda a: tw.linear(a, a))


def test_empty_arrays():
    def loss(a, b):
        return tw.matmul(a, b).sum()

    for m, k in ((0, 16), (8, 0)):
        a, b = normal(m, k), normal(k, 8)
        assert_trees_close(jax.jit(tw.matmul)(a, b), a @ b)
        assert_trees_close(jax.jit(jax.grad(loss, (0, 1)))(a, b), (jnp.zeros_like(a), jnp.zeros_like(b)))


def test_float64_and_the_default_integer():
    assert jax.jit(tw.argmax)(normal(8, 16)).dtype == jnp.int32
    with refused(TypeError, "float64.*jax_enable_x64"):
        jax.jit(lambda x: tw.sum(x, dtype="float64"))(normal(8, 16))
    with jax.enable_x64():
        x = normal(8, 16, dtype="float64")
        assert_trees_close(jax.jit(tw.softmax)(x), jax.nn.softmax(x), 1e-14)
        assert jax.jit(tw.argmax)(x).dtype == jnp.int64


def test_denormals_survive_on_xlas_threads():
    tiny = np.full((8, 16), 1e-40, np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: tw.sum(x, 1))(tiny), tw.sum(tiny, 1))


def test_values_that_the_host_cannot_check_are_treated_as_on_a_gpu():
    x, w = normal(8, 16), normal(2, 16, 8)
    found = jax.jit(tw.grouped_matmul)(x, w, jnp.array([-5, 1000]))
    assert_trees_close(found, x @ w[1])
    losses = jax.jit(lambda x, target: tw.cross_entropy(x, target, reduction="none"))(x, jnp.arange(8) * 3)
    np.testing.assert_array_equal(np.isnan(losses), np.arange(8) * 3 >= 16)


def test_quantized_is_a_pytree():
    fmt, x = tw.QuantFormat("int4", (1, 32), zero_points=True), normal(8, 63)
    layers = jax.jit(lambda w: tw.quantize(w, fmt))(normal(3, 16, 63))
    assert (layers.shape, layers.format) == ((3, 16, 63), fmt)
    assert jax.tree.map(lambda _, y: y, jax.tree.map(lambda _: 0, layers), layers).shape == (3, 16, 63)
    _, found = jax.lax.scan(lambda _, w: (None, tw.linear(x, w)), None, layers)
    assert_trees_close(found, x @ layers.dequantize().mT)


@pytest.mark.exhaustive_on_host
def test_hoppers_kernels_run_on_xlas_buffers():
    def loss(attention, q, k, v):
        return (attention(q, k, v).astype("float32") * normal(1, 2, 130, 64, seed=3)).sum()

    def reference(q, k, v):
        return jax.nn.softmax(jnp.where(jnp.tri(130, dtype=bool), q @ k.mT / 8, -jnp.inf)) @ v

    arrays = [normal(1, 2, 130, 64, dtype="bfloat16", seed=seed) for seed in range(3)]
    with tw.simulate(multiprocessors=2):
        found = jax.jit(jax.grad(lambda x: loss(lambda *x: tw.attention(*x, causal=True), *x)))(arrays)
    assert_trees_close(found, jax.grad(lambda x: loss(reference, *x))([x.astype("float32") for x in arrays]), 0.02)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cuda_graph_follows_its_buffers():
    def step(x, w):
        return jax.grad(lambda w: tw.linear(tw.rms_norm(x), w, activation="gelu").astype("float32").var())(w)

    in_graph = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
    sets = [(normal(256, 128, dtype="bfloat16", seed=i), normal(192, 128, dtype="bfloat16", seed=i)) for i in range(4)]
    assert_trees_close([in_graph(*arrays) for arrays in sets * 2], [plain(*arrays) for arrays in sets * 2], 0)


def test_a_kernel_that_launches_itself_is_refused():
    class SelfLaunching(tw.catalog.Kernel):
        operation = tw.GemmArguments

        @classmethod
        def generate_kernels(cls, args):
            yield cls(tw.KernelMetadata("own", cls, {}))

        def compile(self, args):
            return tw.Artifact()

        def execute(self, args, artifact, stream, workspace):
            raise AssertionError("the arrays have no memory")

    with registered(SelfLaunching), refused(ValueError, "launches itself from Python"):
        lowered(lambda a: tw.matmul(a, a, kernel="own"), normal(8, 8))


def test_refusals():
    a, b = normal(8, 16), normal(16, 8)
    for kind, words, function in [
        (ValueError, "cannot multiply", lambda a: tw.matmul(a, a)),
        (ValueError, "^out is read-only or immutable", lambda a: tw.matmul(a, b, out=a[:, :8])),
        (TypeError, "^x is a JAX tracer", tw.zero_),
        (TypeError, "b is from NumPy and a from JAX", lambda a: tw.matmul(a, np.asarray(b))),
        (TypeError, "epilogue_args", lambda a: tw.matmul(a, b, epilogue=lambda acc: acc + a[0, 0])),
        (TypeError, "^eps is of type", lambda a: tw.rms_norm(a, eps=a[0, 0])),
        (TypeError, r"^inputs\[1\] is of type dict", lambda a: tw.elementwise(lambda x, y: x)(a, {1: a, "2": a})),
    ]:
        with refused(kind, words):
            jax.eval_shape(function, a)
    with refused(ValueError, "^x has the symbolic shape"):
        jax.eval_shape(tw.softmax, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), "float32"))


def test_a_traced_python_float_does_not_widen_a_scalar():
    scaled = tw.elementwise(lambda x, factor: x * factor)
    assert jax.eval_shape(lambda x: jax.jit(scaled)(x, 2.0), normal(dtype="bfloat16")).dtype == jnp.bfloat16


CACHED = """
import sys
import jax, tilewright as tw

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
with jax.default_device(jax.devices(sys.argv[1])[0]):
    ones = jax.block_until_ready(jax.numpy.ones((16, 16)))
    for factor in map(float, sys.argv[2:]):
        hits.clear()
        result = jax.jit(lambda a: tw.matmul(a, a, epilogue=lambda acc: acc * factor))(ones)
        print(jax.device_get(result)[0, 0], any(hits))
"""


@pytest.mark.exhaustive_on_host
def test_the_compilation_cache_finds_the_same_program_and_no_other(tmp_path, device):
    (script := tmp_path / "cached.py").write_text(CACHED)
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run(*factors):
        return subprocess.check_output([sys.executable, script, device, *factors], env=os.environ | cache, text=True)

    assert run("2").split() == ["32.0", "False"]
    assert run("3", "2").split() == ["48.0", "False", "32.0", "True"]
