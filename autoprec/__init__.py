"""Automatic mixed precision for JAX."""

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

__version__ = "0.2.0"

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
