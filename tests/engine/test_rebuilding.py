"""With 16-bit activations, a matmul's backward pass rebuilds a norm's result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from autoprec import autocast, get_policy
from tests import jaxprs
from tests.engine.test_recompute import count, saved_bytes
from tests.engine.transforms import normal, relative_error, under_a_loss_scale

ROWS, WIDTH = 128, 32
X = normal(0, ROWS, WIDTH)
PARAMS = {"in": normal(1, WIDTH, WIDTH), "gain": normal(2, WIDTH), "out": normal(3, WIDTH, 8) / 8}
POLICIES = {name: get_policy(name, activation_dtype=name) for name in ("bf16", "fp16")}
PRODUCTS = {
    "left": lambda h, w: h @ w,
    "right": lambda h, w: lax.dot_general(w, h, (((0,), (1,)), ((), ()))),
    "both": lambda h, w: lax.dot_general(h, h, (((0,), (0,)), ((), ()))) / ROWS + w.mean(),
}


def model(params, x, product=PRODUCTS["left"]):
    h = jax.nn.standardize(x @ params["in"]) * params["gain"]
    return jnp.mean(jnp.sin(product(h, params["out"])))


def saved_activations(f):
    """How many arrays of the activations' size the pullback reads."""
    return saved_bytes(f, PARAMS, X) // (2 * X.size)


def matmuls(f):
    return count(jax.grad(f), "dot_general", PARAMS, X)


def assert_close(actual, expected):
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 2.0**-5, name


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("name", POLICIES)
def test_the_norms_result_is_not_saved(name, product):
    def f(params, x):
        return model(params, x, product)

    lean = under_a_loss_scale(autocast(POLICIES[name])(f))
    # The first matmul's operand and its result remain.
    assert saved_activations(lean) == 2 < saved_activations(autocast(name)(f))
    assert matmuls(lean) == matmuls(f)
    jaxpr = jaxprs.trace(jax.grad(lean), PARAMS, X)
    assert jaxprs.narrow_share(jaxpr) == 1
    assert jaxprs.operand_dtypes(jaxpr, "reduce_sum", "rsqrt") == {"float32"}
    assert_close(jax.jit(jax.grad(lean))(PARAMS, X), jax.grad(f)(PARAMS, X))


def hessian_product(f):
    return lambda params, x: jax.jvp(lambda p: jax.grad(f)(p, x), (params,), (params,))[1]


def gradient_penalty(f):
    return jax.grad(lambda params, x: jnp.sum(jax.grad(f, 1)(params, x) ** 2))


def per_example(f):
    return lambda params, x: jax.vmap(jax.grad(f), (None, 0))(params, x.reshape(4, -1, WIDTH))


def sharded(f):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "data")

    def mean(params, x):
        return lax.pmean(f(params, x), "data")

    return jax.grad(jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))


@pytest.mark.parametrize(
    "transform", [hessian_product, gradient_penalty, per_example, sharded, jax.jacfwd]
)
def test_transformations_agree_with_float32(transform):
    actual = jax.jit(transform(autocast(POLICIES["bf16"])(model)))(PARAMS, X)
    assert_close(actual, jax.jit(transform(model))(PARAMS, X))


def attention(params, x):
    q = (x @ params["in"]).reshape(4, -1, WIDTH)
    return jnp.mean(jnp.sin(jnp.einsum("bqd,bkd->bqk", q, q)))


@pytest.mark.parametrize("f", [model, attention])
@pytest.mark.parametrize("name", POLICIES)
def test_a_checkpoint_around_autocast_still_saves_the_matmuls(name, f):
    def saving_dots(f):
        return jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)

    assert matmuls(saving_dots(autocast(POLICIES[name])(f))) == matmuls(saving_dots(f))
