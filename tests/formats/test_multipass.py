import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoprec
from tests import jaxprs
from tests.formats.reference import error, normal, three_matmuls

# Three passes drop terms of 2**-16, so their error cannot be that of float32 either.
BOUNDS = {"bf16x3": (1e-6, 3e-5), "bf16x6": (0, 5e-7)}


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", feature_group_count=2)


def ragged(x, w):
    return lax.ragged_dot(x, w, jnp.array([5, 0, 11], jnp.int32))


OPS = {
    "dot": (jnp.matmul, (256, 256), (256, 256)),
    "einsum": (lambda a, b: jnp.einsum("bthd,bshd->bhts", a, b), (2, 5, 3, 8), (2, 7, 3, 8)),
    "convolution": (convolve, (2, 4, 6, 5), (6, 2, 3, 3)),
    "ragged": (ragged, (16, 8), (3, 8, 4)),
}


@pytest.mark.parametrize("op", OPS)
def test_output_and_gradients_have_the_error_of_their_passes(op):
    fn, *shapes = OPS[op]
    a, b = normal(*shapes)
    (g,) = normal(jax.eval_shape(fn, a, b).shape, seed=1)
    with jax.enable_x64():
        exact = three_matmuls("f32", fn, *(x.astype(np.float64) for x in (a, b, g)))
    assert exact[0].dtype == np.float64
    for name, (low, high) in BOUNDS.items():
        for actual, expected in zip(three_matmuls(name, fn, a, b, g), exact, strict=True):
            assert low < error(actual, expected) < high


def test_differentiating_through_a_split_is_only_as_good_as_one_pass():
    def naive(a, b):
        a_high, b_high = (lax.reduce_precision(x, 8, 7) for x in (a, b))
        return sum(
            jnp.dot(*(x.astype(jnp.bfloat16) for x in pair), preferred_element_type=jnp.float32)
            for pair in [(a_high, b_high), (a_high, b - b_high), (a - a_high, b_high)]
        )

    a, b, g = normal((16, 16), (16, 16), (16, 16))
    assert error(jax.vjp(naive, a, b)[1](g)[0], g @ b.T) > 1e-3
    assert error(three_matmuls("bf16x3", jnp.matmul, a, b, g)[1], g @ b.T) < 3e-5


def test_one_jitted_function_follows_each_change_of_format():
    square = jax.jit(lambda x: (x @ x)[0, 0])
    x = jnp.eye(2) * (1 + 2.0**-8)
    expected = {"bf16": 1.0, "bf16x3": 1 + 2.0**-7, "bf16x6": 1 + 2.0**-7 + 2.0**-16}
    for name in [*expected, *reversed(expected)]:
        with autoprec.autocast(name):
            assert square(x) == expected[name]


@pytest.mark.parametrize("name", BOUNDS)
def test_infinities_and_the_largest_numbers_survive_the_split(name):
    largest = np.finfo(np.float32).max
    a = np.array([[np.inf, 1], [largest, 0], [np.nan, 1], [1, 2]], np.float32)
    b = np.array([[0.5, -0.25], [1, 1]], np.float32)
    np.testing.assert_allclose(autoprec.autocast(name)(jnp.matmul)(a, b), a @ b, rtol=3e-5)


@pytest.mark.parametrize("passes", [3, 6])
def test_accelerators_get_native_algorithms(passes):
    def lowered(op, platform):
        fn, *shapes = OPS[op]
        loss = autoprec.autocast(f"bf16x{passes}")(lambda a, b: fn(a, b).sum())
        traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*normal(*shapes))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    for platform in ("cuda", "tpu"):
        text = lowered("dot", platform)
        assert text.count("stablehlo.dot_general") == 3
        assert text.count(f"num_primitive_operations = {passes}") == 3
    assert lowered("convolution", "tpu").count("stablehlo.convolution") == 3
    assert lowered("convolution", "cuda").count("stablehlo.convolution") == 3 * passes
    assert lowered("dot", "cpu").count("stablehlo.dot_general") == 3 * passes


@pytest.mark.parametrize("name", ["bf16x3", "fp8"])
def test_a_higher_precision_wins_over_the_format(name):
    def under_default(a, b):
        with jax.default_matmul_precision("highest"):
            return a @ b

    a, b = normal((128, 128), (128, 128))
    for fn in (lambda a, b: jnp.matmul(a, b, precision="highest"), under_default):
        jaxpr = jaxprs.trace(autoprec.autocast(name)(fn), a, b)
        (dot,) = jaxprs.eqns(jaxpr, "dot_general")
        assert dot.params["precision"] == (lax.Precision.HIGHEST,) * 2
        assert jaxprs.operand_dtypes(jaxpr, "dot_general") == {"float32"}
