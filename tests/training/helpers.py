"""What the training tests share."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax


def stepper(tx):
    """Returns a function of (params, state) and gradients, for `jax.jit` or `jax.lax.scan`."""

    def step(carry, grads, **extra):
        params, state = carry
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def run(tx, params, grads):
    """Returns the parameters and the state after one update for each row of `grads`."""
    step = stepper(tx)
    grads = jax.tree.map(jnp.asarray, grads, is_leaf=lambda x: isinstance(x, list))
    return jax.lax.scan(lambda c, g: (step(c, g), None), (params, tx.init(params)), grads)[0]


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def assert_close(actual, expected, rtol=1e-5):
    """The default allows for float32 sums taken in another order."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=rtol * np.abs(b).max(), equal_nan=False)


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def regression(dtype=np.float32, rows=16):
    """Returns the parameters and a batch for `squared_error`."""
    params = {"w": normal(0, 8, 4, dtype=dtype), "b": normal(1, 4, dtype=dtype)}
    return params, (normal(2, rows, 8), normal(3, rows, 4))


def squared_error(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params["w"] / 4 + params["b"]) - y) ** 2)


def environment(**variables):
    """Returns the environment in which a subprocess imports what this process does, on the CPU."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu", **variables}
