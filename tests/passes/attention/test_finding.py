"""What is found to be attention, what a kernel is asked for, and why anything stays written out."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from tests import jaxprs
from tests.optional import nnx
from tests.passes.attention import cases
from tests.passes.attention.cases import ARGS, between, hide, softmax_of
from tests.passes.attention.checks import notes


def under(attention, compute="bf16", **options):
    return autoprec.autocast(autoprec.get_policy(compute, attention=attention, **options))


def kernel_calls(fn, *args):
    """Returns the operands' types and the options of each call that a kernel gets."""
    calls = []

    def kernel(q, k, v, **options):
        calls.append({"q": jax.typeof(q), "k": jax.typeof(k), **options})
        return q

    jaxprs.trace(under(kernel)(fn), *args)
    return calls


@pytest.mark.parametrize(
    "name",
    ["by hand", "logsumexp", "where=", "divided late", "merged heads", "keys first", "numpy mask"],
)
def test_a_causal_mask_is_known_by_its_value(name):
    [call] = kernel_calls(cases.FOR_KERNELS[name][0], *ARGS)
    assert call.keys() == {"q", "k", "scale", "is_causal"}
    assert (call["q"].shape, call["q"].dtype) == (cases.Q.shape, jnp.bfloat16)


def test_repeated_keys_are_passed_once():
    [call] = kernel_calls(cases.repeated, *ARGS)
    assert (call["q"].shape[2], call["k"].shape[2]) == (4, 2)
    assert call["scale"] == pytest.approx(cases.D**-0.5)


def test_a_changed_numpy_mask_is_read_again():
    mask, seen = np.tri(cases.T, dtype=bool), []

    def kernel(q, k, v, *, local_window_size=None, **_):
        seen.append(local_window_size)
        return q

    attend = under(kernel)(softmax_of(lambda s, *_: hide(s, mask)))
    for _ in range(2):
        jaxprs.trace(attend, *ARGS)
        mask &= ~np.tri(cases.T, k=-3, dtype=bool)
    assert seen == [None, (2, 0)]


def haiku(x):
    layer = hk.transform(lambda x: hk.MultiHeadAttention(2, 4, w_init=jnp.zeros)(x, x, x))
    return layer.apply(layer.init(jax.random.key(0), x), None, x)


def linen(x):
    return nn.MultiHeadDotProductAttention(2).init_with_output(jax.random.key(0), x)[0]


def flax_nnx(x):
    return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))(x)


def equinox(x):
    return jax.vmap(eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0)))(x, x, x)


@pytest.mark.parametrize("layer", [haiku, linen, flax_nnx, equinox])
def test_each_framework(layer):
    calls = kernel_calls(layer, jnp.ones((3, 5, 8)))
    assert {call["q"].shape for call in calls} == {(3, 5, 2, 4)}


def test_equal_layers_share_a_trace():
    def layers(q, k, v):
        for _ in range(3):
            q = cases.dpa(q, k, v) @ jnp.ones((cases.D, cases.D))
        return q

    assert len(kernel_calls(layers, *ARGS[:3])) <= 2  # The first layer's queries are an argument.


