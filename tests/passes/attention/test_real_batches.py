"""Padded and packed batches: what they give, and which kernel runs for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from tests.passes.attention import checks, real_batches
from tests.passes.attention.real_batches import (
    BATCHES,
    BIAS,
    MASKS,
    PASSED,
    PROVED_CAUSAL,
    K,
    Q,
    T,
    V,
    attend,
    keys,
    tri,
)
from tests.passes.attention.test_finding import kernel_calls

IDS = BATCHES["packed"]


@pytest.mark.parametrize(
    ("mask", "applied"), [("causal padding", "where"), ("flax", "chosen bias")]
)
def test_padded_and_packed_batches_reach_cudnn_without_an_array(mask, applied):
    real_batches.check(mask, applied, "cudnn")


def test_ampere_gets_lengths_for_padding_on_the_right_and_else_an_array():
    model = real_batches.model("padding", "where")
    runs = real_batches.compare(model, "cudnn", ["right", "left"], "8.0")
    assert {(x["sequences"], x["bias"]) for x in runs["right"]} == {(1, None)}
    assert {(x["sequences"], x["bias"]) for x in runs["left"]} == {(1, (2, 1, T, T))}


def test_one_padded_query_does_not_cost_the_batch_its_kernel():
    runs = []

    def kernel(q, k, v, **options):
        jax.debug.callback(lambda: runs.append(1))
        return jax.nn.dot_product_attention(q, k, v, **options)

    model = real_batches.model("padded queries", "subtracted")
    fused = autoprec.autocast(autoprec.get_policy("f32", attention=kernel))(model)
    args = Q, K, V, BATCHES["right"]
    checks.assert_close(jax.jit(fused)(*args), model(*args), 1e-5)
    jax.effects_barrier()
    assert runs == [1]


@pytest.mark.parametrize("applied", real_batches.APPLIED)
@pytest.mark.parametrize("mask", ["product", "minimum", "negated", "flax"])
def test_causality_is_known_however_it_was_combined(mask, applied):
    [call] = kernel_calls(real_batches.model(mask, applied), Q, K, V, IDS)
    assert mask in PROVED_CAUSAL and call["is_causal"]


NOT_CAUSAL = {
    "a prefix": lambda ids: tri() | (ids == 1)[:, None, None],
    "a sum": lambda ids: tri(int) + ids[:, None, None],
    "a choice": lambda ids: jnp.where(ids[0, 0] > 0, tri(), True),
    "moved": lambda ids: jnp.arange(T)[:, None] + ids[0, 0] >= jnp.arange(T),
    "the other way": lambda ids: tri().T & keys(ids),
    "negated": lambda ids: ~(tri() & keys(ids)),
    "either": lambda ids: tri() ^ keys(ids),
    "wrapped around": lambda ids: (tri(int) * ids[:, None, None] + 256).astype(jnp.int8) + 1,
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_a_mask_that_may_show_later_keys_is_not_causal(name):
    [call] = kernel_calls(lambda *xs: attend(*xs[:3], NOT_CAUSAL[name](xs[3])), Q, K, V, IDS)
    assert "is_causal" not in call


@pytest.mark.parametrize("passed", PASSED)
@pytest.mark.parametrize("mask", ["constant", "numpy", "product"])
def test_a_mask_that_is_passed_to_the_layers_is_known_there(mask, passed):
    make = {"constant": lambda _: tri(), "numpy": lambda _: jnp.asarray(np.tri(T, dtype=bool))}
    calls = kernel_calls(real_batches.layers(passed, (make | MASKS)[mask]), Q, K, V, IDS)
    assert calls and all(call["is_causal"] for call in calls)
    assert all(("mask" in call) == (mask == "product") for call in calls)


def test_layers_with_a_passed_mask_give_the_same_results():
    real_batches.compare(real_batches.layers("all three", MASKS["flax"]), "blockwise", ["packed"])


def test_layers_with_different_masks_keep_their_own():
    def model(q, k, v, ids):
        layer = jax.jit(attend)
        return layer(layer(q, k, v, tri() & keys(ids)), k, v, tri().T & keys(ids))

    real_batches.compare(model, "own", ["full"])


SHARED = {
    "where": lambda s, bias, real: jnp.where(real, s + bias, -1e9),
    "summed first": lambda s, bias, real: s + (bias + jnp.where(real, 0, -1e10)),
    "from a matmul": lambda s, bias, real: s + (bias @ bias[0] - 1e9 * ~real),
    "filled": lambda s, bias, real: s + jnp.where(real, bias, -1e9),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_bias_is_not_spread_over_the_batch(name):
    def model(q, bias, ids):
        scores = SHARED[name](jnp.einsum("bthd,bshd->bhts", q, q), bias, keys(ids))
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), q)

    [call] = kernel_calls(model, Q, BIAS, IDS)
    assert (call["bias"].shape, call["mask"].shape) == ((1, 2, T, T), (2, 1, T, T))


@pytest.mark.parametrize("applied", ["where", "scaled bias"])
def test_blocks_skip_padding_and_other_documents(applied):
    """A key that is read at all, even with a weight of 0, would spread its NaN."""
    ids = real_batches.ids("1111111122222222", "1111111100000000")
    model = real_batches.model("documents", applied)
    v = np.where(np.arange(T)[:, None, None] < 8, V, np.nan)
    with checks.small_blocks():
        got = jax.jit(autoprec.autocast(checks.ROUTES["blockwise"][0])(model))(Q, K, v, ids)
    assert np.isnan(model(Q, K, v, ids)).all()
    checks.assert_close(got[:, :8], model(Q, K, V, ids)[:, :8], 1e-5)


def reason(model, attention="auto"):
    q = jax.ShapeDtypeStruct((2048, T, 16, 8), jnp.float32)
    args = q, q, q, jax.ShapeDtypeStruct((2048, T), jnp.int32)
    report = autoprec.explain(model, autoprec.get_policy("bf16", attention=attention))(*args)
    [line] = (x for x in (*report.rewrites, *report.declined) if x.name == "attention")
    return line.reason


def test_explain_says_what_the_kernel_gets_and_which_batches_go_another_way():
    said = reason(real_batches.model("window", "where"), "cudnn")
    assert "causality, a window of 5, the mask as lengths and offsets" in said
    assert "packed with up to 4 documents a row" in said and "sends its mask as an array" in said
    assert "packed" not in reason(real_batches.model("padded queries", "where"), "cudnn")
