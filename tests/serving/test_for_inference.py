import gc
import weakref

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax

import autoprec
from tests import jaxprs
from tests.formats.reference import E4M3, bf16, error, normal
from tests.optional import nnx

pytestmark = pytest.mark.filterwarnings("error::autoprec.AutocastWarning")

X, W, STACK = normal((3, 8), (8, 8), (2, 8, 8))
# 8-bit values are multiplied as they are, where autocast rounds each scaled one to bf16. A scale
# from another channel is off by tenths.
ROUNDINGS = 2**-6
MESH = jax.sharding.Mesh(jax.devices()[:2], "x")


def shapes(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def narrowed(weights):
    """The paths of the 16-bit leaves."""
    pairs = jax.tree.leaves_with_path(weights)
    return {
        jax.tree_util.keystr(p, simple=True, separator="/")
        for p, x in pairs
        if x.dtype.itemsize == 2
    }


def assert_same(serve, weights, fn, policy, params, *args, tolerance=0):
    """Bit for bit by default, from two programs in one compile."""
    arrays, static = eqx.partition(params, eqx.is_array)

    @jax.jit
    def both(weights, arrays, *args):
        return serve(weights, *args), autoprec.autocast(policy)(fn)(
            eqx.combine(arrays, static), *args
        )

    got, expected = both(weights, arrays, *args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(np.abs(b)))


def restored(weight):
    return np.asarray(weight["values"], np.float32) * np.asarray(weight["scales"])


def widest_copy(serve, weights, *args):
    """The size of the largest float32 array that a served program makes."""
    made = (
        v.aval for eqn, _ in jaxprs.walk(jaxprs.trace(serve, weights, *args)) for v in eqn.outvars
    )
    return max(aval.size for aval in made if aval.dtype == jnp.float32)


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w.T / 3), None), x, w)[0]


def sharded(w, x):
    specs = {"in_specs": (jax.P(None, "x"), jax.P()), "out_specs": jax.P(None, "x")}
    return jax.shard_map(lambda w, x: x @ w, mesh=MESH, **specs)(w, x)


def gathered(w, x):
    specs = {"in_specs": (jax.P(None, "x"), jax.P()), "out_specs": jax.P("x")}
    layer = jax.shard_map(
        lambda w, x: x @ lax.all_gather(w, "x", axis=1, tiled=True), mesh=MESH, **specs
    )
    return layer(w, x)


