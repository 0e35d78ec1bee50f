"""Custom derivative rules, and other functions that primitives take."""

import copy as copying
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import linear_util as lu
from jax.extend.core import Primitive

from autoprec._jax.jaxprs import trace


def decorate(function: Any, decorator: Callable[[Any], Any]) -> Any:
    """Returns one of a bind's `subfuns` with `decorator` around it."""
    if not isinstance(function, lu.WrappedFun):
        return decorator(function)
    if not function.transforms and hasattr(function.f, "call_with_accums"):
        rule = copying.copy(function.f)  # Autodiff looks for this class to pass it references.
        rule.bwd = decorator(rule.bwd)  # type: ignore[attr-defined]
        return lu.wrap_init(rule, debug_info=function.debug_info)
    return function.wrap(_call_decorated, (decorator,), None)


def _call_decorated(fn: Any, decorator: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    return decorator(fn)(*args, **kwargs)


def stage_custom_jvp(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Returns a jaxpr that makes this one call. Follow its use with `forget_jvp_result`."""
    debug_info = params["subfuns"][0].debug_info.with_unknown_names()
    avals = [jax.typeof(arg) for arg in args]
    return trace(lambda *args: primitive.bind(*args, **params), avals, debug_info)


def forget_jvp_result(params: dict[str, Any]) -> None:
    """`custom_jvp` expects either its function or its rule to have run, and staging ran both."""
    for store in params["subfuns"][1].stores:
        if store is not None:
            store.reset()
