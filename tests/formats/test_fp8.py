import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import autoprec
from autoprec import Scaled
from autoprec._formats.matmul import Matmul
from autoprec._formats.ragged import clear_unused
from tests import jaxprs
from tests.formats.reference import (
    ALL,
    BF16_ROUNDING,
    E4M3,
    E5M2,
    FP8_ROUNDING,
    SPECIFIED,
    any_size,
    dense_layer,
    error,
    normal,
    three_matmuls,
)


def uneven(m=130, k=140, n=150):
    """Sizes that no block divides, and magnitudes over enough decades that scales matter."""
    arrays = normal((m, k), (k, n), (m, n))
    spreads = normal((m, k), (k, n), (m, n), seed=1)
    return [x * np.exp(2 * spread) for x, spread in zip(arrays, spreads, strict=True)]


def dots(fn, *args):
    """The operand dtypes of each matmul, forward and backward."""
    loss = jax.value_and_grad(lambda *args: fn(*args).astype(jnp.float32).sum(), range(len(args)))
    found = jaxprs.eqns(jaxprs.trace(loss, *args), *jaxprs.MATMULS)
    return sorted(tuple(v.aval.dtype.name.split("_")[-1] for v in eqn.invars[:2]) for eqn in found)


def is_quantized(policy, fn, *shapes):
    jaxpr = jaxprs.trace(autoprec.autocast(policy)(fn), *normal(*shapes))
    return any("float8" in v.aval.dtype.name for eqn, _ in jaxprs.walk(jaxpr) for v in eqn.outvars)


@pytest.mark.parametrize("name", SPECIFIED)
def test_recipes_match_numpy(name):
    x, w, g = uneven()
    actual = three_matmuls(name, jnp.matmul, x, w, g)
    assert error(actual, dense_layer(SPECIFIED[name], x, w, g)) < BF16_ROUNDING
    assert error(actual[0], x @ w) > 0.02


@pytest.mark.parametrize("name", SPECIFIED)
def test_an_outlier_spoils_only_what_shares_its_scale(name):
    x, w, g = normal((130, 140), (140, 150), (130, 150))
    x[0, 0], w[0] = 1e8, 0
    lost = (
        np.abs(three_matmuls(name, jnp.matmul, x, w, g)[0] - x @ w).mean(1) / np.abs(x @ w).mean()
    )
    # The share of the first row's terms that are flushed to zero gives the error.
    flushed = {"fp8": 1, "fp8_rowwise": 1, "fp8_blockwise": 128 / 140, "mxfp8": 32 / 140}[name]
    assert lost[0] == pytest.approx(flushed**0.5, rel=0.25)
    assert (lost[1:].mean() > 0.9) if name == "fp8" else (lost[1:].max() < FP8_ROUNDING)


@pytest.mark.parametrize(
    ("roles", "specs"),
    [
        ({"gradients": "bf16"}, [*SPECIFIED["fp8"][:2], None]),
        ({"inputs": "bf16", "gradients": "bf16"}, [None, SPECIFIED["fp8"][1], None]),
        (
            {
                "inputs": Scaled("e5m2", per="row"),
                "weights": "bf16",
                "gradients": Scaled("e4m3", per=(4, 8)),
            },
            [(E5M2, (1, ALL), False), None, (E4M3, (4, 8), False)],
        ),
    ],
)
def test_each_role_has_its_own_format_and_scaling(roles, specs):
    x, w, g = uneven(10, 20, 30)
    actual = three_matmuls(any_size(**roles), jnp.matmul, x, w, g)
    assert error(actual, dense_layer(specs, x, w, g)) < BF16_ROUNDING


def test_all_three_matmuls_get_fp8_operands_unless_one_is_left_out():
    x, w = normal((256, 256), (256, 256))
    expected = [("e4m3fn", "e4m3fn"), ("e4m3fn", "e5m2"), ("e5m2", "e4m3fn")]
    assert dots(autoprec.autocast("fp8")(jnp.matmul), x, w) == expected
    assert dots(autoprec.autocast("fp8_rowwise")(jnp.matmul), x, w) == expected[:1] * 3
    recipe = autoprec.FP8(matmuls=("output", "input_gradient"))
    assert dots(autoprec.autocast(recipe)(jnp.matmul), x, w) == [("bfloat16",) * 2, *expected[::2]]