# Each spelling, its weight, and the shape of that weight's scales.
SPELLINGS = {
    "plain": (lambda w, x: x @ w, W, (1, 8)),
    "left": (lambda w, x: jax.vmap(lambda v: w @ v)(x), W, (8, 1)),
    "heads": (lambda w, x: jnp.einsum("bd,hkd", x, w.T.reshape(2, 4, 8)), W, (1, 8)),
    "merged": (lambda w, x: jnp.tile(x, 2) @ w.reshape(16, 8), STACK, (1, 1, 8)),
    "split": (lambda w, x: [x @ part for part in jnp.split(w, 2, 1)], W, (1, 8)),
    "joined": (lambda w, x: x @ jnp.concatenate([w[0], w[1]], 1), STACK, (2, 1, 8)),
    "scan": (scanned, STACK, (2, 8, 1)),
    "transposed scan": (lambda w, x: scanned(w.transpose(2, 0, 1), x), STACK.T, (8, 1, 2)),
    "reshaped scan": (lambda w, x: scanned(w.reshape(2, 8, 8).mT, x), STACK.reshape(16, 8), (1, 8)),
    "loop": (
        lambda w, x: lax.fori_loop(0, 2 * (x[0, 0] < 9), lambda i, x: jnp.tanh(x @ w[i]), x),
        STACK,
        (2, 1, 8),
    ),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w), W, (1, 8)),
    "calls": (jax.jit(jax.checkpoint(lambda w, x: x @ w)), W, (1, 8)),
    "shard_map": (sharded, W, (1, 8)),
    "FSDP": (gathered, W, (1, 8)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 2])), STACK, (2, 1, 8)),
    "convolution": (
        lambda w, x: lax.conv(jnp.tile(x, 8).reshape(3, 8, 8), w, [1], "SAME"),
        STACK,
        (2, 1, 1),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_weight_is_found_however_it_reaches_its_matmul(name):
    fn, w, scales = SPELLINGS[name]
    serve, weights = autoprec.for_inference(fn, "bf16")(w, shapes(X))
    assert weights.dtype == jnp.bfloat16
    assert_same(serve, weights, fn, "bf16", w, X)
    serve, weights = autoprec.for_inference(fn, "bf16", weights="int8")(w, X)
    assert weights["values"].dtype == jnp.int8 and weights["scales"].shape == scales
    assert_same(serve, weights, fn, "bf16", restored(weights), X, tolerance=ROUNDINGS)


@pytest.mark.parametrize("bits", [None, "int8"])
def test_a_stack_of_scanned_layers_is_never_widened(bits):
    fn = jax.jit(lambda w, x: scanned(w.swapaxes(1, 2), x))
    serve, weights = autoprec.for_inference(fn, "bf16", bits)(shapes(STACK), X)
    assert widest_copy(serve, weights, X) == X.size


def test_what_is_read_wide_stays_as_it_is():
    def fn(p, x, ids):
        with jax.named_scope("head"):
            kept = x @ p["ruled"]
        return (
            (x * p["gain"]) @ p["w"] + p["bias"] + kept + p["table"][ids],
            jnp.dot(x, p["precise"], precision="highest"),
            x @ p["normed"] / jnp.linalg.norm(p["normed"]),
            x @ p["augmented"][:-1] + p["augmented"][-1],
            x @ p["packed"][0] * p["packed"][ids[0], 0],
            x @ (2 * p["scaled"]),
            (x @ p["returned"], p["returned"]),
            lax.scan(lambda w, _: (w + 1, x @ w), p["carried"], length=2)[1],
            x @ p["one_channel"],  # For one row this is a sum, which is float32.
        )

    names = "w", "ruled", "table", "precise", "normed", "scaled", "returned", "carried", "unused"
    params = dict.fromkeys(names, W) | {"gain": W[0], "bias": W[1], "one_channel": W[:, :1]}
    params |= {"augmented": STACK.reshape(16, 8)[:9], "packed": STACK, "count": np.arange(3)}
    policy = autoprec.get_policy("fp16", modules={"head": "f32"}, activation_dtype="fp16")
    serve, weights = autoprec.for_inference(fn, policy)(params, X, np.arange(3))
    assert narrowed(weights) == {"w"} and weights["w"].dtype == jnp.float16
    assert_same(serve, weights, fn, policy, params, X[:1], np.arange(1))


@pytest.mark.parametrize("bits", [None, "int8"])
def test_a_tied_embedding_is_narrowed(bits):
    def fn(table, ids):
        return jnp.tanh(jnp.take(table, ids, axis=0)) @ table.T

    ids = np.array([1, 5, 99])  # The last is out of range, and gives NaN.
    serve, weights = autoprec.for_inference(fn, "bf16", bits)(W, ids)
    assert weights["scales"].shape == (8, 1) if bits else weights.dtype == jnp.bfloat16
    assert_same(
        serve,
        weights,
        fn,
        "bf16",
        bf16(restored(weights) if bits else W),
        ids,
        tolerance=ROUNDINGS if bits else 0,
    )


@pytest.mark.parametrize(("bits", "dtype", "top"), [("int8", jnp.int8, 127), ("fp8", E4M3, 448)])
def test_each_output_channel_has_its_own_scale(bits, dtype, top):
    w = W * np.float32([1, 1e-6, 1e6, 0, 1, 1, 1, 1])
    w[0, 4] = np.inf
    serve, weights = autoprec.for_inference(lambda w, x: x @ w, "bf16", bits)(w, X)
    assert weights["values"].dtype == dtype
    spare = weights["scales"][0, :3] / (np.abs(w[:, :3]).max(0) / top)  # FP8 picks in an octave.
    assert (spare > 1 - 1e-6).all() and (spare < (2 if bits == "fp8" else 1 + 1e-6)).all()
    out = np.asarray(jax.jit(serve)(weights, X))
    assert all(error(out[:, i], X @ w[:, i]) < 0.08 for i in range(3))  # e4m3 has three bits.
    assert not out[:, 3].any() and not np.isfinite(out[:, 4]).any()


def test_a_head_is_found_inside_a_chunked_loss():
    def fn(w, x):
        return jax.nn.logsumexp(x @ w, axis=-1).mean()

    w, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 2**15), (2**13, 8)))
    serve, weights = autoprec.for_inference(fn, "bf16", "int8")(w, x)
    assert weights["scales"].shape == (1, 2**15)
    assert "loss_head" in jaxprs.deferred(jaxprs.trace(serve, weights, x))


def test_a_custom_derivative_rule_survives():
    @jax.custom_jvp
    def layer(w, x):
        return x @ w

    layer.defjvp(lambda primals, tangents: (layer(*primals), 3 * tangents[1]))
    serve, weights = autoprec.for_inference(layer, "bf16", "int8")(W, X)
    assert (jax.jit(jax.grad(lambda x: serve(weights, x).sum()))(X) == 3).all()


def test_a_16_bit_checkpoint_keeps_its_types():
    def fn(p, x):
        return x @ p["w"] * p["gain"]

    params, x = {"w": jnp.bfloat16(W), "gain": jnp.bfloat16(W[0])}, jnp.bfloat16(X)
    serve, weights = autoprec.for_inference(fn, "bf16", "int8")(params, x)
    assert weights["gain"] is params["gain"]
    assert_same(
        serve,
        weights,
        fn,
        "bf16",
        params | {"w": jnp.bfloat16(restored(weights["w"]))},
        x,
        tolerance=ROUNDINGS,
    )


