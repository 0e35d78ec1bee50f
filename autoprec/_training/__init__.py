"""The training step: loss scaling, accumulation and 16-bit weights around any Optax optimizer."""

from autoprec._training.adoption import adopt
from autoprec._training.gradients import value_and_grad
from autoprec._training.loss_scale import DynamicLossScale, StaticLossScale
from autoprec._training.state import stats, unless_skipped
from autoprec._training.transformation import optimizer

__all__ = [
    "DynamicLossScale",
    "StaticLossScale",
    "adopt",
    "optimizer",
    "stats",
    "unless_skipped",
    "value_and_grad",
]
