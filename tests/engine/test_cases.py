"""Failures reported against other mixed-precision tools. Each test also shows the failure."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoprec
from autoprec import autocast
from tests import jaxprs
from tests.engine.transforms import normal, relative_error

X, W = normal(0, 8, 8), normal(1, 8, 8)
FP16_ROUNDING = 2.0**-10


@pytest.fixture(params=["eager", "jit", "around_jit", "narrow_activations"])
def cast(request):
    """Applies a 16-bit policy in each way that takes its own path through the engine."""

    def apply(dtype, f):
        if request.param == "narrow_activations":
            return jax.jit(autocast(autoprec.get_policy(dtype, activation_dtype=dtype))(f))
        if request.param == "around_jit":
            return autocast(dtype)(jax.jit(lambda *args: f(*args)))
        return jax.jit(autocast(dtype)(f)) if request.param == "jit" else autocast(dtype)(f)

    return apply


def test_scan_over_layers_with_a_float32_carry():
    def model(x, ws, dot=jnp.matmul):
        return lax.scan(lambda x, w: (jnp.tanh(dot(x, w)), None), x, ws)[0].sum()

    ws = jnp.stack([W, W])
    with pytest.raises(TypeError, match="carry"):
        model(X, ws, lambda x, w: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))
    assert jaxprs.matmul_dtypes(jax.grad(autocast("bf16")(model), 1), X, ws) == {"bfloat16"}


def test_a_float32_position_table_does_not_promote_what_follows():
    def model(x, w):
        return ((x @ w + jnp.sin(jnp.arange(8.0))) @ w).sum()

    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert "float32" in jaxprs.matmul_dtypes(jax.grad(model), x, w)
    for args in ((x, w), (X, W)):
        assert jaxprs.matmul_dtypes(jax.grad(autocast("bf16")(model)), *args) == {"bfloat16"}


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_a_function_traced_earlier_follows_the_policy_and_reverts(transform):
    seen = []

    @transform
    def f(x, w):
        seen.append(autoprec.current_policy())
        return x @ w

    before = f(X, W)
    for _ in range(2):
        for policy, error in (("bf16", 1e-3), ("fp16", 1e-4)):
            with autocast(policy):
                assert error < relative_error(f(X, W), before) < 8 * error
        np.testing.assert_array_equal(f(X, W), before)
    assert seen == [None, autoprec.get_policy("bf16"), autoprec.get_policy("fp16")]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_pullback_on_another_thread_has_the_forwards_policy(transform):
    seen = []

    @jax.custom_vjp
    def dot(x):
        return x @ W

    def backward(_, ct):
        seen.append(autoprec.current_policy())
        return (ct @ W.T,)

    dot.defvjp(lambda x: (dot(x), None), backward)
    _, pullback = jax.vjp(autocast("bf16")(transform(dot)), X)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        [gradient] = pool.submit(pullback, X).result()
    assert seen == [autoprec.get_policy("bf16")]
    assert 1e-3 < relative_error(gradient, X @ W.T) < 1e-2


def test_rope_angles(cast):
    def angles(positions, frequencies):
        return jnp.cos(jnp.einsum("n,d->nd", positions, frequencies))

    args = jnp.arange(4096.0), 10000 ** -(jnp.arange(16) / 16)
    naive = angles(*(a.astype(jnp.bfloat16) for a in args))
    assert jnp.abs(naive - angles(*args)).max() > 1.9
    np.testing.assert_allclose(cast("bf16", angles)(*args), angles(*args), atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_fully_masked_row(cast, dtype):
    keep = jnp.tri(8, k=-1, dtype=bool)

    def attend(x, w):
        return jax.nn.softmax(jnp.where(keep, x @ w, -1e30)) @ w

    assert jnp.isnan(attend(X.astype(jnp.float16), W.astype(jnp.float16))).any()
    actual = cast("fp16", attend)(X.astype(dtype), W.astype(dtype))
    assert relative_error(actual, attend(X, W)) < 4 * FP16_ROUNDING


def test_an_additive_mask_of_the_lowest_float32(cast):
    mask = jnp.where(jnp.tri(8, k=-1, dtype=bool), 0, jnp.finfo(jnp.float32).min)

    def attend(x, w, mask):
        return jax.nn.softmax(x @ w + mask) @ w

    assert jnp.isnan(attend(*(a.astype(jnp.bfloat16) for a in (X, W, mask)))).any()
    assert relative_error(cast("bf16", attend)(X, W, mask), attend(X, W, mask)) < 2e-2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_attention_scores_beyond_fp16(cast, dtype):
    q = jnp.full((1, 4, 2, 64), 40, dtype)
    half = q.astype(jnp.float16)
    assert jnp.isnan(jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", half, half))).all()
    actual = cast("fp16", jax.nn.dot_product_attention)(q, q, q)
    np.testing.assert_allclose(actual, 40, rtol=FP16_ROUNDING)


def test_a_long_inner_product(cast):
    tens = jnp.full(1000, 10.0)
    assert jnp.isinf(jnp.vdot(tens.astype(jnp.float16), tens.astype(jnp.float16)))
    assert cast("fp16", jnp.vdot)(tens, tens) == 1e5
    half = tens.astype(jnp.float16)
    assert cast("fp16", lambda x: jnp.vdot(x, x) / 1000)(half) == 100


@pytest.mark.parametrize("square", [jnp.square, lambda x: x * x, lambda x: x**2])
def test_a_hand_written_rms_norm(cast, square):
    def norm(x):
        return x * lax.rsqrt(jnp.mean(square(x), -1, keepdims=True) + 1e-6)

    x = (300 + X).astype(jnp.float16)
    assert not norm(x).any()
    np.testing.assert_allclose(
        cast("fp16", norm)(x), norm(x.astype(jnp.float32)), rtol=FP16_ROUNDING
    )


def test_library_norms_do_not_overflow_between_their_ops(cast):
    x = jnp.full(64, 200, jnp.float16)
    assert jnp.isinf(jnp.sqrt(jnp.sum(x * x)))
    assert cast("fp16", jnp.linalg.norm)(x) == 1600
    assert cast("fp16", lambda x: jnp.sqrt(jnp.sum(x * x)))(x) == 1600
    assert (
        cast("fp16", lambda x: jnp.sqrt(jnp.var(x * jnp.tile(jnp.float16([2, -2]), 32))))(x) == 400
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("around", [False, True], ids=["innermost", "around_grad"])
def test_one_embedding_row_looked_up_many_times(cast, dtype, around):
    def lookup(table):
        return table[jnp.zeros(4096, int)].sum()

    table = jnp.ones((2, 4), dtype)
    assert jax.grad(lookup)(table.astype(jnp.bfloat16))[0, 0] == 256
    grad = cast("bf16", jax.grad(lookup)) if around else jax.grad(cast("bf16", lookup))
    assert grad(table)[0, 0] == 4096


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("spread", [lambda b: b, lambda b: jnp.broadcast_to(b, (4096, 8))])
def test_a_bias_added_to_many_rows(cast, dtype, spread):
    x, eye = jnp.ones((4096, 8), dtype), jnp.eye(8, dtype=dtype)

    def loss(b):
        return jnp.sum(((x @ eye + spread(b)) @ eye).astype(jnp.float32) * 0.01)

    naive = jaxprs.trace(jax.grad(lambda b: (x.astype(b.dtype) + b).sum()), jnp.bfloat16(W[0]))
    assert "bfloat16" in jaxprs.operand_dtypes(naive, "reduce_sum")
    grad, b = jax.grad(cast("bf16", loss)), jnp.zeros(8, dtype)
    assert jaxprs.operand_dtypes(jaxprs.trace(grad, b), "reduce_sum") == {"float32"}
    # The matmul rounds the upstream 0.01 to bf16, which is 0.1% off; a bf16 sum is 1.7% off.
    np.testing.assert_allclose(grad(b).astype(jnp.float32), 40.96, rtol=2.0**-9)


def test_a_bias_gradient_is_exact_where_nothing_upstream_rounds(cast):
    def loss(b):
        return jnp.sum((jnp.ones((4096, 8)) @ W + b) * 0.01)

    np.testing.assert_allclose(jax.grad(cast("bf16", loss))(W[0]), 40.96, rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_weight_shared_by_many_layers(dtype):
    def loss(w):
        return sum((jnp.eye(2, dtype=w.dtype) @ w).astype(jnp.float32).sum() for _ in range(272))

    w = jnp.ones((2, 2), dtype)
    assert jax.grad(loss)(w.astype(jnp.bfloat16))[0, 0] == 256
    assert jax.grad(autocast("bf16")(loss))(w)[0, 0] == 272


def test_a_weight_shared_by_a_scans_steps_has_a_second_derivative():
    def loss(w):
        steps = jax.lax.scan(lambda h, _: (h @ w, None), jnp.eye(2, dtype=w.dtype), length=3)
        return jnp.trace(steps[0]).astype(jnp.float32)

    w = jnp.eye(2, dtype=jnp.bfloat16)
    curvature = jax.jvp(jax.grad(autocast("bf16")(loss)), (w,), (w,))[1]
    np.testing.assert_array_equal(curvature.astype(jnp.float32), 6 * np.eye(2))