def test_every_framework():
    def filled(make):
        """Random parameters with no initialiser to compile."""
        tree = eqx.filter_eval_shape(make)
        is_shape = lambda x: isinstance(x, jax.ShapeDtypeStruct)  # noqa: E731
        return jax.tree.map(lambda x: jnp.asarray(*normal(x.shape)) if is_shape(x) else x, tree)

    key = jax.random.key(0)
    haiku = hk.without_apply_rng(
        hk.transform(lambda x: hk.LayerNorm(-1, True, True)(hk.Linear(8)(x)))
    )
    linen = nn.Sequential([nn.Dense(8), nn.LayerNorm()])
    for fn, make, expected in [
        (haiku.apply, lambda: haiku.init(key, X), {"linear/w"}),
        (linen.apply, lambda: linen.init(key, X), {"params/layers_0/kernel"}),
        (lambda m, x: m(x), lambda: nnx.Linear(8, 8, rngs=nnx.Rngs(0)), {"kernel/value"}),
        (
            lambda m, x: jax.vmap(m)(x),
            lambda: eqx.nn.MLP(8, 8, 8, 1, key=key),
            {"layers/0/weight", "layers/1/weight"},
        ),
    ]:
        params = filled(make)
        serve, weights = autoprec.for_inference(fn, "bf16")(params, X)
        assert narrowed(weights) == expected
        assert_same(serve, weights, fn, "bf16", params, X[:1])
        assert type(weights) is dict and "CustomNode" not in str(jax.tree.structure(weights))


def test_shardings_orbax_and_export(tmp_path):
    def fn(p, x, *, power):
        return (x @ p["layers"][0] @ p["layers"][1]) ** power

    specs = [jax.P(None, "x"), jax.P("x", None)]
    params = {"layers": [jax.device_put(W, jax.NamedSharding(MESH, spec)) for spec in specs]}
    prepare = autoprec.for_inference(fn, "bf16", "fp8")
    serve, weights = prepare(params, X, power=2)
    assert [w["values"].sharding.spec for w in weights["layers"]] == specs
    assert [w["scales"].sharding.shard_shape((1, 8)) for w in weights["layers"]] == [(1, 4), (1, 8)]
    expected = jax.jit(lambda w, x: serve(w, x, power=2))(weights, X)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", weights)
        checkpointer.wait_until_finished()
        # A server starts from shapes alone.
        template = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
        )
        serve, template = prepare(template, X, power=2)
        loaded = checkpointer.restore(tmp_path / "weights", template)
    assert jax.tree.map(lambda x: x.sharding, loaded) == jax.tree.map(lambda x: x.sharding, weights)

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda w, x: serve(w, x, power=2)))(loaded, any_batch)
    np.testing.assert_array_equal(exported.call(loaded, X), expected)


def test_serve_lets_the_parameters_go():
    w = jnp.asarray(W)
    alive = weakref.ref(w)
    serve, weights = autoprec.for_inference(lambda w, x: x @ w, "bf16")(w, X)
    del w
    gc.collect()
    assert alive() is None and serve(weights, X).shape == X.shape


def test_a_weight_beyond_the_range_of_fp16_is_refused():
    params = {"w": np.where(np.eye(*W.shape), 1e5, W).astype(np.float32)}
    with pytest.raises(ValueError, match=r"'w' holds a value of 100000.*'bf16'"):
        autoprec.for_inference(lambda p, x: x @ p["w"], "fp16")(params, X)
    serve, weights = autoprec.for_inference(lambda p, x: x @ p["w"], "bf16")(params, X)
    assert np.isfinite(serve(weights, X)).all()


def test_mistakes_are_named():
    def fn(p, x, exact=False):
        return jnp.dot(x, p["w"], precision="highest" if exact else None)

    with pytest.raises(ValueError, match=r"weights='int2'.*'int8', 'fp8'"):
        autoprec.for_inference(fn, "bf16", weights="int2")
    with pytest.raises(TypeError, match="no array in the parameters"):
        autoprec.for_inference(fn, "bf16")(object(), X)
    with pytest.warns(autoprec.AutocastWarning, match="left every parameter as it is"):
        autoprec.for_inference(fn, "bf16x3", "int8")({"w": W}, X)

    serve, weights = autoprec.for_inference(fn, "bf16")({"w": W}, X)
    with pytest.raises(ValueError, match="'w' is float32, not bfloat16"):
        serve({"w": W}, X)
    with pytest.raises(ValueError, match="'w' is missing"):
        serve({}, X)
    with pytest.raises(ValueError, match="'w' is read in more than"):
        serve(weights, X, exact=True)


def test_a_change_in_place_is_not_lost_in_silence():
    def fn(model, x):
        model.bias[...] += 1
        return model(x)

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    with pytest.raises(ValueError, match="changes 'bias/value' in place"):
        autoprec.for_inference(fn, "bf16")(model, X)
