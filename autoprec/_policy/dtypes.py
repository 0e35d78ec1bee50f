"""The three dtypes that autocast moves between, and the names that people use for them."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

F32: np.dtype = np.dtype(jnp.float32)
BF16: np.dtype = np.dtype(jnp.bfloat16)
FP16: np.dtype = np.dtype(jnp.float16)
FP16_MAX = 65504.0

NARROW = frozenset((BF16, FP16))
CASTABLE = NARROW | {F32}

NAMES = {F32: "f32", BF16: "bf16", FP16: "fp16"}
ALIASES = {
    **dict.fromkeys(("f32", "fp32", "float32", "full", "single"), F32),
    **dict.fromkeys(("bf16", "bfloat16"), BF16),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), FP16),
}


def squash(text: str) -> str:
    """Returns `text` in lower case and without spaces."""
    return "".join(text.split()).lower()


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if one of `choices` is close to `word`, else nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def parse_dtype(value: Any, what: str, fix: str = "Use float32, bfloat16 or float16.") -> np.dtype:
    """Returns float32, bfloat16 or float16, given the dtype or a name; `what` labels errors."""
    if isinstance(value, str):
        if squash(value) in ALIASES:
            return ALIASES[squash(value)]
        hint = suggest(squash(value), ALIASES) if squash(value) not in np.sctypeDict else ""
        raise ValueError(f"{what}={value!r} is not a dtype that autoprec casts to.{hint} {fix}")
    if not isinstance(value, (np.dtype, type)):
        raise TypeError(f"{what}={value!r} is not a dtype or the name of one. {fix}")
    dtype = np.dtype(value)
    if dtype not in NAMES:
        raise ValueError(f"{what}={dtype.name} is not a dtype that autoprec casts to. {fix}")
    return dtype
