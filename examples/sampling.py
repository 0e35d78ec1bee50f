"""Samples from a Llama, one token at a time, with a KV cache."""

from collections.abc import Collection

import jax
import llama_model
import numpy as np
import tqdm

import autoprec

TEMPERATURE = 0.8


def sample(
    model: llama_model.Llama,
    policy: autoprec.Policy | str,
    prompt: list[int],
    length: int,
    seed: int,
    ends: Collection[int] = (),
) -> list[int]:
    """Returns the prompt and `length` more tokens, or those that come before one of `ends`."""

    @jax.jit  # It compiles twice: for the whole prompt, and for one token.
    @autoprec.autocast(policy)
    def predict(
        model: llama_model.Llama, tokens: jax.Array, cache: llama_model.Cache
    ) -> tuple[jax.Array, llama_model.Cache]:
        logits, cache = model.decode(tokens, cache)
        return logits[0, -1], cache

    cache = llama_model.empty_cache(model.config, 1, len(prompt) + length)
    rng, tokens, unread = np.random.default_rng(seed), list(prompt), prompt
    for _ in tqdm.trange(length, unit="token", leave=False):
        logits, cache = predict(model, np.int32([unread]), cache)
        noisy = np.asarray(logits, float) / TEMPERATURE + rng.gumbel(size=logits.shape)
        unread = [int(np.argmax(noisy))]
        if unread[0] in ends:
            break
        tokens += unread
    return tokens
