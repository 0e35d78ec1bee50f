"""What a recomputed chain saves, and that each shortcut in its derivative is sound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from autoprec import autocast, get_policy
from tests import jaxprs
from tests.engine.test_recompute import count, saved_bytes
from tests.engine.transforms import normal, relative_error

ON, OFF = get_policy("bf16"), get_policy("bf16", recompute=False)
ROWS, WIDTH = 256, 16
X, W, V = normal(0, ROWS, WIDTH), normal(1, WIDTH, WIDTH) / 4, normal(2, WIDTH, WIDTH) / 4
PARAMS = {"w": W, "gain": 1 + normal(3, WIDTH) / 4, "bias": normal(4, WIDTH)}
DIRECTION = {name: normal(5, *value.shape) for name, value in PARAMS.items()}


def batch_norm(h, p):
    mean = h.mean(0, keepdims=True)
    gain = p["gain"] * lax.rsqrt((h * h).mean(0, keepdims=True) - mean * mean)
    return (h - mean) * gain + p["bias"]


def shared_difference(h, p):
    centred = h - h.mean(0, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(0, keepdims=True)) * p["gain"] + p["bias"]


def pool(h, padding=((0, 0), (0, 0))):
    return lax.reduce_window(h, -np.inf, lax.max, (3, 1), (2, 1), padding)


def residual(p, x, blocks=2):
    for _ in range(blocks):
        x = jax.nn.relu(x + batch_norm(x @ p["w"], p))
    return x


LAYERS = {
    "batch_norm": lambda p, x: jax.nn.relu(batch_norm(x @ p["w"] + 3, p)),
    "shared_difference": lambda p, x: shared_difference(x @ p["w"] + 3, p),
    "bias_relu": lambda p, x: jax.nn.relu(x @ p["w"] + p["bias"]),
    "bias_gelu": lambda p, x: jax.nn.gelu(x @ p["w"] + p["bias"]),
    "pool": lambda p, x: pool(jax.nn.relu(batch_norm(x @ p["w"], p))),
    "residual": residual,
}


def loss_of(layer):
    return lambda p, x: jnp.sum(jnp.sin(layer(p, x) @ V))


@pytest.mark.parametrize("name", LAYERS)
def test_derivatives_match_those_without_recompute(name):
    def derivatives(policy):
        loss = autocast(policy)(loss_of(LAYERS[name]))
        run = first = jax.value_and_grad(lambda p: loss(p, X))
        if name == "residual":  # It takes every shortcut, so differentiate those again.
            run = lambda p: jax.jvp(first, (p,), (DIRECTION,))  # noqa: E731
        options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
        return jax.tree.leaves(jax.jit(run, compiler_options=options)(PARAMS))

    for actual, expected in zip(derivatives(ON), derivatives(OFF), strict=True):
        # The forward passes are equal, so they differ by a few roundings of 2^-9 at most.
        assert np.linalg.norm(actual - expected) <= 2.0**-6 * np.linalg.norm(expected)


def test_a_relu_saves_only_what_the_next_matmul_saves():
    def saved(activation):
        def loss(p, x):
            return jnp.sum(activation(x @ p["w"] + p["bias"]) @ p["w"])

        return saved_bytes(autocast(ON)(loss), PARAMS, X) / (2 * X.size)

    assert saved(jax.nn.relu) < 2.5 < saved(jax.nn.gelu)  # In arrays of 16 bits.


def test_a_skip_connection_saves_nothing_and_is_differentiated_once():
    def loss(blocks):
        return autocast(ON)(lambda p, x: jnp.sum(residual(p, x, blocks) @ p["w"]))

    growth = saved_bytes(loss(3), PARAMS, X) - saved_bytes(loss(2), PARAMS, X)
    assert growth < 2.2 * 2 * X.size  # Each matmul's operand and result, in 16 bits.
    assert count(jax.grad(loss(3)), "rsqrt", PARAMS, X) == 2 * 3


def test_a_batch_norm_makes_two_passes_forward_and_two_backward():
    def passes(policy):
        loss = autocast(policy)(lambda p: jnp.sum(batch_norm(X @ p["w"], p) @ V))
        sums = jaxprs.eqns(jaxprs.trace(jax.grad(loss), PARAMS), "reduce_sum")
        return len({eqn.invars[0] for eqn in sums if eqn.invars[0].aval.shape == X.shape})

    assert (passes(ON), passes(OFF)) == (4, 5)


def test_a_pooling_window_of_padding_alone_stays_minus_infinity():
    def f(x):
        return pool(jax.nn.relu(x @ W), padding=((3, 0), (0, 0)))

    assert np.all(np.isneginf(jax.jit(autocast(ON)(f))(X)[0]))


RELUS = [jax.nn.relu, lambda x: jnp.maximum(x, 0), lambda x: jnp.where(x > 0, x, 0)]


@pytest.mark.parametrize("relu", RELUS)
def test_a_pooled_relu_saves_a_byte_a_window_and_picks_as_written(relu):
    def loss(w, x):
        return jnp.sum(pool(relu(x @ w), padding=((1, 1), (0, 0))) @ V)

    x, w = jnp.round(X), jnp.eye(WIDTH)  # Ties, and zeros.
    found, written = (jax.jit(jax.grad(autocast(p)(loss), 1))(w, x) for p in (ON, OFF))
    assert relative_error(found, written) < 2.0**-8
    saved = jax.eval_shape(lambda x: jax.vjp(lambda x: autocast(ON)(loss)(w, x), x)[1], x)
    sizes = [y.size * y.dtype.itemsize for y in jax.tree.leaves(saved) if y.size > WIDTH**2]
    assert sum(sizes) == 3 * X.size // 2  # The index, and the result in 16 bits.


def test_calls_that_differ_only_in_a_static_argument_share_no_trace():
    def f(x):
        rows, columns = (jax.nn.softmax(x @ W, axis) @ V for axis in (0, 1))
        return jnp.stack([rows, columns])

    for actual, expected in zip(jax.jit(autocast(ON)(f))(X[:WIDTH]), f(X[:WIDTH]), strict=True):
        assert relative_error(actual, expected) < 2.0**-6


def test_a_users_own_relu_keeps_its_rule():
    @jax.custom_jvp
    def surrogate(x):
        return jnp.maximum(x, 0)

    surrogate.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))

    def loss(x):
        return jnp.sum(surrogate(x @ W) @ V)

    assert relative_error(jax.jit(jax.grad(autocast(ON)(loss)))(X), jax.grad(loss)(X)) < 2.0**-6
