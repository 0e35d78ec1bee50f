"""A 12-layer residual network in which one layer can be spoilt, unrolled or scanned."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, BAD = 12, 8, 7
_rng = np.random.default_rng(0)
WEIGHTS = (_rng.normal(size=(LAYERS, WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32)
X = _rng.normal(size=(WIDTH, WIDTH)).astype(np.float32)


def layer(x, w, gains):
    """The gains multiply the matmul's input and its result."""
    h = x * gains[0]
    h = h @ w  # the matmul
    return x + 0.3 * jnp.tanh(h * gains[1])


def unrolled(weights, x, gains):
    for i in range(LAYERS):
        with jax.named_scope(f"layer_{i}"):
            x = layer(x, weights[i], gains[i])
    return jnp.mean(x * x)


def scanned(weights, x, gains):
    def step(x, inputs):
        with jax.named_scope("layer"):
            return layer(x, *inputs), None

    x, _ = jax.lax.scan(step, x, (weights, gains))
    return jnp.mean(x * x)


def arguments(before=1.0, after=1.0):
    """Returns a model's arguments, with these gains in layer `BAD`."""
    gains = np.ones((LAYERS, 2), np.float32)
    gains[BAD] = before, after
    return WEIGHTS, X, gains


def line_of(fn, marker):
    """Returns the "file:line" of the line in `fn` that holds `marker`."""
    lines, first = inspect.getsourcelines(fn)
    offset = next(i for i, line in enumerate(lines) if marker in line)
    return f"{inspect.getsourcefile(fn)}:{first + offset}"


def relative_error(found, expected):
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
