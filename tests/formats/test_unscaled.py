"""fp16 gradients that no loss scale has touched are as good as those that one has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autoprec
from tests import jaxprs
from tests.engine.transforms import TRANSFORMS, normal, relative_error, under_a_loss_scale
from tests.kernels.test_cast_inputs import dense
from tests.optional import nnx
from tests.passes.test_by_use import staged
from tests.passes.whole_programs import low_thresholds

TINY = 2.0**-30  # Far below the least float16.
BOUND = 0.003  # A few roundings to fp16, of 2**-11 each.
X, Y = normal(0, 4, 32, 16), np.arange(128).reshape(4, 32)
W = {"a": normal(1, 16, 16) / 4, "b": normal(2, 16, 16) / 4, "head": normal(3, 16, 128) / 4}


def mlp(w, x):
    return jnp.tanh(jax.nn.gelu(x @ w["a"]) @ w["b"])


def attention(w, x):
    q, k = ((x @ w[name]).reshape(4, 32, 2, 8) for name in "ab")
    return jax.nn.dot_product_attention(q, k, q, is_causal=True)


def convolution(w, x):
    kernel = jnp.stack([w["a"], w["b"]], -1)
    return jnp.tanh(lax.conv(jnp.tanh(lax.conv(x.mT, kernel, [1], "SAME")), kernel, [1], "SAME"))


MODELS = {
    "mlp": mlp,
    "attention": attention,
    "convolution": convolution,
    "head": lambda w, x: optax.softmax_cross_entropy_with_integer_labels(mlp(w, x) @ w["head"], Y),
    "kernel": lambda w, x: jnp.tanh(dense(jnp.tanh(dense(x[0, :16], w["a"])), w["b"])),
    "experts": lambda w, x: lax.ragged_dot(x[0], jnp.stack([w["a"], w["b"]]), jnp.array([12, 20])),
}


def loss_of(model, size=TINY):
    return lambda w, x: (model(w, x) ** 2).mean() * size


def assert_right(actual, expected):
    for name in "ab":  # The norms are taken at a size whose squares float32 can hold.
        assert relative_error(actual[name] / TINY, expected[name] / TINY) < BOUND


@low_thresholds()
@pytest.mark.parametrize("activations", ["f32", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_under_plain_grad(name, activations):
    loss = loss_of(MODELS[name])
    cast = autoprec.autocast(autoprec.get_policy("fp16", activation_dtype=activations))(loss)
    assert not jax.jit(jax.grad(under_a_loss_scale(cast)))(W, X)["a"].any()
    assert_right(jax.jit(jax.grad(cast))(W, X), jax.grad(loss)(W, X))
    if name != "kernel":
        assert jaxprs.narrow_share(jaxprs.trace(jax.grad(cast), W, X)) == 1


@pytest.mark.parametrize("call", [name for name in TRANSFORMS if name != "while"])
def test_through_any_call(call):
    loss = loss_of(lambda w, x: jnp.tanh(TRANSFORMS[call](jnp.matmul)(x[0] @ w["a"], w["b"])))
    assert_right(jax.grad(autoprec.autocast("fp16")(loss))(W, X), jax.grad(loss)(W, X))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_with_the_block_around_the_gradient(wrap):
    grad = jax.grad(loss_of(mlp))
    assert_right(wrap(autoprec.autocast("fp16")(grad))(W, X), grad(W, X))


def test_a_gradient_too_large_for_fp16_stays_finite():
    loss = loss_of(mlp, 1 / TINY)
    actual = jax.jit(jax.grad(autoprec.autocast("fp16")(loss)))(W, X)
    assert relative_error(actual["a"], jax.grad(loss)(W, X)["a"]) < BOUND


def test_the_forward_pass_is_the_same_either_way():
    cast = autoprec.autocast("fp16")(mlp)
    expected = staged(under_a_loss_scale(cast))(W, X)
    np.testing.assert_array_equal(staged(cast)(W, X), expected)
    np.testing.assert_array_equal(staged(lambda w, x: jax.vjp(cast, w, x)[0])(W, X), expected)


@pytest.mark.parametrize("options", [{"policy": "bf16"}, {"policy": "fp16", "loss_scale": "off"}])
def test_with_an_optimizer_that_does_not_scale(options):
    state, loss = autoprec.optimizer(optax.sgd(1), **options).init(W), loss_of(mlp)
    grad_fn = jax.jit(autoprec.value_and_grad(autoprec.autocast("fp16")(loss)))
    assert_right(grad_fn(W, X, opt_state=state)[1], jax.grad(loss)(W, X))


def test_a_state_says_so_once_such_an_optimizer_has_updated_it():
    state, loss = autoprec.optimizer(optax.sgd(1), "fp16").init(W), loss_of(mlp)
    _, state = autoprec.optimizer(optax.sgd(1), "bf16").update(W, state)
    grad_fn = autoprec.value_and_grad(autoprec.autocast("fp16")(loss))
    assert_right(grad_fn(W, X, opt_state=state)[1], jax.grad(loss)(W, X))


def test_a_loss_scale_leaves_the_backward_matmuls_plain():
    state = autoprec.optimizer(optax.sgd(1), "fp16").init(W)
    grad_fn = autoprec.value_and_grad(autoprec.autocast("fp16")(loss_of(mlp)))
    assert not jaxprs.eqns(jaxprs.trace(lambda: grad_fn(W, X, opt_state=state)), "reduce_max")


def penalty(around, inside):
    def loss(w, x):
        slope = jax.grad(inside(lambda x: mlp(w, x).sum() * TINY))(x) / TINY
        return ((jnp.linalg.norm(slope, axis=-1) - 1) ** 2).mean() * TINY * 2**12

    return around(loss)


def same(f):
    return f


CAST = autoprec.autocast("fp16")
PENALTIES = {
    "around": penalty(CAST, same),
    "inside": penalty(same, CAST),
    "inside a jit": penalty(same, lambda f: jax.jit(CAST(f))),
    "in a jit of the loss": penalty(jax.jit, CAST),
    "both": penalty(CAST, CAST),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_gradient_penalty(name):
    state = autoprec.optimizer(optax.sgd(1), "fp16").init(W)
    expected = jax.grad(penalty(same, same))(W, X)
    assert_right(jax.jit(jax.grad(PENALTIES[name]))(W, X), expected)
    grad_fn = jax.jit(autoprec.value_and_grad(PENALTIES[name]))
    assert_right(grad_fn(W, X, opt_state=state)[1], expected)


def test_a_module_with_a_gradient_penalty_changes_its_state_once():
    class Critic(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(W["a"]), nnx.Variable(jnp.int32(0))

    def loss(critic, x):
        critic.calls[...] += 1
        return PENALTIES["inside"](W | {"a": critic.w[...]}, x)

    critic, state = Critic(), autoprec.optimizer(optax.sgd(1), "fp16").init(W)
    autoprec.value_and_grad(loss, nnx.DiffState(0, nnx.Param))(critic, X, opt_state=state)
    assert critic.calls[...] == 1
