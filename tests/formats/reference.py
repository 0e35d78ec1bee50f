"""Inputs, an error measure, and the FP8 recipes written out in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import autoprec
from autoprec._policy.fp8 import RECIPES

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# Rounding a result to bf16 gives a relative error of 0.0017, and so does rounding each operand
# of an emulated recipe. A wrong scale or format gives 0.03 or more.
BF16_ROUNDING = 0.004
# Independent roundings to e5m2 and e4m3 give 0.06. Tiny samples scatter around that.
FP8_ROUNDING = 0.1

# For inputs, weights and gradients: the format, the block, and whether scales are powers of two.
ALL = 10**6
SPECIFIED = {
    "fp8": [(E4M3, (ALL, ALL), False)] * 2 + [(E5M2, (ALL, ALL), False)],
    "fp8_rowwise": [(E4M3, (1, ALL), True)] * 3,
    "fp8_blockwise": [(E4M3, (1, 128), False), (E4M3, (128, 128), False), (E4M3, (1, 128), False)],
    "mxfp8": [(E4M3, (1, 32), True)] * 3,
}


def any_size(name="fp8", **changes):
    """The named recipe, for matmuls as small as a test's."""
    return dataclasses.replace(RECIPES[name], min_size=0, **changes)


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def bf16(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)


def error(actual, expected):
    """The largest relative error, in norm, of any leaf."""

    def one(a, b):
        assert a.shape == b.shape
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    return np.max(list(map(one, jax.tree.leaves(actual), jax.tree.leaves(expected))))


def three_matmuls(policy, fn, lhs, rhs, cotangent):
    """Returns the output and both gradients."""

    def run(lhs, rhs, cotangent):
        out, pullback = jax.vjp(autoprec.autocast(policy)(fn), lhs, rhs)
        return out, *pullback(cotangent)

    return jax.jit(run)(lhs, rhs, cotangent)


def rounded(x, spec):
    """Rounds a matrix whose rows are summed over, one block at a time."""
    if spec is None:
        return x.astype(np.float64)
    dtype, (rows, length), power_of_two = spec
    out = np.zeros(x.shape)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], length):
            block = x[i : i + rows, j : j + length]
            scale = np.float32(jnp.finfo(dtype).max) / np.abs(block).max()
            if power_of_two:
                scale = np.float32(2.0 ** (np.frexp(scale)[1] - 1))
            values = (block * scale).astype(dtype).astype(np.float64)
            out[i : i + rows, j : j + length] = values / scale
    return out


def dense_layer(specs, x, w, g):
    """The output and both gradients of `x @ w`."""
    (x, w, g), (inputs, weights, gradients) = map(bf16, (x, w, g)), specs
    return (
        rounded(x, inputs) @ rounded(w.T, weights).T,
        rounded(g, gradients) @ rounded(w, weights).T,
        rounded(x.T, inputs) @ rounded(g.T, gradients).T,
    )


def balanced(x, g):
    """Each token's rows with a power of two moved between them, so that their maxima are alike."""
    left, right = (np.frexp(np.abs(y).max(1, keepdims=True))[1] for y in (x, g))
    power = np.float32(2.0 ** ((right - left) // 2))
    return x * power, g / power