def test_scales_that_are_powers_of_two_need_no_float32_result():
    x, w = normal((256, 128), (128, 128))
    for name, dtype in (("fp8_rowwise", jnp.bfloat16), ("fp8", jnp.float32)):
        (dot,) = jaxprs.eqns(jaxprs.trace(autoprec.autocast(name)(jnp.matmul), x, w), "dot_general")
        assert dot.outvars[0].aval.dtype == dtype


def test_the_weight_is_found_on_either_side():
    def formats(fn, *args, **options):
        recipe = any_size(weights="e5m2", **options)
        found = jaxprs.eqns(jaxprs.trace(autoprec.autocast(recipe)(fn), *args), "dot_general")
        return ["left" if eqn.invars[0].aval.dtype == E5M2 else "right" for eqn in found]

    x, w = normal((8, 8), (8, 8))
    layer = eqx.nn.Linear(8, 8, key=jax.random.key(0))
    assert formats(lambda x, w: w @ jnp.tanh(x @ w), x, w) == ["right", "left"]
    assert formats(jnp.matmul, w, x[0]) == ["left"]
    assert formats(jax.vmap(layer), x) == ["left"]
    assert formats(jnp.matmul, w, x, weight_side="left") == ["left"]


@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_blockwise"])
@pytest.mark.parametrize(
    ("spec", "lhs", "rhs"),
    [
        ("bthd,dhk->tbk", (2, 3, 5, 7), (7, 5, 11)),
        ("bthd,bshd->bhts", (2, 5, 3, 40), (2, 7, 3, 40)),
        ("d,kd->k", (130,), (33, 130)),
    ],
)
def test_any_einsum(name, spec, lhs, rhs):
    def fn(a, b):
        return jnp.einsum(spec, a, b)

    a, b = normal(lhs, rhs)
    (g,) = normal(jax.eval_shape(fn, a, b).shape, seed=1)
    actual = three_matmuls(any_size(name, batched=True), fn, a, b, g)
    assert 0.01 < error(actual, three_matmuls("f32", fn, a, b, g)) < FP8_ROUNDING


@pytest.mark.parametrize("name", ["fp8", "mxfp8"])
def test_an_empty_batch(name):
    x, w, g = normal((0, 4), (4, 3), (0, 3))
    out, _, dw = three_matmuls(any_size(name), jnp.matmul, x, w, g)
    assert out.shape == (0, 3) and not dw.any()


