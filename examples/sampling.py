"""Samples from a Llama, one token at a time, with a KV cache."""

from collections.abc import Callable, Collection

import jax
import llama_model
import numpy as np
import tqdm

TEMPERATURE = 0.8


def sample(
    decode: Callable[..., tuple[jax.Array, llama_model.Cache]],
    config: llama_model.Config,
    prompt: list[int],
    length: int,
    seed: int,
    ends: Collection[int] = (),
) -> list[int]:
    """Returns the prompt and `length` more tokens, or those that come before one of `ends`.

    `decode` is a model's method of that name, under a jit. It compiles twice: for the whole prompt,
    and for one token.
    """
    cache = llama_model.empty_cache(config, 1, len(prompt) + length)
    rng, tokens, unread = np.random.default_rng(seed), list(prompt), prompt
    for _ in tqdm.trange(length, unit="token", leave=False):
        logits, cache = decode(np.int32([unread]), cache)
        noisy = np.asarray(logits[0, -1], float) / TEMPERATURE + rng.gumbel(size=logits.shape[-1])
        unread = [int(np.argmax(noisy))]
        if unread[0] in ends:
            break
        tokens += unread
    return tokens
