"""A toy head, and the checks that its tests share."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import autoprec

BATCH, TIME, WIDTH, VOCAB = 4, 16, 8, 168
ce = optax.softmax_cross_entropy_with_integer_labels


def rounded(seed, *shape):
    """Returns normal values that bf16 holds, so that float32 logits are exact."""
    values = np.random.default_rng(seed).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


X, W = rounded(0, BATCH, TIME, WIDTH), rounded(1, WIDTH, VOCAB) / 2
Y = np.random.default_rng(2).integers(0, VOCAB, (BATCH, TIME), np.int32)
Y[:, ::2] = (X @ W).argmax(-1)[:, ::2]


def with_grads(fn):
    """Returns a step with `fn`'s results and the gradient of the first, under uneven cotangents."""

    def step(x, w, y):
        def split(x, w):
            out = jax.tree.leaves(fn(x, w, y))
            return out[0], out[1:]

        out, pull, aux = jax.vjp(split, x, w, has_aux=True)
        seed = 1.5 + jnp.cos(jnp.arange(out.size)).reshape(out.shape)
        return [out, *aux], pull(seed.astype(out.dtype))

    return step


def in_block(fn, policy="bf16"):
    def run(*args):
        with autoprec.autocast(policy):
            return fn(*args)

    return run


def holds_logits(lowered, rows=BATCH * (TIME - 1)):
    """Returns whether a program has an array of logits for about all the rows."""
    shapes = re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())
    sizes = (math.prod(map(int, shape[:-1].split("x"))) for shape in shapes)
    return any(size >= rows * VOCAB for size in sizes)


def matmuls(lowered):
    return lowered.as_text().count("stablehlo.dot_general")


def assert_close(got, want, tolerance):
    """Compares the norm of the error with that of the finite values, and the others exactly."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b, finite = np.asarray(a, np.float64), np.asarray(b, np.float64), np.isfinite(b)
        np.testing.assert_array_equal(a[~finite], b[~finite])
        error = np.linalg.norm(a[finite] - b[finite])
        assert error <= tolerance * np.linalg.norm(b[finite]), (error, np.linalg.norm(b[finite]))


def check(cast, plain, args=(X, W, Y), values=1e-5, grads=2**-7):
    """Checks a step against float32's, and returns it lowered.

    Values are as good as float32's, since the operands are exact. Gradients are rounded twice.
    """
    lowered = jax.jit(with_grads(cast)).lower(*args)
    got, want = lowered.compile()(*args), jax.jit(with_grads(plain))(*args)
    assert_close(got[0], want[0], values)
    assert_close(got[1], want[1], grads)
    return lowered
