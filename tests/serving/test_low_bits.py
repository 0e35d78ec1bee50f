import functools
import pathlib
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.stats
from jax import lax

import autoprec
from autoprec._serving import codes, decoding
from tests.formats.reference import bf16, error, normal
from tests.serving import release_0_2
from tests.serving.test_for_inference import MESH, ROUNDINGS, SPELLINGS, assert_same, shapes

pytestmark = pytest.mark.filterwarnings("error::autoprec.AutocastWarning")

FIXTURES = pathlib.Path(__file__).parent / "fixtures/weights_0_2"
X, W = normal((3, 64), (64, 64))


def unpacked(weight, length):
    """Reads 4 bits as the manual describes them. The summed axis is last."""
    kind = "nf4" if "nf4_scales" in weight else "int4"
    values, scales = (np.asarray(weight[key]) for key in sorted(weight, key="values".__ne__))
    nibbles = np.stack([values % 16, values // 16], -1).reshape(*values.shape[:-1], -1)
    return bf16(codes.LEVELS[kind][nibbles] * np.float32(scales).repeat(32, -1))[..., :length]


def bits_of(weights):
    return {name: 8 * x["values"].nbytes / x["values"].size for name, x in weights.items()}


def test_the_levels_of_nf4_are_quantiles():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    below, above = (scipy.stats.norm.ppf(np.linspace(0.5, edge, n)) for n in (8, 9))
    np.testing.assert_allclose(codes.LEVELS["nf4"], [*-below[:0:-1], *above] / above[-1], atol=1e-6)


@pytest.mark.parametrize("bits", ["int4", "nf4"])
@pytest.mark.parametrize("length", [64, 45])
def test_two_values_take_a_byte_and_round_better_than_by_their_maximum(bits, length):
    w = W[:length] * np.float32([1e-20, 1e20, 0, 1] * 16)
    serve, weights = autoprec.for_inference(lambda w, x: x @ w, "bf16", bits)(w, X[:, :length])
    assert sum(x.nbytes for x in weights.values()) == 64 * 64 * 4.5 / 8
    found = unpacked(weights, length).T
    plain, levels = W[:32, 3::4], codes.LEVELS[bits] / codes.LEVELS[bits][-1]
    peak = np.abs(plain).max(0)
    naive = levels[np.abs(plain[..., None] / peak[:, None] - levels).argmin(-1)] * peak
    assert error(found[:32, 3::4], plain) < 0.95 * error(naive, plain)
    assert all(error(found[:, i::4], w[:, i::4]) < 0.1 for i in (0, 1)) and not found[:, 2].any()
    got, exact = serve(weights, X[:, :length]), np.float64(bf16(X[:, :length])) @ found
    # The products are exact, so only the order of a float32 sum is left.
    assert all(error(got[:, i::4], exact[:, i::4]) < 1e-6 for i in (0, 1, 3))
    w[3, 0], w[3, 1] = np.inf, np.nan
    weights = autoprec.for_inference(lambda w, x: x @ w, "bf16", bits)(w, X[:, :length])[1]
    assert np.isnan(unpacked(weights, length)[:2, 3]).all()


def on_the_grid(w):
    """Each value is 0 or the same power of two, so any grouping stores it exactly."""
    return np.float32(np.asarray(w) > 0) / 2


@pytest.mark.parametrize("name", SPELLINGS)
def test_packed_weights_follow_any_move(name):
    fn, w, x = SPELLINGS[name][0], on_the_grid(SPELLINGS[name][1]), X[:, :8]
    serve, weights = autoprec.for_inference(fn, "bf16", "nf4")(w, x)
    assert weights["values"].dtype == jnp.uint8
    assert_same(serve, weights, fn, "bf16", w, x, tolerance=ROUNDINGS)


def by_rows(w, x):
    specs = {"in_specs": (jax.P("x"), jax.P(None, "x")), "out_specs": jax.P()}
    return jax.shard_map(lambda w, x: lax.psum(x @ w, "x"), mesh=MESH, **specs)(w, x)


DOTS = {
    "right": (lambda w, x: x @ w, (64, 48)),
    "transposed": (lambda w, x: x[0] @ w.T, (45, 64)),
    "left": (lambda w, x: w[:, :] @ x[:, :50].T, (48, 50)),
    "heads": (lambda w, x: jnp.einsum("bhd,hdk->kb", x.reshape(3, 2, 32), w), (2, 32, 40)),
    "a stack": (lambda w, x: jnp.tanh(x @ w[1]) @ w[(x[0, 0] > 0) * 1], (2, 64, 64)),
    "cut": (lambda w, x: x[:, :40] @ w[24:], (64, 48)),
    "by rows": (by_rows, (64, 48)),
}


@pytest.mark.parametrize("name", DOTS)
@pytest.mark.parametrize("way", [(None, "cpu"), ("int8", "cpu"), ("nf4", "cpu"), ("nf4", "gpu")])
def test_a_few_rows_are_multiplied_in_place(name, way, monkeypatch):
    monkeypatch.setattr(decoding, "LARGE", 1)
    monkeypatch.setattr(decoding, "_PIECE", 512)
    if way[1] == "gpu":
        choose = lambda *xs, cpu, default, cuda=None: (cuda or default)(*xs)  # noqa: E731
        monkeypatch.setattr(lax, "platform_dependent", choose)
    fn, w = DOTS[name][0], on_the_grid(*normal(DOTS[name][1]))
    serve, weights = autoprec.for_inference(fn, "bf16", way[0])(w, X)
    mark = "platform_index" if way[1] == "cpu" else "reduce["
    assert mark in str(jax.make_jaxpr(serve)(weights, X)) or (way[1], name) == ("gpu", "cut")
    assert_same(serve, weights, fn, "bf16", w, X, tolerance=ROUNDINGS)


@pytest.mark.parametrize("bits", [None, "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_cpu_copies_no_transposed_weight(bits, rows):
    w, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8192, 2048), (rows, 2048)))
    serve, weights = autoprec.for_inference(lambda w, x: x @ w.T, "bf16", bits)(w, x)
    memory = jax.jit(serve).lower(weights, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < w.size


def adapted(base, adapters, x):
    def layer(x, p):
        w, (a, b) = p
        return x + jax.nn.gelu(x @ (w + a @ b)), None

    x = lax.scan(
        layer, x @ adapters[0][0] @ adapters[1][0] @ base["first"], (base["all"], adapters)
    )
    return jnp.mean(x[0] ** 2)


@pytest.mark.parametrize(("bits", "policy"), [("int4", "bf16"), ("int8", "fp16"), ("nf4", "fp8")])
def test_gradients_reach_adapters_and_no_wide_weight_is_saved(bits, policy):
    first, stack, a, b, x = normal((256, 256), (2, 256, 256), (2, 256, 2), (2, 2, 256), (4, 256))
    base, adapters = (
        {"first": on_the_grid(first) / 8, "all": on_the_grid(stack) / 64},
        (a / 16, b / 16),
    )
    policy = autoprec.FP8(min_size=4) if policy == "fp8" else policy
    serve, weights = autoprec.for_inference(adapted, policy, bits)(base, adapters, x)
    saved = jax.eval_shape(lambda w: jax.vjp(lambda p: serve(w, p, x), adapters)[1], weights)
    assert {y.dtype.itemsize for y in jax.tree.leaves(saved) if y.size >= 256 * 128} == {1}
    found, exact = (
        jax.jit(jax.grad(f, 1))(w, adapters, x)
        for f, w in ((serve, weights), (autoprec.autocast(policy)(adapted), base))
    )
    assert error(found, exact) < (ROUNDINGS if bits != "nf4" else 0.05)  # Or an FP8 rounding flips.


def scores(p, tokens, *, head):
    """The last hidden state has outliers, as a language model's has."""
    hidden = jnp.tanh(8 * p["table"][tokens] @ p["up"]).at[:, :2].set(128)
    return head(hidden, p)


HEADS = {
    "tied": lambda h, p: jax.nn.log_softmax(h @ p["table"].T),
    "returned": lambda h, p: h @ p["head"],
    "sampled and fed back": lambda h, p: (
        (y := h @ p["head"]) + (p["table"][y.argmax(-1)] @ p["up"]).sum()
    ),
    "a few classes": lambda h, p: h @ p["head"][:, :5],
    "picked by a matmul": lambda h, p: jnp.einsum(
        "bv,bv->", jax.nn.log_softmax(h @ p["head"]), jnp.eye(16, 256)
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_stays_in_16_bits(name):
    table, up = normal((256, 64), (64, 64))
    table[:, :2] = -2.4 + table[:, :2] / 25
    params, tokens = (
        {"table": bf16(table / 8), "up": up / 8, "head": bf16(table.T / 8)},
        np.arange(16),
    )

    def fn(p, tokens):
        return scores(p, tokens, head=HEADS[name])

    serve, weights = autoprec.for_inference(fn, "bf16", "fp8")(params, tokens)
    assert weights["table" if name == "tied" else "head"]["values"].dtype == jnp.bfloat16
    assert weights["up"]["values"].dtype == jnp.float8_e4m3fn
    if name == "tied":
        assert np.abs(jax.jit(serve)(weights, tokens) - jax.jit(fn)(params, tokens)).mean() < 0.05
        assert "a head stays in 16 bits" in str(
            autoprec.explain(serve, argnums=None)(weights, tokens)
        )


def test_a_rule_keeps_a_layer_in_16_bits_and_a_last_layer_is_no_head():
    def fn(p, x):
        with jax.named_scope("ruled"):
            x = jnp.tanh(x @ p["ruled"])
        return jnp.tanh(x @ p["up"]) @ p["down"]

    params, policy = (
        {"ruled": W, "up": W[:, :40], "down": W[:40]},
        autoprec.get_policy("bf16", modules={"ruled": "bf16"}),
    )
    weights = autoprec.for_inference(fn, policy, "int8")(params, X)[1]
    assert bits_of(weights) == {"ruled": 16, "up": 8, "down": 8}
    assert autoprec.for_inference(fn, policy, "int4")(params, X)[1]["ruled"].dtype == jnp.bfloat16


def test_a_large_embedding_takes_8_bits_beside_4():
    def fn(p, ids):
        return jnp.tanh(p["table"][ids] + p["small"][ids]) @ p["w"]

    params = {"table": normal((2**14, 64))[0], "small": W, "w": on_the_grid(W)}
    serve, weights = autoprec.for_inference(fn, "bf16", "nf4")(params, np.arange(3))
    assert weights["table"]["scales"].shape == (2**14, 1) and weights["small"] is W
    assert_same(serve, weights, fn, "bf16", params, np.arange(3), tolerance=ROUNDINGS)


def test_parameters_are_loaded_one_at_a_time():
    alive, most = set(), []

    class OnDisk:
        shape, dtype = W.shape, W.dtype

        def __array__(self, dtype=None, copy=None):
            array = W.copy()
            alive.add(id(array))
            weakref.finalize(array, alive.discard, id(array))
            most.append(len(alive))
            return array

    def fn(p, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), p, x)

    lazy, plain = (
        autoprec.for_inference(fn, "bf16", "int4")(p, X)[1] for p in ([OnDisk()] * 16, [W] * 16)
    )
    assert len(most) == 16 and max(most) < 8  # JAX lets go of an argument a little late.
    jax.tree.map(np.testing.assert_array_equal, lazy, plain)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_4_bits_shard_save_and_export(kind, tmp_path):
    def fn(p, x):
        last = {"out_sharding": jax.P()} if kind == jax.sharding.AxisType.Explicit else {}
        return jnp.dot(jnp.tanh(x @ p[0]), p[1], **last)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        params = jax.device_put([on_the_grid(W)] * 2, [jax.P(None, "x"), jax.P("x")])
        serve, weights = autoprec.for_inference(fn, "bf16", "nf4")(params, X)
        assert [w["values"].sharding.shard_shape((64, 32)) for w in weights] == [(16, 32), (64, 8)]
        assert_same(serve, weights, fn, "bf16", params, X, tolerance=ROUNDINGS)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "weights", weights)
            checkpointer.wait_until_finished()
            like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in params]
            serve, template = autoprec.for_inference(fn, "bf16", "nf4")(like, X)
            loaded = checkpointer.restore(tmp_path / "weights", template)
        rows = "b" if kind == jax.sharding.AxisType.Auto else 3  # Or JAX cannot call any export.
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 64"), jnp.float32)
        exported = jax.export.export(jax.jit(serve))(loaded, batch)
        np.testing.assert_array_equal(exported.call(loaded, X), jax.jit(serve)(weights, X))
        with pytest.raises(ValueError, match="'0/scales' is missing"):
            autoprec.for_inference(fn, "bf16", "int4")(like, X)[0](weights, X)


def test_the_8_bit_weights_of_version_0_2_give_its_logits():
    pickled, logits = pickle.loads((FIXTURES / "weights_and_logits.pickle").read_bytes())
    args = shapes(release_0_2.PARAMS), release_0_2.TOKENS
    prepared = {kind: release_0_2.prepare(kind)(*args) for kind in release_0_2.KINDS}
    with ocp.StandardCheckpointer() as checkpointer:
        where = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
        template = {
            k: jax.tree.map(lambda x: x.update(sharding=where), x[1]) for k, x in prepared.items()
        }
        restored = checkpointer.restore(FIXTURES / "orbax", template)
    for kind, (serve, _) in prepared.items():
        for weights in pickled[kind], restored[kind]:
            assert error(jax.jit(serve)(weights, args[1]), logits[kind]) < 2**-8


@pytest.mark.parametrize("shape", [(3, 3, 3, 32), (3, 3, 7, 32), (3, 3, 9, 32), (3, 3, 40, 0)])
def test_short_axes_are_not_padded_beyond_16_bits(shape):
    def layer(w, x):
        return jnp.tanh(jnp.tensordot(x, w, 3))

    w, x = normal(shape, (16, *shape[:3]))
    serve, weights = autoprec.for_inference(layer, autoprec.Policy("bf16", by_use=False), "int4")(
        w, x
    )
    assert sum(part.nbytes for part in jax.tree.leaves(weights)) <= 2 * w.size
    assert serve(weights, x).shape == (16, shape[3])


@pytest.mark.parametrize("kind", codes.LEVELS)
def test_4_bits_that_could_overflow_float16_are_refused(kind):
    prepare = autoprec.for_inference(lambda w, x: jnp.tanh(x @ w), "fp16", kind)
    serve, weights = prepare(jnp.clip(W * 3e4, -52000, 52000), X)
    assert jnp.isfinite(serve(weights, X / 1000)).all()
    with pytest.raises(ValueError, match="float16 cannot hold"):
        prepare(jnp.clip(W * 3e4, -65000, 65000), X)
