"""One layer through every transformation, with autocast on either side of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import autoprec
from autoprec import autocast
from tests import jaxprs
from tests.engine.transforms import TRANSFORMS, normal, relative_error

X, W = normal(0, 8, 8), normal(1, 8, 8) / 3
# Three roundings of 2^-9 each, with room for the softmax to amplify them.
BF16_TOLERANCE = 2e-2

every_transform = pytest.mark.parametrize("name", TRANSFORMS)
either_side = pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])


def layer(x, w):
    return jax.nn.softmax(jax.nn.relu(x @ w)) @ w


def wrap(name, inside, policy="bf16", fn=layer):
    transform = TRANSFORMS[name]
    return transform(autocast(policy)(fn)) if inside else autocast(policy)(transform(fn))


def total(f):
    return lambda x, w: jnp.sum(f(x, w) * X)


@every_transform
@either_side
def test_matmuls_are_narrow_and_softmax_is_wide(name, inside):
    jaxpr = jaxprs.trace(wrap(name, inside), X, W)
    assert jaxprs.operand_dtypes(jaxpr, "dot_general") == {"bfloat16"}
    assert jaxprs.operand_dtypes(jaxpr, "exp", "div") == {"float32"}
    assert jaxpr.out_avals == jaxprs.trace(TRANSFORMS[name](layer), X, W).out_avals


@every_transform
@either_side
def test_eager_calls_are_cast(name, inside):
    result = wrap(name, inside)(X, W)
    assert result.dtype == jnp.float32
    assert 1e-4 < relative_error(result, layer(X, W)) < BF16_TOLERANCE


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "while"])
@pytest.mark.parametrize("place", ["innermost", "between", "around"])
def test_backward_matmuls_are_narrow(name, place):
    if place == "around":
        grad = autocast("bf16")(jax.grad(total(TRANSFORMS[name](layer)), (0, 1)))
    else:
        grad = jax.grad(total(wrap(name, place == "innermost")), (0, 1))
    assert jaxprs.matmul_dtypes(grad, X, W) == {"bfloat16"}
    expected = jax.grad(total(layer), (0, 1))(X, W)
    for actual in (jax.jit(grad)(X, W), *([grad(X, W)] if name != "shard_map" else [])):
        assert 1e-4 < relative_error(actual, expected) < BF16_TOLERANCE


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "custom_vjp"])
@either_side
def test_forward_mode_is_narrow(name, inside):
    def tangent(x, w):
        return jax.jvp(wrap(name, inside, "fp16"), (x, w), (w, x))[1]

    assert jaxprs.matmul_dtypes(tangent, X, W) == {"float16"}


@every_transform
@either_side
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_models_written_in_16_bits_keep_their_types(name, inside, dtype):
    x, w = X.astype(dtype), W.astype(dtype)
    jaxpr = jaxprs.trace(wrap(name, inside, dtype), x, w)
    assert jaxpr.out_avals[0].dtype == dtype
    assert jaxprs.operand_dtypes(jaxpr, "dot_general") == {np.dtype(dtype).name}
    assert jaxprs.operand_dtypes(jaxpr, "exp", "reduce_sum") == {"float32"}


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "while"])
@pytest.mark.parametrize(
    ("inner", "dtype"),
    [
        (autocast("fp16"), "float16"),
        (autocast("f32"), "float32"),
        (autocast(enabled=False), "float32"),
    ],
)
def test_the_innermost_block_wins(name, inner, dtype):
    f = total(TRANSFORMS[name](inner(layer)))
    assert jaxprs.matmul_dtypes(jax.grad(autocast("bf16")(f)), X, W) == {dtype}
    assert jaxprs.matmul_dtypes(autocast("bf16")(jax.grad(f)), X, W) == {dtype}
    assert jaxprs.matmul_dtypes(autocast("bf16")(jax.jit(jax.grad(f))), X, W) == {dtype}


def test_a_block_inside_a_disabled_one_casts():
    f = autocast(enabled=False)(jax.jit(autocast("bf16")(layer)))
    assert jaxprs.matmul_dtypes(f, X, W) == {"bfloat16"}


def test_custom_rules_are_kept():
    @jax.custom_jvp
    def doubled(x):
        return x

    @jax.custom_vjp
    def tripled(x):
        return x

    doubled.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
    tripled.defvjp(lambda x: (x, None), lambda _, ct: (3 * ct,))
    for dtype in (jnp.float32, jnp.bfloat16):
        grad = jax.grad(autocast("bf16")(lambda x: tripled(doubled(x))))
        assert grad(dtype(1)) == jax.jit(grad)(dtype(1)) == 6


def test_custom_jvp_with_closures_static_arguments_and_symbolic_zeros():
    def f(x, w):
        scale = lax.stop_gradient(w).sum()

        def rule(power, primals, tangents):
            return g(power, *primals), tangents[0] * scale * power

        g = jax.custom_jvp(lambda power, x, y: x * scale + y, nondiff_argnums=(0,))
        g.defjvp(rule, symbolic_zeros=True)
        return jnp.sum(g(3, x, jnp.ones((), x.dtype)) @ w)

    for dtype in (jnp.float32, jnp.bfloat16):
        x, w = X.astype(dtype), W.astype(dtype)
        actual = jax.jit(jax.grad(autocast("bf16")(f)))(x, w)
        assert relative_error(actual, jax.grad(f)(X, W)) < BF16_TOLERANCE


@pytest.mark.parametrize("policy", ["bf16", "fp16"])
def test_second_derivatives(policy):
    def f(x):
        return jnp.sum(jnp.tanh(jnp.einsum("bij,bjk->bik", x, x)))

    x = normal(2, 2, 3, 3) / 2
    actual = jax.jit(jax.hessian(autocast(policy)(f)))(x)
    assert relative_error(actual, jax.hessian(f)(x)) < BF16_TOLERANCE


def test_the_users_jit_keeps_its_shardings_and_donation():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    rows = NamedSharding(mesh, P("data"))
    x = jax.device_put(X + 0, rows)
    with autocast("bf16"):
        result = jax.jit(layer, out_shardings=rows, donate_argnums=0)(x, W)
    assert x.is_deleted()
    assert result.sharding == rows
    assert relative_error(result, layer(X, W)) > 1e-4


@pytest.mark.parametrize("activation_dtype", ["f32", "bf16"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_explicit_shardings(activation_dtype, dtype):
    def loss(w, b, x):
        return jnp.mean(layer(jax.nn.gelu(x @ w + b), w) ** 2)

    policy = autoprec.get_policy("bf16", activation_dtype=activation_dtype)
    expected = jax.grad(loss, (0, 1))(W, W[0], X)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(X.astype(dtype), P("data"))
        w = jax.device_put(W.astype(dtype), P())
        actual = jax.jit(jax.grad(autocast(policy)(loss), (0, 1)))(w, w[0], x)
    for a, e in zip(actual, expected, strict=True):
        assert relative_error(a, e) < 2 * BF16_TOLERANCE  # One more layer.


def test_symbolic_sizes_count_as_large():
    [n] = jax.export.symbolic_shape("n")
    x = jax.ShapeDtypeStruct((n, n), jnp.float32)
    grad = jax.grad(autocast("bf16")(lambda x, w: layer(x, w).sum()))
    assert jaxprs.matmul_dtypes(grad, x, x) == {"bfloat16"}
    assert "bf16" in jax.export.export(jax.jit(grad))(x, x).mlir_module()


def test_mutable_references_keep_their_dtype():
    def f(x, w):
        ref = jax.new_ref(jnp.zeros_like(x))
        jax.jit(lambda ref: ref.__setitem__(..., ref[...] + x @ w))(ref)
        return ref[...]

    for g in (autocast("bf16")(f), jax.jit(autocast("bf16")(f))):
        assert 1e-4 < relative_error(g(X, W), X @ W) < BF16_TOLERANCE


def test_disable_jit():
    with jax.disable_jit():
        result = autocast("bf16")(TRANSFORMS["scan"](layer))(X, W)
    assert 1e-4 < relative_error(result, layer(X, W)) < BF16_TOLERANCE


def test_passes_jaxs_own_checks():
    grad = jax.grad(total(wrap("scan", False, fn=TRANSFORMS["remat"](layer))))
    with jax.enable_checks(True), jax.checking_leaks():
        assert jaxprs.matmul_dtypes(grad, X, W) == {"bfloat16"}
        assert jaxprs.matmul_dtypes(jax.grad(total(wrap("plain", True))), X, W) == {"bfloat16"}
