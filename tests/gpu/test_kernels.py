"""What the compiler's figures cannot show: that the kernels they count give the right numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests.formats.test_h100 import matmul_flops
from tests.training import h100_rounding


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def compare(fn, policy, args, tolerance, *fixed):
    """Checks a result and its gradients against float32's, and returns the compiled step."""

    def with_gradients(fn):
        def step(args, fixed):
            out, pull_back = jax.vjp(lambda *args: fn(*args, *fixed), *args)
            return out, *pull_back(
                jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape)
            )

        return jax.jit(step)

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(fn)(args, fixed)
    step = with_gradients(autoprec.autocast(policy)(fn)).lower(args, fixed).compile()
    for got, want in zip(step(args, fixed), expected, strict=True):
        assert jnp.linalg.norm(got - want) < tolerance * jnp.linalg.norm(want)
    return step


LENGTH = 1024
ATTENTIONS = {  # name: (heads of the keys, options)
    "full": (8, {}),
    "causal": (8, {"is_causal": True}),
    "grouped": (2, {"is_causal": True}),
    "windowed": (8, {"is_causal": True, "local_window_size": (127, 0)}),
}


@pytest.mark.parametrize("policy", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_cudnn_attention_agrees_with_float32(name, policy, capability):
    if capability < 8:
        pytest.skip("cuDNN's attention needs Ampere or later")
    heads, options = ATTENTIONS[name]
    args = normal((2, LENGTH, 8, 64), *[(2, LENGTH, heads, 64)] * 2)

    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, **options)

    step = compare(attend, policy, args, 2**-6)  # a few bf16 roundings
    assert "__cudnn$fmha" in step.as_text()


@pytest.mark.parametrize("route", ["auto", "blockwise"])
def test_a_fully_masked_row_gives_what_the_written_attention_gives(route):
    mask = jnp.arange(LENGTH) < jnp.array([LENGTH - 100, 0])[:, None]

    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :])

    policy = autoprec.get_policy("bf16", attention=route)
    compare(attend, policy, normal(*[(2, LENGTH, 8, 64)] * 3), 2**-6)


PLACES = np.arange(LENGTH)
DOCUMENTS = {  # Their numbers in two rows, which are 0 on padding
    "right": np.array([[LENGTH - 1], [130]]) > PLACES,
    "left": np.array([[1], [900]]) <= PLACES,
    "one empty": np.array([[700], [0]]) > PLACES,
    "packed": np.stack([PLACES // 100 + 1, (PLACES // 17 + 1) * (PLACES < 1000)]),
    "holes": np.stack([PLACES % 7 > 0] * 2),
}
SCORES = {
    "plain": lambda s: s,
    "capped": lambda s: 3 * jnp.tanh(s / 3),
    "biased": lambda s: (
        s - jnp.abs(PLACES[:, None] - PLACES) * jnp.linspace(0, 0.01, 8)[:, None, None]
    ),
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("reach", [None, LENGTH, 200])
@pytest.mark.parametrize("batch", DOCUMENTS)
@pytest.mark.parametrize(("heads", "width"), [(8, 64), (2, 40)])
def test_lengths_offsets_and_soft_caps(heads, width, batch, reach, scores):
    def attend(q, k, v, ids):
        k, v = (jnp.repeat(x, 8 // heads, 2) for x in (k, v))
        visible = (ids[:, None] > 0) & ((ids[:, :, None] == ids[:, None]) | (batch != "packed"))
        if reach:
            visible &= jnp.tri(LENGTH, dtype=bool) & ~jnp.tri(LENGTH, k=-reach, dtype=bool)
        s = SCORES[scores](jnp.einsum("bthd,bshd->bhts", q, k) / 8)
        return jnp.einsum(
            "bhts,bshd->bthd", jax.nn.softmax(jnp.where(visible[:, None], s, -1e30)), v
        )

    args = normal((2, LENGTH, 8, width), *[(2, LENGTH, heads, width)] * 2)
    compare(attend, "bf16", args, 2**-6, jnp.int32(DOCUMENTS[batch]))


@pytest.mark.parametrize("keys", [192, 200, 256])
def test_a_learned_bias_with_padding_and_very_low_scores(keys):
    def attend(q, k, v, bias, real):
        q, k = (x.at[..., 0].set(size) for x, size in ((q, 32), (k, -32)))  # All scores lose 128.
        return jax.nn.dot_product_attention(q, k, v, bias, real[:, None, None])

    args = normal(*[(4, keys, 8, 64)] * 3, (1, 8, keys, keys))
    for real in (np.arange(keys) < keys - 9, np.arange(keys) % 5 > 0):
        compare(attend, "bf16", args, 2**-5, jnp.stack([real] * 4))  # The bias is rounded too.


def test_more_examples_than_one_launch_takes():
    args = normal(*[(66_000, 16, 1, 8)] * 3)
    compare(
        jax.nn.dot_product_attention, autoprec.get_policy("bf16", attention="cudnn"), args, 2**-6
    )


def test_dropout_keeps_its_bits():
    def attend(q, k, v, key):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 8)
        weights *= jax.random.bernoulli(key, 0.5, weights.shape) * 2
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    compare(attend, "bf16", normal(*[(2, LENGTH, 8, 64)] * 3), 2**-6, jax.random.key(0))


def test_a_chunked_head_agrees_with_float32_and_never_holds_its_logits():
    rows, vocab = 16384, 32768

    def loss(x, table):
        labels = jnp.arange(rows) * 7 % vocab
        return optax.softmax_cross_entropy_with_integer_labels(x @ table.T / 16, labels).mean()

    step = compare(loss, "bf16", normal((rows, 256), (vocab, 256)), 2**-6)
    assert step.memory_analysis().temp_size_in_bytes < 2 * rows * vocab


@pytest.mark.parametrize("policy", ["fp8", "fp8_rowwise"])
def test_fp8_kernels_run_and_agree_with_float32(policy, capability):
    if capability < 8.9:
        pytest.skip("FP8 kernels need Ada or later")
    # The gradients' e5m2 has two bits of mantissa: an error of at most 2**-3 in each element.
    step = compare(jnp.matmul, policy, normal((1024, 512), (512, 768)), 2**-3)
    assert set(matmul_flops(step.as_text())) == {"fp8"}


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_weights_keep_their_rounding(dtype, rounding):
    h100_rounding.check_rounding_is_kept(dtype, rounding, compile=lambda fn, *_: jax.jit(fn))
