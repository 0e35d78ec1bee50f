"""Attention that uses each of cuDNN's arguments, at sizes for a real card.

`make test-gpu` runs these, and `make test-h100` compiles them.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

T = 1024
PLACES = np.arange(T)
DOCUMENTS = {  # Their numbers in two rows, which are 0 on padding
    "right": np.array([[T - 1], [130]]) > PLACES,
    "left": np.array([[1], [900]]) <= PLACES,
    "one empty": np.array([[700], [0]]) > PLACES,
    "packed": np.stack([PLACES // 100 + 1, (PLACES // 17 + 1) * (PLACES < 1000)]),
    "holes": np.stack([PLACES % 7 > 0] * 2),
}
SLOPES = np.linspace(0, 0.01, 8, dtype=np.float32)[:, None, None]
SCORES = {
    "plain": lambda s: s,
    "capped": lambda s: 3 * jnp.tanh(s / 3),
    "biased": lambda s: s - jnp.abs(jnp.arange(T)[:, None] - jnp.arange(T)) * SLOPES,
}


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def masked(scores, reach, heads, width):
    def attend(q, k, v, ids):
        k, v = (jnp.repeat(x, 8 // heads, 2) for x in (k, v))
        seen = (ids[:, None] > 0) & ((ids[:, :, None] == ids[:, None]) | (ids[..., None] == 0))
        if reach:
            seen &= jnp.tri(T, dtype=bool) & ~jnp.tri(T, k=-reach, dtype=bool)
        s = jnp.where(seen[:, None], SCORES[scores](jnp.einsum("bthd,bshd->bhts", q, k) / 8), -1e30)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(s), v)

    batches = [np.int32(x) for x in DOCUMENTS.values()]
    return attend, normal((2, T, 8, width), *[(2, T, heads, width)] * 2), batches


def learned_bias(keys):
    def attend(q, k, v, bias, real):
        q, k = (x.at[..., 0].set(size) for x, size in ((q, 32), (k, -32)))  # All scores lose 128.
        return jax.nn.dot_product_attention(q, k, v, bias, real[:, None, None])

    batches = [np.stack([x] * 4) for x in (np.arange(keys) < keys - 9, np.arange(keys) % 5 > 0)]
    return attend, normal(*[(4, keys, 8, 64)] * 3, (1, 8, keys, keys)), batches


def many_examples():
    arrays = normal(*[(66_000, 16, 1, 8)] * 3)
    return lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v), arrays, [0]


# name: function that returns an attention, its arrays of floats, and some values of its last input
CASES = {f"learned bias, {n} keys": functools.partial(learned_bias, n) for n in (192, 200, 256)}
CASES["many examples"] = many_examples
for scores, reach, heads in itertools.product(SCORES, (0, T, 300), ((8, 64), (2, 40))):
    CASES[f"{scores}, reach {reach}, {heads}"] = functools.partial(masked, scores, reach, *heads)


def with_gradients(fn):
    def step(arrays, *rest):
        out, pull = jax.vjp(lambda *arrays: fn(*arrays, *rest), *arrays)
        return out, *pull(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    return jax.jit(step)
