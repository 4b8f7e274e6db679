"""`grad`, `vmap` and `shard_map`, alone and inside one another."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import tilewright as tw

from support.jax_arrays import assert_trees_close, lowered, normal
from support.matmuls import refused


def ours(x, w, bias):
    return tw.linear(tw.rms_norm(x), w, bias, activation="silu")


@jax.jit
def theirs(x, w, bias):
    return jax.nn.silu(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w.T + bias)


def gradients(function):
    return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


def mapped(function):
    return jax.vmap(function, (0, None, None))


def scanned(function):
    return lambda x, w, bias: jax.lax.scan(lambda x, _: (function(x, w, bias), None), x, length=2)[0]


def branched(function):
    return lambda x, w, bias: jax.lax.cond(bias[0] < 9, function, lambda x, *_: x, x, w, bias)


TRANSFORMATIONS = {
    "grad": gradients,
    "grad of jit": lambda f: gradients(jax.jit(f)),
    "grad of checkpoint": lambda f: jax.jit(gradients(jax.checkpoint(f))),
    "grad of scan": lambda f: jax.jit(gradients(scanned(f))),
    "grad of cond": lambda f: jax.jit(gradients(branched(f))),
    "grad of vmap": lambda f: jax.jit(gradients(mapped(f))),
    "vmap of grad": lambda f: jax.jit(mapped(gradients(f))),
    "vmap of vmap": lambda f: mapped(mapped(f)),
    "vmap of an inner axis": lambda f: jax.jit(jax.vmap(f, (1, None, 1), 2)),
    "jacrev": lambda f: jax.jit(jax.jacrev(f, 2)),
    "a frozen weight": lambda f: jax.jit(jax.grad(lambda x, w, bias: f(x, w, bias).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_layer(name):
    arrays = normal(2, 4, 16), normal(16, 16), normal(16, 4) if "inner" in name else normal(16)
    assert_trees_close(TRANSFORMATIONS[name](ours)(*arrays), jax.jit(TRANSFORMATIONS[name](theirs))(*arrays))


def test_the_gradient_of_a_vmap_is_that_of_one_call():
    text = lowered(gradients(mapped(ours)), normal(2, 4, 16), normal(16, 16), normal(16))
    assert (text.count("@tilewright"), text.count("while")) == (4, 0)


def test_attention_folds_a_vmap_into_its_batch():
    def attend(q, k, mask, lengths):
        return tw.attention(q, k, k, mask=mask, kv_lengths=lengths)

    q, k, mask, lengths = normal(3, 2, 2, 8, 8), normal(2, 1, 12, 8), normal(3, 8, 12), jnp.array([12, 5])
    folded = jax.vmap(attend, (0, None, 0, None))
    expected = jnp.stack([attend(q[i], k, mask[i], lengths) for i in range(3)])
    assert_trees_close(folded(q, k, mask, lengths), expected)
    assert "while" not in lowered(folded, q, k, mask, lengths)


def test_a_mapped_scalar_promotes_as_a_scalar():
    scale = tw.elementwise(lambda x, s: x * s)
    x, factors = normal(8, dtype="bfloat16"), normal(3)
    found = jax.vmap(scale, (None, 0))(x, factors)
    assert found.dtype == jnp.bfloat16
    assert_trees_close(found, jnp.stack([scale(x, s) for s in factors]), 0)


@pytest.mark.parametrize("transformation", [jax.jit, lambda f: jax.jit(jax.grad(lambda *x: f(*x).sum(), (0, 1, 2)))])
def test_the_users_functions(transformation):
    scaled = tw.elementwise(lambda factor, x, shift: factor * tw.math.tanh(x + shift))

    def fused(x, w, scale):
        gated = tw.linear(x, w, gate=lambda g, u: tw.math.sigmoid(g) * u)
        return tw.matmul(scaled(2.0, gated, scale), w[:8], epilogue=lambda acc, s: acc * s, epilogue_args=(scale,))

    def plain(x, w, scale):
        g, u = jnp.split(x @ w.T, 2, axis=-1)
        return 2 * jnp.tanh(jax.nn.sigmoid(g) * u + scale) @ w[:8] * scale

    arguments = normal(4, 16), normal(16, 16), 0.5
    assert_trees_close(transformation(fused)(*arguments), transformation(plain)(*arguments))


def test_the_gradient_of_a_residual_is_that_of_the_result():
    def pulled_back(x, w, skip, gradient):
        _, pullback = jax.vjp(
            lambda skip: tw.linear(x, w, epilogue=lambda acc, s: acc + s, epilogue_args=(skip,)), skip
        )
        return pullback(gradient)[0]

    arrays = normal(4, 16), normal(16, 16), normal(4, 16, seed=1), normal(4, 16, seed=2)
    assert_trees_close(pulled_back(*arrays), arrays[3], 0)
    assert "custom_call" not in lowered(pulled_back, *arrays)


def test_attention_with_a_learned_table_and_the_lse():
    def fused(q, k, table):
        out, lse = tw.attention(
            q, k, k, score_mod=lambda s, b, h, i, j, table: s + table[i - j + 7], score_args=(table,), return_lse=True
        )
        return out * lse[..., None]

    def plain(q, k, table):
        scores = q @ k.mT / 8**0.5 + table[jnp.arange(8)[:, None] - jnp.arange(8) + 7]
        return jax.nn.softmax(scores) @ k * jax.nn.logsumexp(scores, -1, keepdims=True)

    arrays = normal(1, 2, 8, 8), normal(1, 1, 8, 8), normal(15)
    assert_trees_close(jax.jit(gradients(fused))(*arrays), jax.jit(gradients(plain))(*arrays))


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradient_of_a_vmap_of_linear_cross_entropy(reduction):
    def fused(x, w, bias, target):
        return tw.linear_cross_entropy(x, w, target, bias=bias, reduction=reduction)

    def plain(x, w, bias, target):
        losses = jnp.where(target < 0, 0, -jax.nn.log_softmax(x @ w.T + bias)[jnp.arange(4), target % 24])
        return losses if reduction == "none" else losses.sum() / (target >= 0).sum()

    x, w, bias, target = normal(2, 4, 16), normal(24, 16), normal(24), jnp.array([[3, -100, 23, 0], [1, 2, 3, 4]])
    assert_trees_close(fused(x[0], w, bias, target[0]), plain(x[0], w, bias, target[0]))
    found, expected = (jax.jit(gradients(jax.vmap(f, (0, None, None, 0))))(x, w, bias, target) for f in (fused, plain))
    assert_trees_close(found, expected)


def test_the_input_of_a_matmul_with_quantized_weights():
    x, weight = normal(4, 32), tw.quantize(normal(16, 32), tw.QuantFormat("int8", (1, -1)))
    found = jax.jit(jax.grad(lambda x, weight: tw.linear(x, weight).sum()))(x, weight)
    assert_trees_close(found, jnp.ones((4, 16)) @ weight.dequantize())
    with refused(RuntimeError, r"^weight\.scales needs a gradient"):
        jax.grad(lambda weight: tw.linear(x, weight).sum(), allow_int=True)(weight)


def test_an_unused_result_and_a_result_with_no_gradient():
    def loss(x, residual):
        _, summed = tw.add_rms_norm(x, residual)
        return summed[0, tw.argmax(x[0])]

    x = normal(4, 16)
    expected = jnp.zeros_like(x).at[0, x[0].argmax()].set(1)
    assert_trees_close(jax.jit(jax.grad(loss, (0, 1)))(x, x), (expected, expected))


def test_stop_gradient_may_follow_a_call_that_has_no_gradient():
    def rounded(x):
        return tw.quantize(x, tw.QuantFormat("int8", (1, -1))).dequantize()

    x = normal(4, 16)
    assert_trees_close(jax.grad(lambda x: (x * jax.lax.stop_gradient(rounded(x))).sum())(x), rounded(x))
    with refused(RuntimeError, "needs a gradient, and dequantizing has none"):
        jax.grad(lambda x: rounded(x).sum())(x)


def test_refusals_of_gradients():
    x, w = normal(4, 16), normal(16, 16)

    def loss(x):
        return (tw.linear(x, w) ** 2).sum()

    def paged(x):
        return tw.attention(x[None, None], w[None, None], w[None, None], block_table=jnp.zeros((1, 1), int)).sum()

    for words, function in [
        ("reverse mode only", lambda x: jax.jvp(loss, (x,), (x,))),
        ("reverse mode only", jax.jit(jax.jacfwd(loss))),
        ("block_table.*use jax.lax.stop_gradient", jax.grad(paged)),
        ("no second derivative", jax.grad(lambda x: jax.grad(loss)(x).sum())),
        ("^x needs a gradient, and conv has none", jax.grad(lambda x: tw.conv(x, w[:, :4, None]).sum())),
    ]:
        with refused(RuntimeError, words):
            function(x)


@pytest.fixture
def mesh(device):
    return functools.partial(jax.make_mesh, (len(jax.devices(device)),), ("rows",), devices=jax.devices(device))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_a_shared_weight(mesh, check_vma):
    arrays, specs = (normal(8, 4, 16), normal(16, 16), normal(16)), (P("rows"), P(), P())
    mesh = mesh((jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=P("rows"), check_vma=check_vma)
    assert_trees_close(sharded(*arrays), theirs(*arrays))
    assert_trees_close(jax.jit(gradients(sharded))(*arrays), jax.jit(gradients(theirs))(*arrays))
    assert "all-gather" not in jax.jit(sharded).lower(*arrays).compile().as_text()


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_arrays_outside_shard_map_are_gathered(mesh, kind):
    x, w, bias = normal(8, 4, 16), normal(16, 16), normal(16)
    expected = theirs(x, w, bias), jax.jit(gradients(theirs))(x, w, bias)
    with jax.set_mesh(mesh((getattr(jax.sharding.AxisType, kind),))):
        arrays = jax.device_put((x, w, bias), (P("rows"), P(), P()))
        assert_trees_close((ours(*arrays), jax.jit(gradients(ours))(*arrays)), expected)


@pytest.mark.exhaustive_on_host
def test_uncommitted_arrays_under_a_mesh(mesh):
    x, w, bias = normal(8, 4, 16), normal(16, 16), normal(16)
    with jax.set_mesh(mesh()):
        assert_trees_close(ours(x, w, bias), theirs(x, w, bias))
        assert_trees_close(gradients(ours)(x, w + 0, bias), jax.jit(gradients(theirs))(x, w, bias))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("fmt", "shape", "spec", "is_whole"),
    [
        (tw.QuantFormat("int8", (16, 16)), (32, 24), P("rows"), True),
        (tw.QuantFormat("int8", (16, 16)), (24, 32), P("rows"), False),
        (tw.QuantFormat("int4", (1, 32)), (4, 48), P(None, "rows"), False),
        (tw.QuantFormat("int4", (1, 32)), (4, 63), P(None, "rows"), False),
    ],
)
def test_shard_map_splits_a_quantized_only_between_blocks(mesh, fmt, shape, spec, is_whole):
    values, scales = jnp.ones(fmt.values_shape(shape), fmt.storage.name), normal(*fmt.scales_shape(shape))
    q = tw.Quantized(values, scales, fmt, shape=shape, dtype="float32")
    specs, mesh = jax.tree.map(lambda _: spec, q), mesh((jax.sharding.AxisType.Auto,))
    split = jax.jit(jax.shard_map(tw.Quantized.dequantize, mesh=mesh, in_specs=(specs,), out_specs=spec))
    if is_whole:
        assert_trees_close(split(q), q.dequantize(), 0)
    else:
        with refused(ValueError, "split or joined inside a block"):
            split(q)


def test_a_loop_over_a_batch_is_compiled_once(caplog):
    looped, x, w = jax.vmap(tw.rms_norm), normal(2, 4, 16), normal(2, 16)
    first = looped(x, w)
    with jax.log_compiles():
        assert_trees_close(looped(x, w), first, 0)
    assert not caplog.records
