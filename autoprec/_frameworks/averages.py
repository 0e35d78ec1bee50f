"""In eager code under fp16, keeps an overflow out of Flax's and Equinox's BatchNorm averages.

Under `jit` a pass does so for any running average, and Haiku's own are guarded where they are set.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from autoprec._blocks.entering import here
from autoprec._policy.policy import uses_fp16


def are_at_risk() -> bool:
    region = here().region
    return bool(region.eager and region.block and uses_fp16(region.block))


def guarded(module: Any, method: Any) -> Callable[[], Any]:
    """Returns a module's method, which is a `functools.partial`, with any averages guarded."""
    for library, run in _LIBRARIES.items():
        if isinstance(module, getattr(sys.modules.get(library), "BatchNorm", ())) and are_at_risk():
            return functools.partial(run, module, method)
    return method


def _linen(module: Any, method: Callable[[], Any]) -> Any:
    def averages() -> dict[str, Any]:
        names = [x for x in ("mean", "var") if module.has_variable("batch_stats", x)]
        return {name: module.get_variable("batch_stats", name) for name in names}

    old = averages() if module.scope and module.is_mutable_collection("batch_stats") else {}
    result = method()
    for name, value in _if_finite(averages(), old).items() if old else ():
        module.put_variable("batch_stats", name, value)
    return result


def _nnx(module: Any, method: Callable[[], Any]) -> Any:
    variables = module.mean, module.var
    old = [x.get_value() for x in variables]
    result = method()
    new = [x.get_value() for x in variables]
    for variable, value in zip(variables, _if_finite(new, old), strict=True):
        if new[0] is not old[0]:
            variable.set_value(value)
    return result


def _equinox(module: Any, method: Any) -> Any:
    kind = sys.modules["equinox.nn"].State
    states = [x for x in (*method.args, *method.keywords.values()) if isinstance(x, kind)]
    if not states:
        return method()
    old = jax.tree.map(lambda x: x, states[0])  # The call spends the one that it is given.
    out, new = method()
    return out, _if_finite(new, old)


def _if_finite(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(jnp.isfinite(a), a, b), new, old)


_LIBRARIES = {"flax.linen": _linen, "flax.nnx": _nnx, "equinox.nn": _equinox}
