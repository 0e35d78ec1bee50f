"""What autocast narrows, widens and leaves alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.extend.core import Primitive

import autoprec
from autoprec import autocast
from tests import jaxprs
from tests.engine.transforms import normal

X, W = normal(0, 8, 8), normal(1, 8, 8)
X16, W16 = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
bf16 = autocast("bf16")


def result_dtypes(fn, *args):
    dots = jaxprs.eqns(jaxprs.trace(fn, *args), "dot_general")
    return [eqn.outvars[0].aval.dtype.name for eqn in dots]


def test_a_matmul_equals_the_hand_cast_one():
    np.testing.assert_array_equal(bf16(jnp.matmul)(X, W), (X16 @ W16).astype(jnp.float32))


def test_convolutions_and_ragged_dots_are_narrow():
    def conv(x, k):
        return lax.conv(x, k, (1,), "SAME").sum()

    def ragged(x, w):
        return lax.ragged_dot(x, w, jnp.array([3, 5]), preferred_element_type=jnp.float32).sum()

    x = normal(2, 4, 4, 4)
    assert jaxprs.matmul_dtypes(jax.grad(bf16(conv), (0, 1)), x, x) == {"bfloat16"}
    for x, w in ((X, W), (X16, W16)):
        grad = jax.grad(bf16(ragged), (0, 1))
        assert jaxprs.matmul_dtypes(grad, x, jnp.stack([w, w])) == {"bfloat16"}


def test_a_wide_result_has_narrow_backward_matmuls():
    def f(x, w):
        return jnp.matmul(x, w, preferred_element_type=jnp.float32).sum()

    assert "float32" in jaxprs.matmul_dtypes(jax.grad(f), X16, W16)
    assert result_dtypes(bf16(f), X16, W16) == ["float32"]
    assert jaxprs.matmul_dtypes(jax.grad(bf16(f), (0, 1)), X16, W16) == {"bfloat16"}


def test_only_batched_fp16_dots_get_a_wide_result_unasked():
    x = normal(2, 2, 8, 8)
    assert result_dtypes(autocast("fp16")(jnp.matmul), x, x) == ["float32"]
    assert result_dtypes(autocast("fp16")(jnp.matmul), x, W) == ["float16"]
    assert result_dtypes(bf16(jnp.matmul), x, x) == ["bfloat16"]


def test_f32_widens_a_16_bit_models_matmuls():
    assert jaxprs.matmul_dtypes(autocast("f32")(jnp.matmul), X16, W16) == {"float32"}


@pytest.mark.parametrize("precision", ["high", "highest", lax.DotAlgorithmPreset.F32_F32_F32])
def test_explicit_precision_is_left_alone(precision):
    f = bf16(lambda x, w: jnp.matmul(x, w, precision=precision))
    assert jaxprs.matmul_dtypes(f, X, W) == {"float32"}
    np.testing.assert_array_equal(f(X, W), X @ W)


def test_the_default_precision_may_be_spelt_out():
    f = bf16(lambda x, w: jnp.matmul(x, w, precision="default"))
    assert jaxprs.matmul_dtypes(f, X, W) == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int32", "float8_e4m3fn"])
def test_other_dtypes_are_left_alone(dtype):
    with jax.enable_x64(True):
        x = X.astype(dtype)
        jaxpr = jaxprs.trace(bf16(lambda x: lax.dot(x, x) * x), x)
    assert {var.aval.dtype.name for eqn, _ in jaxprs.walk(jaxpr) for var in eqn.invars} == {dtype}


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.fft.fft(x).real,
        lambda x: jnp.linalg.solve(x, x[0]),
        lambda x: jnp.linalg.qr(x)[0],
        lambda x: jnp.linalg.inv(x),
        lambda x: lax.bitcast_convert_type(x, jnp.int32),
        lambda x: jax.random.normal(jax.random.key(0), (8,)),
        lambda x: jax.random.uniform(jax.random.key(0), (64,), jnp.bfloat16),
        lambda x: jax.random.bernoulli(jax.random.key(0), 0.3, (64,)),
    ],
)
def test_linear_algebra_and_random_numbers_are_unchanged(f):
    policy = autoprec.get_policy("bf16", activation_dtype="bf16")
    np.testing.assert_array_equal(jax.jit(autocast(policy)(f))(X), jax.jit(f)(X))


def test_callbacks_and_unknown_primitives_get_the_declared_dtype():
    seen = []
    unknown = Primitive("unknown")
    unknown.def_impl(lambda x: seen.append(x.dtype) or x)

    def f(x, w):
        jax.debug.callback(lambda y: seen.append(y.dtype), jnp.exp(x @ w))
        return unknown.bind(jnp.exp(x @ w))

    bf16(f)(X, W), bf16(f)(X16, W16)
    jax.effects_barrier()
    assert seen == [jnp.float32] * 2 + [jnp.bfloat16] * 2


def test_pallas_kernels_are_not_entered():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    f = pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    assert jaxprs.matmul_dtypes(bf16(f), X, W) == {"float32"}
    np.testing.assert_array_equal(bf16(f)(X, W), f(X, W))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_programs_own_casts_round(wrap):
    def f(x):
        return jnp.exp(x).astype(jnp.bfloat16).astype(jnp.float32)

    with jax.disable_jit():
        expected = f(X)
    # XLA itself may drop a round trip, so the jitted version is read from its jaxpr.
    jaxpr = jaxprs.trace(bf16(wrap(f)), X)
    with jax.disable_jit():
        np.testing.assert_array_equal(
            jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, X)[0], expected
        )
    np.testing.assert_array_equal(bf16(f)(X), expected)


def test_comparisons_answer_for_the_visible_values():
    def f(x):
        y = x / 3
        return (y >= lax.top_k(y, 2)[0][:, -1:]).sum(-1) >= 2, jnp.bfloat16(0.1) * jnp.ones_like(
            x
        ) == 0.1

    assert all(result.all() for result in (*bf16(f)(X16), *jax.jit(bf16(f))(X16)))


def test_a_kv_cache_is_updated_in_its_own_dtype():
    def f(cache, x, w):
        return lax.dynamic_update_slice(cache, jnp.tanh(x @ w), (0, 0))

    jaxpr = jaxprs.trace(bf16(f), jnp.zeros((64, 8), jnp.bfloat16), X16, W16)
    assert jaxprs.operand_dtypes(jaxpr, "dynamic_update_slice") == {"bfloat16"}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_weak_types_survive(wrap):
    def f(s):
        weak = jnp.full((2, 2), s)
        return weak @ weak, jnp.exp(s), weak * X16[:2, :2], jax.nn.relu(weak)

    assert jax.tree.map(jax.typeof, wrap(bf16(f))(2.0)) == jax.tree.map(jax.typeof, wrap(f)(2.0))


def test_a_program_that_is_wrong_without_autocast_stays_wrong():
    with pytest.raises(TypeError, match="same dtypes"):
        bf16(lax.add)(X, X16)


@pytest.mark.parametrize(
    ("ops", "x", "primitive", "dtype"),
    [
        ({"dot_general": "full"}, X16, "dot_general", "float32"),
        ({"dot_general": "keep"}, X, "dot_general", "float32"),
        ({"dot_general": "activation"}, X16, "dot_general", "float32"),
        ({"exp": "keep"}, X16, "exp", "bfloat16"),
        ({lax.exp_p: "compute"}, X, "exp", "bfloat16"),
        ({"sort": "full"}, X16, "sort", "float32"),
        ({"scan": "keep"}, X, "dot_general", "float32"),
    ],
)
def test_ops_override_the_safety_list(ops, x, primitive, dtype):
    def f(x):
        return lax.scan(lambda x, _: (jnp.sort(jnp.exp(x @ x)), None), x, length=2)[0]

    assert jaxprs.operand_dtypes(jaxprs.trace(bf16(f), x), primitive) != {dtype}
    jaxpr = jaxprs.trace(autocast(autoprec.get_policy("bf16", ops=ops))(f), x)
    assert jaxprs.operand_dtypes(jaxpr, primitive) == {dtype}
    assert jaxpr.out_avals[0].dtype == x.dtype