def convolve(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def ragged(x, w):
    return lax.ragged_dot(x, w, jnp.array([5, 11], jnp.int32))


def test_what_stays_in_bf16_and_how_to_change_that():
    assert is_quantized("fp8", jnp.matmul, (256, 256), (256, 256))
    for option, fn, *shapes in [
        ({"min_size": 64}, jnp.matmul, (256, 256), (256, 65)),
        ({"batched": True}, jnp.matmul, (2, 256, 256), (2, 256, 256)),
        ({"batched": True}, ragged, (256, 256), (2, 256, 256)),
        ({"convolutions": True}, convolve, (2, 8, 8, 16), (3, 3, 16, 128)),
    ]:
        assert not is_quantized("fp8", fn, *shapes)
        assert jaxprs.matmul_dtypes(autoprec.autocast("fp8")(fn), *normal(*shapes)) == {"bfloat16"}
        assert is_quantized(autoprec.FP8(**option), fn, *shapes)


@pytest.mark.parametrize("name", ["fp8_rowwise", "mxfp8"])
@pytest.mark.parametrize(
    ("fn", "lhs", "rhs"), [(convolve, (2, 5, 4, 3), (3, 3, 3, 6)), (ragged, (16, 8), (2, 8, 4))]
)
def test_convolutions_and_ragged_dots(name, fn, lhs, rhs):
    a, b = normal(lhs, rhs)
    (g,) = normal(jax.eval_shape(fn, a, b).shape, seed=1)
    actual = three_matmuls(any_size(name, batched=True, convolutions=True), fn, a, b, g)
    for got, expected in zip(actual, three_matmuls("f32", fn, a, b, g), strict=True):
        assert 0.02 < error(got, expected) < FP8_ROUNDING


def test_unused_rows_of_a_ragged_dot_set_no_scale():
    def fn(x, w):
        return lax.ragged_dot(x, w, jnp.array([20, 0, 18]))

    x, w, g = normal((48, 16), (3, 16, 16), (48, 16))
    exact = three_matmuls("f32", fn, x, w, g)
    run = jax.jit(lambda *arrays: three_matmuls(any_size(batched=True), fn, *arrays))
    for stale in (1e8, np.nan):
        x[38:] = g[38:] = stale
        assert error(run(x, w, g), exact) < FP8_ROUNDING


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "numbers"),
    [
        ((2, 9, 4), (3, 4, 5), [[1, 2, 3], [4, 0, 1]], ((([2], [1]), ([], [])), [1], [0])),
        ((9, 4), (9, 5), [1, 2, 3], ((([0], [0]), ([], [])), [0], [])),
    ],
)
def test_other_ragged_dots_lose_their_unused_part_only(lhs, rhs, sizes, numbers):
    numbers, sizes = lax.RaggedDotDimensionNumbers(*numbers), jnp.array(sizes)
    params = {"ragged_dot_dimension_numbers": numbers}
    matmul = Matmul(Primitive("ragged_dot_general"), params, (lhs, rhs), (sizes,))
    used = np.arange(9) < sizes.sum(-1, keepdims=True)
    assert (clear_unused(matmul, np.ones(lhs), 0) == used[..., None]).all()
    assert clear_unused(matmul, np.ones(rhs), 1).sum() == (30 if len(rhs) == 2 else 60)


def test_one_module_can_have_its_own_format():
    def forward(x):
        return hk.Linear(128, name="head")(hk.Linear(128, name="body")(x))

    (x,) = normal((128, 128))
    params = jax.eval_shape(hk.transform(forward).init, jax.random.key(0), x)
    model = autoprec.transform(forward, autoprec.get_policy("fp8", modules={"head": "bf16x3"}))
    body, head = jaxprs.eqns(jaxprs.trace(model.apply, params, None, x), "dot_general")
    assert body.invars[0].aval.dtype == E4M3
    assert head.params["precision"] == lax.DotAlgorithmPreset.BF16_BF16_F32_X3


def test_a_wide_result_is_not_rounded_to_bf16():
    x, w, _ = (a.astype(jnp.bfloat16) for a in uneven(10, 20, 30))
    with autoprec.autocast(any_size()):
        out = jnp.matmul(x, w, preferred_element_type=jnp.float32)
    assert error(out, dense_layer(SPECIFIED["fp8"], x, w, out)[0]) < 1e-6  # Float32 rounding.


@pytest.mark.parametrize("name", SPECIFIED)
def test_zeros_tiny_and_huge_values_and_overflows(name):
    x, w, g = normal((8, 8), (8, 8), (8, 8))
    forward = autoprec.autocast(any_size(name))(jnp.matmul)
    run = jax.jit(lambda x, w, g: (forward(x, w), *jax.vjp(forward, x, w)[1](g)))

    x[3] = 0
    with np.errstate(divide="ignore", invalid="ignore"):
        assert np.isnan(x * (448 / np.abs(x).max(1, keepdims=True))).any()
    assert not run(x, w, g)[0][3].any()
    assert not any(result.any() for result in run(0 * x, w, 0 * g))

    for size in (1e-20, 1, 1e20):
        exact = three_matmuls("f32", jnp.matmul, x, w, size * g)
        assert error(run(x, w, size * g), exact) < FP8_ROUNDING

    for bad in (np.inf, np.nan):
        g[2, 5] = bad
        assert not any(np.isfinite(gradient).all() for gradient in run(x, w, g)[1:])


def test_autocast_around_grad_is_refused():
    x, w = normal((128, 128), (128, 128))
    with pytest.raises(ValueError, match="Put autocast inside"):
        autoprec.autocast("fp8")(jax.grad(lambda w: (x @ w).sum()))(w)
