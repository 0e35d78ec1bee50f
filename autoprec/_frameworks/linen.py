"""Flax Linen."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from autoprec._blocks.context import current_policy
from autoprec._cast import misses
from autoprec._frameworks import calls
from autoprec._frameworks.registry import Framework, outermost_only, register

# Linen's norms widen their own statistics, so it is enough to keep 16-bit activations out.
_NORMS = ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")


@outermost_only
def _intercept() -> Iterator[None]:
    with sys.modules["flax.linen"].intercept_methods(_call_method):
        yield


def _call_method(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    linen, module = sys.modules["flax.linen"], context.module
    is_norm = isinstance(module, tuple(getattr(linen, name) for name in _NORMS))
    # nn.SpectralNorm also calls the layer that it wraps, which should stay narrow.
    is_power_iteration = context.method_name == "_spectral_normalize"
    path = () if module.scope is None else tuple(module.path)
    _warn_if_trace_is_shared(module)
    return calls.run(
        calls.ModuleCall(module, path),
        functools.partial(method, *args, **kwargs),
        default="f32" if is_norm or is_power_iteration else None,
    )


def _warn_if_trace_is_shared(module: Any) -> None:
    """`nn.jit` leaves names out of its cache key, and calls no interceptor on a cache hit."""
    policy, name = current_policy(), module.name or ""
    if policy is None or not name[-1:].isdigit():
        return
    for glob in calls.globs(policy):
        if name in glob.split("/") and _called_by_jit():
            misses.warn(
                f"The module rule {glob!r} names one of a numbered series, but nn.jit reuses its "
                "trace for identical siblings, so they get the rule too. Remove nn.jit from "
                "them, or match them all with a wildcard."
            )


def _called_by_jit() -> bool:
    """Returns whether `nn.jit` stands between this module and its caller. It leaves no mark."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("flax.core.lift", "jitted")
        for frame in calls.frames()
    )


register(Framework("flax.linen", intercept=_intercept))
