"""The program whose 8-bit weights version 0.2 saved in `fixtures/weights_0_2`, head and all."""

import jax
import jax.numpy as jnp
import numpy as np

import autoprec

_RNG = np.random.RandomState(0)
PARAMS = {name: np.float32(_RNG.randn(n, 8)) for name, n in [("table", 12), ("a", 8), ("b", 8)]}
TOKENS = np.arange(12)
KINDS = ("int8", "fp8")


def model(p, tokens):
    x = jnp.tanh(p["table"][tokens] @ p["a"] / 3)
    with jax.named_scope("ruled"):
        x = jnp.tanh(x @ p["b"] / 3)
    return x @ p["table"].T


def prepare(kind):
    policy = autoprec.get_policy("bf16", modules={"ruled": "bf16"})
    return autoprec.for_inference(model, policy, kind)
