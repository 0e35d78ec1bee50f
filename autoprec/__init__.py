"""Automatic mixed precision for JAX."""
# ruff: noqa: F401, F403

from autoprec._engine.context import autocast, current_policy
from autoprec._engine.misses import AutocastWarning
from autoprec._formats import *
from autoprec._frameworks import *
from autoprec._policy.policy import Policy, get_policy
from autoprec._reports import *
from autoprec._training import *
