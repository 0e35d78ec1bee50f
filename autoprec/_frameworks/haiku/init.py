"""Keeps the policy's formats out of Haiku's `init`.

Some initial values come from the activations, such as `hk.BatchNorm`'s first average. They would
differ from one policy to the next if `init` ran in mixed precision.
"""

import contextlib
import dataclasses
import functools
from typing import Any

from autoprec._blocks.context import current_policy, module_region
from autoprec._policy.dtypes import F32
from autoprec._policy.policy import Policy


def in_float32() -> contextlib.AbstractContextManager[Any]:
    """Returns a region that keeps the current policy's types, and computes in float32."""
    policy = current_policy()
    if policy is None or _types_only(policy) == policy:
        return contextlib.nullcontext()
    return module_region((), default=_types_only(policy))


@functools.lru_cache(maxsize=256)
def _types_only(policy: Policy) -> Policy:
    rules: dict[Any, Any] = {
        key: _types_only(rule) if isinstance(rule, Policy) else "f32"
        for key, rule in policy.modules
    }
    return dataclasses.replace(
        policy, compute="f32", modules=tuple(rules.items()), ops=(), activation_dtype=F32
    )