WRITTEN = {
    "over the queries": (
        between(lambda s, *_: jax.nn.softmax(s, -2)),
        "mixes the rows of different queries",
    ),
    "rolled rows": (softmax_of(lambda s, *_: jnp.roll(s, 1, -2)), "mixes the rows"),
    "a threshold": (softmax_of(cases.top_k), "another op reads its scores"),
    "a reverse rule": (
        softmax_of(lambda s, *_: jax.custom_gradient(lambda x: (x, jnp.sin))(s)),
        "cannot look into",
    ),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_near_misses_stay_written_out(name):
    attend, why = WRITTEN[name]
    [(kind, reason)] = notes(under("blockwise")(attend), *ARGS)
    assert kind == "declined"
    assert why in reason
    with pytest.raises(ValueError, match=f'attention="cudnn" cannot be had, because .*{why}'):
        jaxprs.trace(under("cudnn")(attend), *ARGS)


@pytest.mark.parametrize("name", cases.FOR_BLOCKS)
def test_cudnn_refuses_what_it_would_get_wrong(name):
    attend, why = cases.FOR_BLOCKS[name]
    with pytest.raises(ValueError, match=f'because .*{why}.* Use attention="auto"'):
        jaxprs.trace(under("cudnn")(attend), *ARGS)


def test_a_block_around_the_gradient_says_so():
    [(kind, reason)] = notes(
        under("blockwise")(jax.value_and_grad(lambda *args: jnp.sin(cases.dpa(*args)).sum())),
        *ARGS[:3],
    )
    assert (kind, reason) == (
        "declined",
        "the autocast block is around jax.grad or jax.jvp, not inside it",
    )


def test_weights_that_are_also_returned_are_reported():
    def attend(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        return weights @ v, weights

    report = autoprec.explain(under("blockwise")(attend))(*ARGS[:3])
    assert "written-out copy stays alive" in str(report)


def test_other_uses_of_exponentials_are_not_attention():
    def mlp(x, w):
        h = x @ w
        h = jax.nn.standardize(jnp.where(h > 0, h, jnp.exp(h) - 1)) @ w
        return jnp.einsum("te,ted->td", jax.nn.softmax(h), jnp.stack([x] * 8, 1))

    assert notes(under("cudnn")(mlp), jnp.ones((6, 8)), jnp.eye(8)) == []


def plain(q, k, v):
    return cases.dpa(q, k, v)


def capped(q, k, v):
    return jax.nn.softmax(jnp.tanh(q[:, :, 0] @ k[:, :, 0].mT)) @ v[:, :, 0]


def sine(q, k, v):
    return jax.nn.softmax(jnp.sin(q[:, :, 0] @ k[:, :, 0].mT)) @ v[:, :, 0]


@pytest.mark.filterwarnings("ignore:No matmul ran in")
@pytest.mark.parametrize(
    ("cast", "attend", "queries", "keys", "kind", "why"),
    [
        (under("auto"), plain, 256, 256, "fired", "cuDNN on a GPU that has it"),
        (under("auto", "fp8"), plain, 256, 256, "fired", "cuDNN on a GPU that has it"),
        (under("auto"), plain, 64, 64, "declined", "too small"),
        (under("cudnn"), plain, 1, 4096, "declined", "single query"),
        (under("auto"), plain, 64, 1500, "fired", "cuDNN on a GPU that has it"),
        (under("auto"), plain, 4, 2**15, "declined", 'attention="cudnn" or "blockwise" fuses it'),
        (under("auto"), capped, 512, 512, "fired", "It gets a soft cap"),
        (under("auto"), sine, 512, 512, "declined", "too short to gain from blocks"),
        (under("auto"), sine, 2048, 2048, "fired", "cuDNN cannot take it: it applies sin"),
        (under("written"), plain, 256, 256, "declined", "the policy says"),
        (
            under("auto", autoprec.FP8(batched=True, min_size=16)),
            plain,
            256,
            256,
            "declined",
            "scales span",
        ),
        (under("blockwise", recompute=False), plain, 8, 8, "fired", "as the policy asks"),
    ],
)
def test_the_choice_and_its_reason(cast, attend, queries, keys, kind, why):
    q, k = (jax.ShapeDtypeStruct((2, n, 4, 64), jnp.float32) for n in (queries, keys))
    [note] = notes(cast(attend), q, k, k)
    assert note[0] == kind
    assert why in note[1]


def test_attention_that_stays_written_is_not_called_a_loss_head():
    q, k = (jax.ShapeDtypeStruct((32, n, 6, 64), jnp.float32) for n in (64, 1500))
    report = autoprec.explain(under("written")(plain))(q, k, k)
    assert [line.name for line in report.declined] == ["attention"]


@pytest.mark.parametrize("name", ["head mask", "gated rows", "image"])
def test_more_than_the_plain_form_reaches_a_kernel(name):
    [call] = kernel_calls(cases.FOR_KERNELS[name][0], *ARGS)
    assert "mask" not in call and call["q"].shape[1] == call["k"].shape[1]


def test_weights_that_are_copied_are_still_attention():
    assert kernel_calls(between(lambda s, *_: jnp.array(jax.nn.softmax(s))), *ARGS)


def test_without_recompute_nothing_is_fused_unasked():
    q = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.float32)
    assert notes(under("auto", recompute=False)(plain), q, q, q) == []


def test_float32_is_fused_only_when_asked():
    q = jax.ShapeDtypeStruct((2, 2048, 4, 64), jnp.float32)
    assert notes(under("auto", "f32")(plain), q, q, q) == []
    assert notes(under("blockwise", "f32")(plain), q, q, q)[0][0] == "fired"
    with pytest.raises(ValueError, match="not both in bf16"):
        notes(under("cudnn", "f32")(plain), q, q, q)
    scoped = jax.named_scope("exact")(plain)
    assert notes(under("cudnn", modules={"exact": "f32"})(scoped), q, q, q) == []


def test_eager_code_warns_that_it_cannot_take_the_route():
    with pytest.warns(autoprec.AutocastWarning, match="takes effect only under jax.jit"):
        under("cudnn")(jnp.matmul)(cases.BIAS, cases.BIAS)


def test_a_kernel_must_return_one_array():
    with pytest.raises(ValueError, match="must return one array of the queries' shape"):
        jaxprs.trace(under(lambda q, k, v, **_: (q, k))(plain), *ARGS[:3])
