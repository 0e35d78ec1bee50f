"""What the compiler's figures cannot show: that the kernels they count give the right numbers."""

import jax
import jax.numpy as jnp
import optax
import pytest

import autoprec
from tests.formats.test_h100 import matmul_flops
from tests.passes.attention import on_cards
from tests.passes.attention.on_cards import normal
from tests.training import h100_rounding


def compare(fn, policy, args, tolerance, *batches):
    """Checks a result and its gradients against float32's, and returns the compiled step.

    Each of the `batches` is a list of further arguments.
    """
    plain, cast = map(on_cards.with_gradients, (fn, autoprec.autocast(policy)(fn)))
    step = cast.lower(args, *(batches[0] if batches else ())).compile()
    for batch in batches or [()]:
        with jax.default_matmul_precision("highest"):
            expected = plain(args, *batch)
        for got, want in zip(step(args, *batch), expected, strict=True):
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


@pytest.mark.parametrize("name", on_cards.CASES)
def test_lengths_offsets_biases_and_soft_caps(name, capability):
    if capability < 8 or ("capped" in name and int(capability) not in (9, 10)):
        pytest.skip("cuDNN cannot do that on this GPU")
    attend, arrays, batches = on_cards.CASES[name]()
    policy = autoprec.get_policy("bf16", attention="cudnn")
    compare(attend, policy, arrays, 2**-6, *([batch] for batch in batches))


def test_dropout_keeps_its_bits():
    def attend(q, k, v, key):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 8)
        weights *= jax.random.bernoulli(key, 0.5, weights.shape) * 2
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    compare(attend, "bf16", normal(*[(2, LENGTH, 8, 64)] * 3), 2**-6, [jax.random.key(0)])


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
