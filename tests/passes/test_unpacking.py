import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoprec
from tests.formats.reference import error, normal

LAYERS, WIDTH = 3, 128
BYTES = np.random.default_rng(0).integers(0, 256, (LAYERS, WIDTH, WIDTH), np.uint8)
SCALES = np.full((LAYERS, WIDTH, 2), 0.01, np.float32)
X, A, B = normal((2, WIDTH), (LAYERS, WIDTH, 2), (LAYERS, 2, WIDTH))


def scaled(codes, scales):
    return (codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(*scales.shape[:-1], -1)


def nibbles(values, scales):
    codes = jnp.stack([values & 15, values >> 4], -1)
    return scaled((jnp.linspace(-3, 3, 16) ** 3)[codes], scales)


def words(values, scales):
    """Eight values in an int32, as GPTQ stores them."""
    return scaled((values[..., None] >> jnp.arange(0, 32, 4) & 15) - 8.0, scales)


FORMS = {
    "int8": (lambda v, s: scaled(v.astype("float32"), s / 8), BYTES.view(np.int8)),
    "fp8": (lambda v, s: v.astype("bfloat16").mT / 64, (BYTES / 16 - 8).astype(jnp.float8_e4m3fn)),
    "a table": (nibbles, BYTES[..., :64]),
    "words in a jit": (jax.jit(words), BYTES[..., :64].copy().view(np.int32)),
}


def layer(x, w, a, b):
    return x + jax.nn.gelu(x @ w + x @ a @ b / 16)


def in_a_loop(call):
    def run(unpack, x, stacks):
        for values, scales, *adapter in zip(*map(list, stacks), strict=True):
            x = call(x, unpack(values, scales), *adapter)
        return x

    return run


def scanned(unpack, x, stacks):
    return lax.scan(lambda x, p: (layer(x, unpack(*p[:2]), *p[2:]), None), x, stacks)[0]


def before_a_scan(unpack, x, stacks):
    return lax.scan(lambda x, p: (layer(x, *p), None), x, (unpack(*stacks[:2]), *stacks[2:]))[0]


PLACES = {
    "a loop": in_a_loop(layer),
    "before a jit": in_a_loop(jax.jit(layer)),
    "before a checkpoint": in_a_loop(jax.checkpoint(layer)),
    "a scan": scanned,
    "before a scan": before_a_scan,
}


def loss_of(form, place):
    def loss(adapters, values, scales):
        return jnp.mean(PLACES[place](FORMS[form][0], X, (values, scales, *adapters)) ** 2)

    return loss


def saved_over_stored(loss, values):
    saved = jax.eval_shape(lambda *xs: jax.vjp(lambda p: loss(p, *xs), (A, B))[1], values, SCALES)
    large = [x for x in jax.tree.leaves(saved) if x.size >= WIDTH**2 / 8]
    return sum(x.size * x.dtype.itemsize for x in large) / values.nbytes


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", FORMS)
def test_only_what_is_stored_is_saved(form, place):
    assert saved_over_stored(autoprec.autocast("bf16")(loss_of(form, place)), FORMS[form][1]) <= 1


def test_without_recompute_the_wide_weight_is_saved():
    policy = autoprec.get_policy("bf16", recompute=False)
    loss = autoprec.autocast(policy)(loss_of("a table", "a loop"))
    assert saved_over_stored(loss, FORMS["a table"][1]) > 2


@pytest.mark.parametrize(("form", "place"), [*zip([*FORMS, "a table"], PLACES, strict=True)])
def test_the_gradients_of_adapters_and_scales_are_float32s(form, place):
    loss, args = loss_of(form, place), ((A, B), FORMS[form][1], SCALES)
    found, exact = (
        jax.tree.leaves(jax.jit(jax.grad(f, (0, 2)[: 1 if form == "fp8" else 2]))(*args))
        for f in (autoprec.autocast("bf16")(loss), loss)
    )
    assert max(map(error, found, exact)) < 2**-5  # Some ten roundings to bf16.
