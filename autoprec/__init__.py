"""Automatic mixed precision for JAX: write a model in float32, and run its matmuls narrow.

There are three ways in. Each takes a policy, such as "bf16", "fp16", "fp8" or "off".

1. A block or a decorator, around any JAX code:

    >>> import autoprec, jax, jax.numpy as jnp
    >>> x = jnp.ones((8, 8))
    >>> with autoprec.autocast("bf16"):
    ...     y = jax.nn.softmax(x @ x)  # A bf16 matmul, and a float32 softmax.

2. A Haiku transform, in place of `hk.transform`:

    >>> import haiku as hk
    >>> @autoprec.transform(policy="bf16")
    ... def model(x):
    ...     return hk.Linear(4)(x)
    >>> params = model.init(jax.random.key(0), x)

3. An absl flag, passed wherever a policy is taken, and set by `--mp=fp16`:

    >>> MP = autoprec.flags.DEFINE_policy("mp", "bf16", "How the model is cast.")
    >>> model = autoprec.transform(lambda x: hk.Linear(4)(x), MP)

To train in fp16, wrap the optimizer in `optimizer` and take gradients with `value_and_grad`.
No dtype changes, so `explain` shows what ran in what, and `audit` measures the error.
"""

from autoprec import flags
from autoprec._blocks.context import autocast, current_policy
from autoprec._blocks.kernels import cast_inputs
from autoprec._cast.misses import AutocastWarning
from autoprec._delayed.wrapper import delayed_scaling
from autoprec._frameworks.haiku.transform import transform, transform_with_state
from autoprec._policy.fp8 import FP8, Scaled
from autoprec._policy.policy import Policy, get_policy
from autoprec._reports.audit.auditing import audit
from autoprec._reports.explain.explaining import explain
from autoprec._serving.inference import for_inference
from autoprec._training.adoption import adopt
from autoprec._training.gradients import value_and_grad
from autoprec._training.loss_scale import DynamicLossScale, StaticLossScale
from autoprec._training.state import stats, unless_skipped
from autoprec._training.transformation import optimizer

__version__ = "0.3.0"

__all__ = [
    "FP8",
    "AutocastWarning",
    "DynamicLossScale",
    "Policy",
    "Scaled",
    "StaticLossScale",
    "adopt",
    "audit",
    "autocast",
    "cast_inputs",
    "current_policy",
    "delayed_scaling",
    "explain",
    "flags",
    "for_inference",
    "get_policy",
    "optimizer",
    "stats",
    "transform",
    "transform_with_state",
    "unless_skipped",
    "value_and_grad",
]
