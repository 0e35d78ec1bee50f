"""The versions of a model that the benchmark compares: its hand-cast ones, and autoprec's."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import autoprec
from benchmarks.models import MODELS, Model

POLICIES: dict[str, Any] = {
    "autoprec": "bf16",
    "autoprec_bf16_activations": autoprec.get_policy("bf16", activation_dtype="bf16"),
    "autoprec_no_recompute": autoprec.get_policy("bf16", recompute=False),
    "fp8": "fp8",
    "fp8_rowwise": "fp8_rowwise",
}


def names(model: Model) -> list[str]:
    """Returns all the rows that apply to `model`."""
    return [*model.losses, *POLICIES]


def default_names(model_name: str) -> list[str]:
    """Returns the rows to measure unless asked for others. Each takes a long compile."""
    extras = [] if model_name == "gpt" else ["autoprec_no_recompute", "fp8", "fp8_rowwise"]
    return [row for row in names(MODELS[model_name]) if row not in extras]


def step(model: Model, row: str, config: Any) -> Callable[[Any, Any], tuple[jax.Array, Any]]:
    """Returns a function from parameters and a batch to the loss and its gradient."""
    if row in POLICIES:
        loss = autoprec.autocast(POLICIES[row])(functools.partial(model.losses["float32"], config))
    else:
        loss = functools.partial(model.losses[row], config)
    return jax.value_and_grad(loss)
