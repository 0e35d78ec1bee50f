"""The versions of a model that the benchmark compares: its hand-cast ones, and autoprec's."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import autoprec
from benchmarks.models import MODELS, Model
from benchmarks.models.base import without_cudnn

POLICIES: dict[str, tuple[str, dict[str, Any]]] = {
    "autoprec": ("bf16", {}),
    "autoprec_bf16_activations": ("bf16", {"activation_dtype": "bf16"}),
    "autoprec_blockwise": ("bf16", {"attention": "blockwise"}),
    "autoprec_no_recompute": ("bf16", {"recompute": False}),
    "fp8": ("fp8", {}),
    "fp8_rowwise": ("fp8_rowwise", {}),
    "int8": ("int8", {}),
    "autoprec_maximum": ("bf16", {}),
    "autoprec_where": ("bf16", {}),
}
# These rows spell every `jax.nn.relu` of the model in another way.
_RELUS = {
    "autoprec_maximum": lambda x: jnp.maximum(x, 0),
    "autoprec_where": lambda x: jnp.where(x > 0, x, 0),
}
_EVERYWHERE = ("autoprec", "autoprec_bf16_activations")
_ALSO = {
    "resnet50": tuple(_RELUS),
    "gpt2_long": ("autoprec_blockwise",),
    "gpt": ("autoprec_no_recompute", "fp8", "fp8_rowwise"),
}


def names(model: Model) -> list[str]:
    """Returns all the rows that apply to `model`."""
    return [*model.losses, *POLICIES]


def default_names(model_name: str) -> list[str]:
    """Returns the rows to measure unless asked for others. Each takes a long compile."""
    return [*MODELS[model_name].losses, *_EVERYWHERE, *_ALSO.get(model_name, ())]


def step(
    model: Model, row: str, config: Any, *, cudnn: bool = True
) -> Callable[[Any, Any], tuple[jax.Array, Any]]:
    """Returns a function from parameters and a batch to the loss and its gradient.

    Without `cudnn`, hand-cast rows send the same arguments to JAX's own attention.
    """
    if row in POLICIES:
        compute, options = POLICIES[row]
        policy = autoprec.get_policy(compute, **options)
        loss = autoprec.autocast(policy)(functools.partial(model.losses["float32"], config))
        if row in _RELUS:
            loss = mock.patch.object(jax.nn, "relu", _RELUS[row])(loss)
    else:
        loss = model.losses[row] if cudnn else without_cudnn(model.losses[row])
        loss = functools.partial(loss, config)
    return jax.value_and_grad(loss)
